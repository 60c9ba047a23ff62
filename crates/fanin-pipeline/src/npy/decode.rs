use std::io::{Read, Take};

use anyhow::{Context, bail, ensure};
use fanin::{Element, Tensor, f16};
use npyz::{DType, Deserialize, NpyFile, Order, TypeChar};

use super::header::{self, OVERFLOW};
use super::memory::Memory;

/// `size` is that of the whole file, as far as it is known.
pub(super) fn array(
    mut reader: impl Read,
    size: u64,
    memory: &mut Memory,
) -> anyhow::Result<Tensor> {
    let (header, length) = header::read(&mut reader)?;
    let file = NpyFile::with_header(header, reader.take(size.saturating_sub(length)));
    let DType::Plain(dtype) = file.dtype() else { bail!("structured arrays are not supported") };
    match (dtype.type_char(), dtype.size_field()) {
        (TypeChar::Bool, 1) => numbers::<bool>(file, memory),
        (TypeChar::Float, 2) => numbers::<f16>(file, memory),
        (TypeChar::Float, 4) => numbers::<f32>(file, memory),
        (TypeChar::Float, 8) => numbers::<f64>(file, memory),
        (TypeChar::Int, 1) => numbers::<i8>(file, memory),
        (TypeChar::Int, 2) => numbers::<i16>(file, memory),
        (TypeChar::Int, 4) => numbers::<i32>(file, memory),
        (TypeChar::Int, 8) => numbers::<i64>(file, memory),
        (TypeChar::Uint, 1) => numbers::<u8>(file, memory),
        (TypeChar::Uint, 2) => numbers::<u16>(file, memory),
        (TypeChar::Uint, 4) => numbers::<u32>(file, memory),
        (TypeChar::Uint, 8) => numbers::<u64>(file, memory),
        (TypeChar::ByteStr, 1..) => elements(file, memory, |bytes: Vec<u8>| bytes),
        (TypeChar::UnicodeStr, 1..) => elements(file, memory, String::into_bytes),
        (TypeChar::Object, _) => bail!("it holds pickled Python objects, which are not supported"),
        _ => bail!("elements of type '{dtype}' are not supported"),
    }
}

fn numbers<T: Deserialize + Element>(
    file: NpyFile<Take<impl Read>>,
    memory: &mut Memory,
) -> anyhow::Result<Tensor> {
    elements(file, memory, |number: T| number)
}

fn elements<Stored: Deserialize, T: Element>(
    file: NpyFile<Take<impl Read>>,
    memory: &mut Memory,
    convert: impl Fn(Stored) -> T,
) -> anyhow::Result<Tensor> {
    let header = file.header().clone();
    let shape = header.shape().iter().map(|&extent| usize::try_from(extent));
    let shape: Vec<_> = shape.collect::<Result<_, _>>()?;
    let promised = shape
        .iter()
        .chain(&header.dtype().num_bytes())
        .try_fold(1_usize, |bytes, &factor| bytes.checked_mul(factor))
        .context(OVERFLOW)?;

    let (mut data, reader) = (Vec::new(), file.into_inner());
    let held = match usize::try_from(reader.limit()) {
        Ok(left) if left < promised => left,
        // The bytes are still counted, since a pipe has no size and an archive may lie about it.
        _ => {
            memory.claim::<T>(&header, promised as u64)?;
            data.try_reserve_exact(promised)?;
            reader.take(promised as u64).read_to_end(&mut data)?
        }
    };
    ensure!(held == promised, "shape {shape:?} needs {promised} bytes, but it holds {held}");

    let (order, mut elements) = (header.order(), Vec::with_capacity(shape.iter().product()));
    for element in NpyFile::with_header(header, data.as_slice()).data::<Stored>()? {
        elements.push(convert(element?));
    }
    let tensor = Tensor::new(&shape, elements)?;
    match order {
        Order::C => Ok(tensor),
        Order::Fortran => Ok(Tensor::new(&shape, to_row_major(&shape, tensor.as_slice::<T>()?))?),
    }
}

/// Reorders elements that are stored first axis fastest.
fn to_row_major<T: Clone>(shape: &[usize], stored: &[T]) -> Vec<T> {
    let element = |mut position: usize| {
        let mut offset = 0;
        for extent in shape.iter().rev() {
            offset = offset * extent + position % extent;
            position /= extent;
        }
        stored[offset].clone()
    };
    (0..stored.len()).map(element).collect()
}

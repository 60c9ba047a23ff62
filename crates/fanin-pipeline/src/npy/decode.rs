use std::io::{self, Read, Take};

use anyhow::{Context, bail, ensure};
use fanin::{Element, Tensor, f16};
use npyz::{DType, Deserialize, NpyFile, Order, TypeChar};

use super::header::{self, OVERFLOW};

/// `size` is that of the whole file, as far as it is known.
pub(super) fn array(mut reader: impl Read, size: u64) -> anyhow::Result<Tensor> {
    let (header, length) = header::read(&mut reader)?;
    let file = NpyFile::with_header(header, reader.take(size.saturating_sub(length)));
    let DType::Plain(dtype) = file.dtype() else { bail!("structured arrays are not supported") };
    match (dtype.type_char(), dtype.size_field()) {
        (TypeChar::Bool, 1) => numbers::<bool>(file),
        (TypeChar::Float, 2) => numbers::<f16>(file),
        (TypeChar::Float, 4) => numbers::<f32>(file),
        (TypeChar::Float, 8) => numbers::<f64>(file),
        (TypeChar::Int, 1) => numbers::<i8>(file),
        (TypeChar::Int, 2) => numbers::<i16>(file),
        (TypeChar::Int, 4) => numbers::<i32>(file),
        (TypeChar::Int, 8) => numbers::<i64>(file),
        (TypeChar::Uint, 1) => numbers::<u8>(file),
        (TypeChar::Uint, 2) => numbers::<u16>(file),
        (TypeChar::Uint, 4) => numbers::<u32>(file),
        (TypeChar::Uint, 8) => numbers::<u64>(file),
        (TypeChar::ByteStr, 1..) => elements(file, |bytes: Vec<u8>| bytes),
        (TypeChar::UnicodeStr, 1..) => elements(file, String::into_bytes),
        (TypeChar::Object, _) => bail!("it holds pickled Python objects, which are not supported"),
        _ => bail!("elements of type '{dtype}' are not supported"),
    }
}

fn numbers<T: Deserialize + Element>(file: NpyFile<Take<impl Read>>) -> anyhow::Result<Tensor> {
    elements(file, |number: T| number)
}

fn elements<Stored: Deserialize, T: Element>(
    file: NpyFile<Take<impl Read>>,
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

    // Also grown only as bytes arrive, since a pipe has no size and an archive may lie about it.
    let (mut data, reader) = (Vec::new(), file.into_inner());
    let held = match usize::try_from(reader.limit()) {
        Ok(left) if left < promised => left,
        _ => reader.take(promised as u64).read_to_end(&mut data)?,
    };
    ensure!(held == promised, "shape {shape:?} needs {promised} bytes, but it holds {held}");

    let order = header.order();
    let stored = NpyFile::with_header(header, data.as_slice()).data::<Stored>()?;
    let elements = stored.map(|element| element.map(&convert)).collect::<io::Result<_>>()?;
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

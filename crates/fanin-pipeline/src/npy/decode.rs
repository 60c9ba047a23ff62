use std::io::{Read, Take};
use std::mem::needs_drop;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use fanin::{Element, Tensor, f16};
use npyz::{DType, Deserialize, NpyFile, NpyHeader, Order, TypeChar};

use super::header::{self, OVERFLOW};

/// `size` is that of the whole file, as far as it is known. `free` is the memory that is left for tensors.
pub(super) fn array(mut reader: impl Read, size: u64, free: &mut u64) -> anyhow::Result<Tensor> {
    let (header, length) = header::read(&mut reader)?;
    let file = NpyFile::with_header(header, reader.take(size.saturating_sub(length)));
    let DType::Plain(dtype) = file.dtype() else { bail!("structured arrays are not supported") };
    match (dtype.type_char(), dtype.size_field()) {
        (TypeChar::Bool, 1) => numbers::<bool>(file, free),
        (TypeChar::Float, 2) => numbers::<f16>(file, free),
        (TypeChar::Float, 4) => numbers::<f32>(file, free),
        (TypeChar::Float, 8) => numbers::<f64>(file, free),
        (TypeChar::Int, 1) => numbers::<i8>(file, free),
        (TypeChar::Int, 2) => numbers::<i16>(file, free),
        (TypeChar::Int, 4) => numbers::<i32>(file, free),
        (TypeChar::Int, 8) => numbers::<i64>(file, free),
        (TypeChar::Uint, 1) => numbers::<u8>(file, free),
        (TypeChar::Uint, 2) => numbers::<u16>(file, free),
        (TypeChar::Uint, 4) => numbers::<u32>(file, free),
        (TypeChar::Uint, 8) => numbers::<u64>(file, free),
        (TypeChar::ByteStr, 1..) => elements(file, free, |bytes: Vec<u8>| bytes),
        (TypeChar::UnicodeStr, 1..) => elements(file, free, String::into_bytes),
        (TypeChar::Object, _) => bail!("it holds pickled Python objects, which are not supported"),
        _ => bail!("elements of type '{dtype}' are not supported"),
    }
}

fn numbers<T: Deserialize + Element>(
    file: NpyFile<Take<impl Read>>,
    free: &mut u64,
) -> anyhow::Result<Tensor> {
    elements(file, free, |number: T| number)
}

fn elements<Stored: Deserialize, T: Element>(
    file: NpyFile<Take<impl Read>>,
    free: &mut u64,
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
            claim_memory::<T>(&header, promised as u64, free)?;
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

/// Takes the tensor's bytes off `free`. A compressed array can be a thousand times as large as its file, so a small
/// file could otherwise end the process.
fn claim_memory<T>(header: &NpyHeader, stored: u64, free: &mut u64) -> anyhow::Result<()> {
    /// What an allocator may add to each string.
    const OVERHEAD: u64 = 32;
    let (each, contents) = if needs_drop::<T>() { (OVERHEAD, stored) } else { (0, 0) };
    let tensor = header.len().saturating_mul(size_of::<T>() as u64 + each).saturating_add(contents);
    let copies = if header.order() == Order::Fortran { 2 } else { 1 };
    let peak = stored.saturating_add(tensor.saturating_mul(copies));
    ensure!(
        peak <= *free,
        "reading it takes {} of memory, and {} is available",
        ByteSize(peak),
        ByteSize(*free)
    );
    *free -= tensor;
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    /// How many times `tensor` can be read into a megabyte.
    fn readings(tensor: &Tensor) -> usize {
        let (mut file, mut free) = (Vec::new(), 1_000_000);
        crate::npy::encode::array(&mut file, tensor).unwrap();
        std::iter::from_fn(|| array(&file[..], u64::MAX, &mut free).ok()).count()
    }

    #[test]
    fn arrays_share_the_memory_and_strings_count_with_their_allocations() {
        assert_eq!(readings(&vec![0.0_f32; 25_000].into()), 9);
        assert_eq!(readings(&vec![vec![0xff_u8]; 5_000].into()), 3);
    }
}

use std::io::{BufWriter, Write};

use anyhow::{bail, ensure};
use fanin::{DType, Element, Tensor, f16};
use npyz::{AutoSerialize, Serialize, WriteOptions, WriterBuilder};

pub(super) fn array(writer: impl Write, tensor: &Tensor) -> anyhow::Result<()> {
    match tensor.dtype() {
        DType::Bool => numbers::<bool>(writer, tensor),
        DType::F16 => numbers::<f16>(writer, tensor),
        DType::F32 => numbers::<f32>(writer, tensor),
        DType::F64 => numbers::<f64>(writer, tensor),
        DType::I8 => numbers::<i8>(writer, tensor),
        DType::I16 => numbers::<i16>(writer, tensor),
        DType::I32 => numbers::<i32>(writer, tensor),
        DType::I64 => numbers::<i64>(writer, tensor),
        DType::U8 => numbers::<u8>(writer, tensor),
        DType::U16 => numbers::<u16>(writer, tensor),
        DType::U32 => numbers::<u32>(writer, tensor),
        DType::U64 => numbers::<u64>(writer, tensor),
        DType::Bytes => strings(writer, tensor),
        other => bail!("NumPy has no type for {other}"),
    }
}

fn numbers<T: AutoSerialize + Element>(writer: impl Write, tensor: &Tensor) -> anyhow::Result<()> {
    elements(writer, tensor, T::default_dtype(), tensor.as_slice::<T>()?)
}

/// As text if all of them are, and as bytes otherwise.
fn strings(writer: impl Write, tensor: &Tensor) -> anyhow::Result<()> {
    let strings = tensor.as_slice::<Vec<u8>>()?;
    ensure!(
        !strings.iter().any(|string| string.ends_with(&[0])),
        "NumPy drops the NUL that ends a string"
    );
    let dtype = |kind: &str, longest: Option<usize>| {
        format!("{kind}{}", longest.unwrap_or(0).max(1)).parse().map(npyz::DType::Plain)
    };
    match tensor.strings() {
        Ok(texts) => {
            let longest = texts.iter().map(|text| text.chars().count()).max();
            elements(writer, tensor, dtype("<U", longest)?, texts)
        }
        Err(_) => {
            let longest = strings.iter().map(Vec::len).max();
            elements(writer, tensor, dtype("|S", longest)?, strings.iter().map(Vec::as_slice))
        }
    }
}

fn elements<'a, T: Serialize + ?Sized + 'a>(
    writer: impl Write,
    tensor: &Tensor,
    dtype: npyz::DType,
    elements: impl IntoIterator<Item = &'a T>,
) -> anyhow::Result<()> {
    let shape: Vec<_> = tensor.shape().iter().map(|&extent| extent as u64).collect();
    let mut buffered = BufWriter::new(writer);
    let mut array =
        WriteOptions::<T>::new().dtype(dtype).shape(&shape).writer(&mut buffered).begin_nd()?;
    elements.into_iter().try_for_each(|element| array.push(element))?;
    array.finish()?;
    Ok(buffered.flush()?)
}

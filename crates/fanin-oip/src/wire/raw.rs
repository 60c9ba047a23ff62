//! Tensors as flat bytes: little-endian numbers, a byte for a bool, and a length before each string.

use anyhow::{Context, ensure};
use bytes::Bytes;
use fanin::{DType, Element, Tensor, bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Form;

macro_rules! numbers {
    ($dtype:expr, $T:ident => $body:expr, _ => $otherwise:expr) => {
        numbers!(@ $dtype, $T, $body, $otherwise; f16, bf16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $otherwise:expr; $($ty:ty),*) => {
        match $dtype {
            $(<$ty>::DTYPE => {
                type $T = $ty;
                $body
            })*
            _ => $otherwise,
        }
    };
}

/// A tensor of `T`s on the host.
struct Lent<T>(Tensor, std::marker::PhantomData<T>);

impl<T: Element + IntoBytes + Immutable> AsRef<[u8]> for Lent<T> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_slice::<T>().unwrap_or_default().as_bytes()
    }
}

/// Numbers are not copied.
pub(crate) fn to_raw(tensor: &Tensor) -> anyhow::Result<Bytes> {
    fn lend<T: Element + IntoBytes + Immutable>(tensor: &Tensor) -> anyhow::Result<Bytes> {
        tensor.as_slice::<T>()?;
        Ok(Bytes::from_owner(Lent::<T>(tensor.clone(), std::marker::PhantomData)))
    }
    if tensor.dtype() != DType::Bytes {
        return numbers!(tensor.dtype(), T => lend::<T>(tensor), _ => lend::<bool>(tensor));
    }
    let mut raw = Vec::new();
    for string in tensor.as_slice::<Vec<u8>>()? {
        raw.extend(u32::try_from(string.len())?.to_le_bytes());
        raw.extend(string);
    }
    Ok(raw.into())
}

pub(crate) fn from_raw(form: &Form, raw: &[u8]) -> anyhow::Result<Tensor> {
    match form.dtype {
        DType::Bytes => strings(form, raw),
        dtype => {
            numbers!(dtype, T => copy::<T>(form, raw), _ => Ok(copy::<u8>(form, raw)?.cast(dtype)?))
        }
    }
}

fn copy<T: Element + FromBytes + IntoBytes>(form: &Form, raw: &[u8]) -> anyhow::Result<Tensor> {
    let (Form { shape, len, .. }, given) = (form, raw.len());
    let needed = len * size_of::<T>();
    ensure!(needed == given, "shape {shape:?} needs {needed} bytes, and it has {given}");
    let mut elements = vec![T::default(); *len];
    elements.as_mut_bytes().copy_from_slice(raw);
    Ok(Tensor::new(shape, elements)?)
}

fn strings(form: &Form, mut raw: &[u8]) -> anyhow::Result<Tensor> {
    let mut strings = Vec::new();
    while !raw.is_empty() && strings.len() <= form.len {
        let split = raw
            .split_first_chunk()
            .and_then(|(len, rest)| rest.split_at_checked(u32::from_le_bytes(*len) as usize));
        let (string, rest) =
            split.with_context(|| format!("string {} is cut short", strings.len()))?;
        strings.push(string.to_vec());
        raw = rest;
    }
    form.check_len(strings.len())?;
    Ok(Tensor::new(&form.shape, strings)?)
}

//! The tensors of a gRPC message. They are sent raw, and received raw or typed.

use anyhow::{Context, bail, ensure};
use bytes::{Buf, Bytes};
use fanin::{DType, Element, Number, Tensor, with_element};
use prost::encoding::{WireType, decode_varint};

use super::fields::fields;
use super::messages::InferTensor;
use super::{Allowance, Form, clip, from_raw, to_raw, type_name};

pub(crate) fn to_grpc<'a>(
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> anyhow::Result<(Vec<InferTensor>, Vec<Bytes>)> {
    let encode = |(name, tensor): (&str, &Tensor)| {
        let (name, datatype) = (name.into(), type_name(tensor.dtype()).into());
        let shape = tensor.shape().iter().map(|&extent| extent as i64).collect();
        Ok((InferTensor { name, datatype, shape, ..InferTensor::default() }, to_raw(tensor)?))
    };
    tensors.into_iter().map(encode).collect()
}

/// `side` is "input" or "output".
pub(crate) fn from_grpc(
    side: &str,
    tensors: Vec<InferTensor>,
    raw: &[Bytes],
    limit: usize,
) -> anyhow::Result<Vec<(String, Tensor)>> {
    let (count, blobs) = (tensors.len(), raw.len());
    ensure!(blobs == 0 || blobs == count, "there are {count} {side}s, but {blobs} raw contents");
    let mut allowance = Allowance::new(limit);
    let decode = |(index, tensor): (usize, InferTensor)| {
        let decoded = allowance.admit(&tensor.datatype, &tensor.shape).and_then(|form| {
            match raw.get(index) {
                Some(_) if !tensor.contents.is_empty() => {
                    bail!("it has both raw and typed contents")
                }
                Some(raw) => from_raw(&form, raw),
                None => from_typed(&form, &tensor.contents),
            }
        });
        let decoded = decoded.with_context(|| format!("{side} {:?}", clip(&tensor.name)))?;
        Ok((tensor.name, decoded))
    };
    tensors.into_iter().enumerate().map(decode).collect()
}

type Reader = fn(&mut &[u8]) -> anyhow::Result<Number>;

fn from_typed(form: &Form, contents: &[u8]) -> anyhow::Result<Tensor> {
    let signed: Reader = |bytes| Ok(Number::Whole((decode_varint(bytes)? as i64).into()));
    let unsigned: Reader = |bytes| Ok(Number::Whole(decode_varint(bytes)?.into()));
    let (field, single, read): (_, _, Reader) = match form.dtype {
        DType::Bool => (1, WireType::Varint, unsigned),
        DType::I8 | DType::I16 | DType::I32 => (2, WireType::Varint, signed),
        DType::I64 => (3, WireType::Varint, signed),
        DType::U8 | DType::U16 | DType::U32 => (4, WireType::Varint, unsigned),
        DType::U64 => (5, WireType::Varint, unsigned),
        DType::F32 => {
            (6, WireType::ThirtyTwoBit, |bytes| Ok(Number::Float(bytes.try_get_f32_le()?.into())))
        }
        DType::F64 => {
            (7, WireType::SixtyFourBit, |bytes| Ok(Number::Float(bytes.try_get_f64_le()?)))
        }
        DType::Bytes => {
            let strings =
                pieces(form, contents, 8, WireType::LengthDelimited).map(|it| Ok(it?.to_vec()));
            let strings = strings.take(form.len + 1).collect::<anyhow::Result<Vec<_>>>()?;
            form.check_len(strings.len())?;
            return Ok(Tensor::new(&form.shape, strings)?);
        }
        _ if form.len == 0 => return from_raw(form, &[]),
        other => bail!("{} can only be sent as raw contents", type_name(other)),
    };
    with_element!(form.dtype, T => {
        let mut elements = Vec::new();
        // A piece is one number, or many packed.
        for piece in pieces(form, contents, field, single) {
            let mut piece = piece?;
            while !piece.is_empty() && elements.len() <= form.len {
                let number = read(&mut piece)?;
                let misfit = || format!("{number} is out of the range of {}", type_name(form.dtype));
                elements.push(T::from_number(number).with_context(misfit)?);
            }
        }
        form.check_len(elements.len())?;
        Ok(Tensor::new(&form.shape, elements)?)
    })
}

fn pieces<'a>(
    form: &Form,
    contents: &'a [u8],
    expected: u32,
    single: WireType,
) -> impl Iterator<Item = anyhow::Result<&'a [u8]>> {
    fields(contents).map(move |field| {
        let (number, wire_type, bytes) = field?;
        let is_right =
            number == expected && [single, WireType::LengthDelimited].contains(&wire_type);
        ensure!(is_right, "its contents are not in the field for {}", type_name(form.dtype));
        Ok(bytes)
    })
}

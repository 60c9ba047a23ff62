//! From a tensor in a model's file to an array.

use std::io::Read;

use anyhow::{Context as _, ensure};
use bytemuck::cast_slice_mut;
use fanin::{bf16, f16};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use prost::Message;

use super::element::{Type, with_stored, with_word};
use super::elementwise::{map, update};
use super::strided::{Array, Shape};
use crate::embedded::context::Context;
use crate::embedded::error::in_operator;
use crate::proto::Weight;

/// The fields that hold a tensor's elements when it has no raw data, besides `int64_data`.
#[derive(Message)]
struct TypedFields {
    #[prost(float, repeated, tag = "4")]
    floats: Vec<f32>,
    /// For every type of up to 32 bits but `u32`: its bits, or those of two 4-bit elements.
    #[prost(int32, repeated, tag = "5")]
    narrow: Vec<i32>,
    #[prost(double, repeated, tag = "10")]
    doubles: Vec<f64>,
    #[prost(uint64, repeated, tag = "11")]
    unsigned: Vec<u64>,
}

impl Array {
    pub(crate) fn from_weight(cx: Context<'_>, weight: &Weight) -> anyhow::Result<Self> {
        let ty = Type::from_onnx(weight.element_type.into())?;
        let shape: Result<Shape, _> = weight.dims.iter().map(|&dim| usize::try_from(dim)).collect();
        let read = || {
            let shape = shape.ok().context("it has a negative extent")?;
            match ty {
                Type::F16 => {
                    widen_halves(cx, &read_as(cx, weight, Type::U16, &shape)?, |bits, floats| {
                        bits.reinterpret_cast::<f16>().convert_to_f32_slice(floats);
                    })
                }
                Type::BF16 => {
                    widen_halves(cx, &read_as(cx, weight, Type::U16, &shape)?, |bits, floats| {
                        bits.reinterpret_cast::<bf16>().convert_to_f32_slice(floats);
                    })
                }
                Type::I4 | Type::U4 => {
                    let len = Self::full(cx, ty, &shape, 0.0)?.len();
                    let pairs = read_as(cx, weight, Type::U8, &[len.div_ceil(2)])?;
                    let nibbles = pairs.unpacked(cx, 4)?.narrowed(0, 0, len);
                    nibbles.typed(ty).rounded(cx)?.reshaped(cx, &shape)
                }
                Type::Bool => read_as(cx, weight, Type::U8, &shape)?.cast(cx, ty),
                _ => read_as(cx, weight, ty, &shape),
            }
        };
        Ok(read()
            .map_err(|error| in_operator(&format_args!("the weight {:?}", weight.name), error))?
            .typed(ty))
    }

    /// Splits each byte into numbers of `bits` bits along the last axis, the lowest first.
    pub(crate) fn unpacked(self, cx: Context<'_>, bits: usize) -> anyhow::Result<Self> {
        let (per_byte, rank) = (8 / bits, self.rank());
        let mut shape = Shape::from(self.shape());
        let repeated = self.unsqueezed(rank).broadcast(&[&shape[..], &[per_byte]].concat())?;
        *shape.last_mut().context("expected packed numbers, got a scalar")? *= per_byte;
        let numbers = update::<u8>(cx, repeated, per_byte, &|_, bytes| {
            for (at, byte) in bytes.iter_mut().enumerate() {
                *byte = (*byte >> (at % per_byte * bits)) & (u8::MAX >> (8 - bits));
            }
        });
        numbers?.reshaped(cx, &shape)
    }
}

fn widen_halves(
    cx: Context<'_>,
    bits: &Array,
    convert: fn(&[u16], &mut [f32]),
) -> anyhow::Result<Array> {
    map(cx, bits, &convert)
}

/// Reads the elements as `ty`, which is of the size that they have in the file.
fn read_as(cx: Context<'_>, weight: &Weight, ty: Type, shape: &[usize]) -> anyhow::Result<Array> {
    let len = Array::full(cx, ty, shape, 0.0)?.len();
    let check = |given: usize| {
        ensure!(given >= len, "it has {given} elements, and its shape needs {len}");
        Ok(())
    };
    let raw: Option<(u64, Box<dyn Read>)> = match (&weight.stored, &weight.raw_data) {
        (Some(stored), _) => Some((stored.len, Box::new(stored.reader()?))),
        (None, Some(raw)) => Some((raw.len() as u64, Box::new(&raw[..]))),
        (None, None) => None,
    };
    if let Some((bytes, mut raw)) = raw {
        check(usize::try_from(bytes)? / ty.size())?;
        let mut array = Array::new(cx, ty.word(), shape)?;
        with_word!(ty, W => {
            let words = array.elements_mut::<W>()?;
            raw.read_exact(cast_slice_mut(words))?;
            words.iter_mut().for_each(|word| *word = W::from_le(*word));
        });
        return Ok(array.typed(ty));
    }

    let fields = TypedFields::decode(&weight.unknown[..])?;
    macro_rules! from {
        ($field:expr) => {{
            check($field.len())?;
            #[allow(clippy::unnecessary_cast, reason = "one of the types is the field's")]
            let array = with_stored!(ty, T => Array::from_fn(cx, shape, |at| $field[at] as T));
            array
        }};
    }
    match ty {
        Type::F32 => from!(fields.floats),
        Type::F64 => from!(fields.doubles),
        Type::I64 => from!(weight.int64_data),
        Type::U32 | Type::U64 => from!(fields.unsigned),
        _ => from!(fields.narrow),
    }
}

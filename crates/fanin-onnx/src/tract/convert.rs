//! Tensors to and from tract.

use anyhow::{Context, bail};
use fanin::{Call, DType, Port, Tensor};
use tract::prelude::{Tensor as Theirs, *};

macro_rules! conversions {
    ($($variant:ident($ty:ty)),*) => {
        pub(super) fn datum_type(port: &Port) -> anyhow::Result<DatumType> {
            match port.ty().spec().and_then(|spec| spec.dtype()).context("a tensor has no type")? {
                $(DType::$variant => Ok(DatumType::$variant),)*
                other => bail!("{:?} is of type {other}, which tract lacks", port.name()),
            }
        }

        pub(super) fn to_tract(input: &Tensor) -> anyhow::Result<Theirs> {
            match input.dtype() {
                $(DType::$variant => Theirs::from_slice(input.shape(), input.as_slice::<$ty>()?),)*
                other => bail!("tract lacks the type {other}"),
            }
        }

        pub(super) fn from_tract(output: &Theirs, call: &Call, index: usize) -> anyhow::Result<Tensor> {
            match output.datum_type()? {
                $(DatumType::$variant => {
                    let mut ours = call.alloc_output(index, DType::$variant, output.shape()?)?;
                    // An empty tensor's bytes are not aligned.
                    if !ours.shape().contains(&0) {
                        ours.as_mut_slice::<$ty>()?.copy_from_slice(output.as_slice()?);
                    }
                    Ok(ours.freeze())
                })*
            }
        }
    };
}

conversions! {
    F16(fanin::f16), F32(f32), F64(f64), I8(i8), I16(i16), I32(i32), I64(i64),
    U8(u8), U16(u16), U32(u32), U64(u64), Bool(bool)
}

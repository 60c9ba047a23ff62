//! Between the types that a model declares and the four that rten computes in.

use anyhow::bail;
use fanin::{Call, DType, Element, Error, ErrorKind, Tensor, f16};
use rten::{Value, ValueOrView, ValueView};
use rten_tensor::{AsView, Layout, TensorView};

pub(super) fn supports(dtype: DType) -> bool {
    use DType::{Bool, F16, F32, F64, I8, I32, I64, U8};
    matches!(dtype, F32 | I32 | I8 | U8 | I64 | Bool | F16 | F64)
}

/// Lends the input to rten if it has one of rten's types, and converts it otherwise.
pub(super) fn narrow<'a>(name: &str, input: &'a Tensor) -> anyhow::Result<ValueOrView<'a>> {
    match input.dtype() {
        DType::F32 => borrow::<f32>(input),
        DType::I32 => borrow::<i32>(input),
        DType::I8 => borrow::<i8>(input),
        DType::U8 => borrow::<u8>(input),
        DType::Bool => convert(name, input, |flag: bool| Some(i32::from(flag))),
        DType::F16 => convert(name, input, |half: f16| Some(half.to_f32())),
        DType::I64 => convert(name, input, |wide: i64| i32::try_from(wide).ok()),
        DType::F64 => convert(name, input, |wide: f64| {
            Some(wide as f32).filter(|narrow| narrow.is_finite() == wide.is_finite())
        }),
        other => {
            bail!("input {name:?} is of type {other}, which the embedded device cannot compute")
        }
    }
}

fn borrow<'a, T: Element>(input: &'a Tensor) -> anyhow::Result<ValueOrView<'a>>
where
    ValueView<'a>: From<TensorView<'a, T>>,
{
    Ok(ValueView::from_shape(input.shape(), input.as_slice::<T>()?)?.into())
}

fn convert<Wide: Element + Copy, Narrow: Element>(
    name: &str,
    input: &Tensor,
    narrow: impl Fn(Wide) -> Option<Narrow>,
) -> anyhow::Result<ValueOrView<'static>>
where
    Value: From<rten_tensor::Tensor<Narrow>>,
{
    let mut elements = Vec::with_capacity(input.len());
    for (index, &wide) in input.as_slice::<Wide>()?.iter().enumerate() {
        elements.push(narrow(wide).ok_or_else(|| {
            let message = format!(
                "input {name:?}: element {index} is {wide:?}, but the embedded device computes {} as {}",
                Wide::DTYPE,
                Narrow::DTYPE,
            );
            Error::new(ErrorKind::InvalidInput, message)
        })?);
    }
    Ok(Value::from_shape(input.shape(), elements)?.into())
}

/// Gives rten's result the declared type. If no conversion leads there, it keeps its own, and the
/// executor reports the difference.
pub(super) fn widen(
    value: Value,
    declared: DType,
    call: &Call,
    index: usize,
) -> anyhow::Result<Tensor> {
    match (value, declared) {
        (Value::FloatTensor(value), DType::F16) => fill(&value, call, index, f16::from_f32),
        (Value::FloatTensor(value), DType::F64) => fill(&value, call, index, f64::from),
        (Value::Int32Tensor(value), DType::I64) => fill(&value, call, index, i64::from),
        (Value::Int32Tensor(value), DType::Bool) => fill(&value, call, index, |flag| flag != 0),
        (Value::FloatTensor(value), _) => adopt(value),
        (Value::Int32Tensor(value), _) => adopt(value),
        (Value::Int8Tensor(value), _) => adopt(value),
        (Value::UInt8Tensor(value), _) => adopt(value),
        (other, _) => {
            bail!("output {index}: expected a tensor of {declared}, got a {}", other.dtype())
        }
    }
}

fn adopt<T: Element>(value: rten_tensor::Tensor<T>) -> anyhow::Result<Tensor> {
    let shape = value.shape().to_vec();
    Ok(Tensor::new(shape, value.into_data())?)
}

fn fill<Narrow: Copy, Wide: Element>(
    value: &rten_tensor::Tensor<Narrow>,
    call: &Call,
    index: usize,
    widen: impl Fn(Narrow) -> Wide,
) -> anyhow::Result<Tensor> {
    let mut output = call.alloc_output(index, Wide::DTYPE, value.shape())?;
    for (wide, &narrow) in output.as_mut_slice()?.iter_mut().zip(value.iter()) {
        *wide = widen(narrow);
    }
    Ok(output.freeze())
}

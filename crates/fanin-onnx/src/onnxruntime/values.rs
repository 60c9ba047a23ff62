//! Between fanin's tensors and ONNX Runtime's values.

use anyhow::bail;
use fanin::{DType, Tensor, TensorMut, bf16, f16};
use ort::session::{IoBinding, SessionInputValue};
use ort::value::{DynValue, TensorRef, TensorRefMut};

/// As `fanin::with_element!`, for the types that ONNX Runtime stores as fanin does.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_number!(@arms $dtype, $T, $body;
            F16(f16) BF16(bf16) F32(f32) F64(f64) I8(i8) I16(i16) I32(i32) I64(i64)
            U8(u8) U16(u16) U32(u32) U64(u64) Bool(bool))
    };
    (@arms $dtype:expr, $T:ident, $body:expr; $($variant:ident($ty:ty))*) => {
        match $dtype {
            $(DType::$variant => {
                type $T = $ty;
                $body
            })*
            other => bail!("{other} is not a type of numbers"),
        }
    };
}

pub(super) fn borrow(tensor: &Tensor) -> anyhow::Result<SessionInputValue<'_>> {
    if tensor.dtype() == DType::Bytes {
        return Ok(copy(tensor)?.into());
    }
    with_number!(tensor.dtype(), T => Ok(TensorRef::from_array_view((tensor.shape(), tensor.as_slice::<T>()?))?.into()))
}

pub(super) fn copy(tensor: &Tensor) -> anyhow::Result<DynValue> {
    use ort::value::Tensor as Value;
    let shape = tensor.shape();
    if tensor.dtype() == DType::Bytes {
        let strings: Vec<_> = tensor.strings()?.into_iter().map(String::from).collect();
        return Ok(Value::from_string_array((shape, strings.as_slice()))?.into_dyn());
    }
    with_number!(tensor.dtype(), T => Ok(Value::from_array((shape, tensor.as_slice::<T>()?.to_vec()))?.into_dyn()))
}

/// The binding points into `buffer` from now on, though its type does not say so.
pub(super) fn bind_output(
    binding: &mut IoBinding,
    name: &str,
    buffer: &mut TensorMut,
) -> anyhow::Result<()> {
    let shape = buffer.shape().to_vec();
    with_number!(buffer.dtype(), T => {
        let view = TensorRefMut::from_array_view_mut((shape, buffer.as_mut_slice::<T>()?))?;
        Ok(binding.bind_output(name, view)?)
    })
}

/// Copies `value` into `buffer`, unless ONNX Runtime has written it there.
pub(super) fn fill(buffer: &mut TensorMut, value: &DynValue) -> anyhow::Result<()> {
    with_number!(buffer.dtype(), T => {
        let (shape, elements) = value.try_extract_tensor::<T>()?;
        if buffer.shape() != extents(shape) {
            buffer.reset(buffer.dtype(), extents(shape))?;
        }
        if !std::ptr::eq(elements, buffer.as_slice::<T>()?) {
            buffer.as_mut_slice()?.copy_from_slice(elements);
        }
        Ok(())
    })
}

pub(super) fn extract_strings(value: &DynValue) -> anyhow::Result<Tensor> {
    let (shape, strings) = value.try_extract_strings()?;
    Ok(Tensor::new(extents(shape), strings.into_iter().map(String::into_bytes).collect())?)
}

pub(super) fn shape(value: &DynValue) -> Vec<usize> {
    value.dtype().tensor_shape().map(|shape| extents(shape)).unwrap_or_default()
}

fn extents(shape: &[i64]) -> Vec<usize> {
    shape.iter().map(|&extent| extent as usize).collect()
}

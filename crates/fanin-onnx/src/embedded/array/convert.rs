//! Between element types, and between arrays and fanin's tensors.

use anyhow::{Context as _, ensure};
use bytemuck::{NoUninit, cast_slice, cast_slice_mut};
use fanin::{DType, Element, Tensor, bf16, f16};
use half::slice::HalfFloatSliceExt;
use smallvec::SmallVec;

use super::element::{Stored, Type, with_stored, with_word};
use super::elementwise::{map, update};
use super::reader::Reader;
use super::strided::{Array, Storage};
use crate::embedded::arena::Charge;
use crate::embedded::context::Context;

/// Lists of axes, extents and the like are short. This keeps one that a request sets from taking memory.
const LONGEST_LIST: usize = 1 << 16;

fn convert<I: Stored, O: Stored>(x: &[u8], y: &mut [u8], apply: impl Fn(I) -> O) {
    cast_slice_mut(y).iter_mut().zip(cast_slice(x)).for_each(|(y, &x)| *y = apply(x));
}

impl Array {
    /// Shares the tensor's elements, unless they are 16-bit floats.
    pub(crate) fn from_tensor(cx: Context<'_>, tensor: &Tensor) -> anyhow::Result<Self> {
        fn bytes<T: Element + NoUninit>(tensor: &Tensor) -> &[u8] {
            cast_slice(tensor.as_slice::<T>().expect("it was checked when the array was made"))
        }
        let (ty, shape) = (Type::from_dtype(tensor.dtype())?, tensor.shape());
        let bytes = match ty {
            Type::F16 | Type::BF16 => {
                let mut array = Self::new(cx, ty, shape)?;
                match ty {
                    Type::F16 => {
                        tensor.as_slice::<f16>()?.convert_to_f32_slice(array.elements_mut()?)
                    }
                    _ => tensor.as_slice::<bf16>()?.convert_to_f32_slice(array.elements_mut()?),
                }
                return Ok(array);
            }
            Type::Bool => tensor.as_slice::<bool>().map(|_| bytes::<bool> as fn(&_) -> &_)?,
            _ => with_stored!(ty, T => tensor.as_slice::<T>().map(|_| bytes::<T> as fn(&_) -> &_)?),
        };
        Ok(Self::over(ty, shape, Storage::Input(tensor.clone(), bytes)))
    }

    /// Hands its buffer over if it can. The charge counts the tensor until the call ends.
    pub(crate) fn into_tensor(self, cx: Context<'_>) -> anyhow::Result<(Tensor, Charge)> {
        let (ty, shape, len) = (self.ty(), self.shape().to_vec(), self.len());
        match ty.dtype().with_context(|| format!("a tensor cannot be of type {ty}"))? {
            DType::F16 => self.converted(cx, f16::from_f32),
            DType::BF16 => self.converted(cx, bf16::from_f32),
            DType::Bool => self.converted(cx, |flag: u8| flag != 0),
            _ => with_stored!(ty, T => {
                let (mut elements, charge) = self.into_vec::<T>(cx)?;
                // A short slice of a large result must not keep all of it alive.
                if elements.capacity() / 2 > len {
                    elements.shrink_to_fit();
                }
                Ok((Tensor::new(shape, elements)?, charge))
            }),
        }
    }

    /// A copy, if it is a small view of a large buffer that it would otherwise keep alive.
    pub(crate) fn compacted(self, cx: Context<'_>) -> anyhow::Result<Self> {
        let whole = self.buffer::<u8>().0.len();
        if whole <= (4 * self.len() * self.ty().size()).max(1024) {
            return Ok(self);
        }
        let (ty, words) = (self.ty(), self.into_words());
        let copy =
            || with_word!(ty, W => map::<W, W>(cx, &words, &|from, to| to.copy_from_slice(from)));
        Ok(cx.threads.run(copy)?.typed(ty))
    }

    /// Its elements, in its own buffer if nothing else uses that.
    pub(crate) fn into_vec<T: Stored>(self, cx: Context<'_>) -> anyhow::Result<(Vec<T>, Charge)> {
        let len = self.len();
        let whole = self.into_buffer().or_else(|part| {
            let copy = map::<T, T>(cx, &part, &|from, to| to.copy_from_slice(from))?;
            copy.into_buffer().ok().context("a new array owns its buffer")
        });
        let (mut elements, charge) = whole?.into_vec();
        elements.truncate(len);
        Ok((elements, charge))
    }

    fn converted<S: Stored, T: Element>(
        self,
        cx: Context<'_>,
        convert: impl Fn(S) -> T,
    ) -> anyhow::Result<(Tensor, Charge)> {
        let array = self.contiguous(cx)?;
        let charge = cx.arena.charge((array.len() * size_of::<T>()) as u64)?;
        let elements = array.elements::<S>()?.iter().copied().map(convert).collect();
        Ok((Tensor::new(array.shape(), elements)?, charge))
    }

    /// Converts as the operator `Cast` does: floats round to the nearest, and integers wrap.
    pub(crate) fn cast(self, cx: Context<'_>, to: Type) -> anyhow::Result<Self> {
        if self.ty() == to {
            return Ok(self);
        }
        // Arithmetic on 16-bit floats keeps the extra precision of `f32`, which must not show here.
        let from = self.rounded(cx)?;
        from.converted_to(cx, to)?.rounded(cx)
    }

    /// As [`Array::cast`], but a 16-bit float keeps the precision of `f32`. For the steps inside one operator.
    pub(crate) fn converted_to(self, cx: Context<'_>, to: Type) -> anyhow::Result<Self> {
        let from = self.ty();
        if from == to || from.stored() == to.stored() && to != Type::Bool {
            return Ok(self.typed(to));
        }
        let kernel: fn(&[u8], &mut [u8]) = match to {
            Type::Bool => {
                with_stored!(from, I => |x, y| convert(x, y, |x: I| u8::from(x != I::default())))
            }
            #[allow(
                clippy::unnecessary_cast,
                reason = "the types are equal in arms that never run"
            )]
            _ => {
                with_stored!(from, I => with_stored!(to, O => |x, y| convert(x, y, |x: I| x as O)))
            }
        };
        // The loop around a kernel is compiled for each two sizes, and not for each two types.
        let words = self.into_words();
        let converted = with_word!(from, I => with_word!(to, O => {
            map::<I, O>(cx, &words, &|x, y| kernel(cast_slice(x), cast_slice_mut(y)))
        }));
        Ok(converted?.typed(to))
    }

    /// In the [`Number`](super::Number) that its type is computed in.
    pub(crate) fn widened(self, cx: Context<'_>) -> anyhow::Result<Self> {
        let computed = self.ty().computed();
        self.converted_to(cx, computed)
    }

    /// Drops whatever its storage holds beyond its type.
    pub(crate) fn rounded(self, cx: Context<'_>) -> anyhow::Result<Self> {
        match self.ty() {
            Type::F16 => update::<f32>(cx, self, 1, &|_, elements| {
                let mut halves = [f16::ZERO; 256];
                for floats in elements.chunks_mut(halves.len()) {
                    halves[..floats.len()].convert_from_f32_slice(floats);
                    halves[..floats.len()].convert_to_f32_slice(floats);
                }
            }),
            Type::BF16 => update::<f32>(cx, self, 1, &|_, elements| {
                elements.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32());
            }),
            Type::I4 => {
                update::<i8>(cx, self, 1, &|_, all| all.iter_mut().for_each(|x| *x = *x << 4 >> 4))
            }
            Type::U4 => update::<u8>(cx, self, 1, &|_, all| all.iter_mut().for_each(|x| *x &= 0xf)),
            _ => Ok(self),
        }
    }

    /// The elements of a short array, as integers.
    pub(crate) fn to_ints(&self) -> anyhow::Result<SmallVec<[i64; 8]>> {
        ensure!(self.len() <= LONGEST_LIST, "expected a short list of numbers, got {self}");
        #[allow(clippy::unnecessary_cast, reason = "one of the types is `i64`")]
        Ok(
            with_stored!(self.ty(), T => Reader::<T>::new(self, 0).next(self.len()).iter().map(|&x| x as i64).collect()),
        )
    }

    /// The elements of a short array, as floats.
    pub(crate) fn to_floats(&self) -> anyhow::Result<SmallVec<[f64; 8]>> {
        ensure!(self.len() <= LONGEST_LIST, "expected a short list of numbers, got {self}");
        #[allow(clippy::unnecessary_cast, reason = "one of the types is `f64`")]
        Ok(
            with_stored!(self.ty(), T => Reader::<T>::new(self, 0).next(self.len()).iter().map(|&x| x as f64).collect()),
        )
    }

    /// Its only element.
    pub(crate) fn item<T: Stored>(&self) -> anyhow::Result<T> {
        ensure!(self.len() == 1, "expected one number, got {self}");
        Ok(self.elements()?[0])
    }

    /// Its only element, as an integer.
    pub(crate) fn to_int(&self) -> anyhow::Result<i64> {
        ensure!(self.len() == 1, "expected one number, got {self}");
        Ok(self.to_ints()?[0])
    }

    /// Its only element, as a float.
    pub(crate) fn to_float(&self) -> anyhow::Result<f64> {
        ensure!(self.len() == 1, "expected one number, got {self}");
        Ok(self.to_floats()?[0])
    }
}

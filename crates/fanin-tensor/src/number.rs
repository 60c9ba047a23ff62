//! Elements as numbers, whatever their type.

use std::fmt;

use half::{bf16, f16};

use crate::error::Problem;
use crate::{DType, Element, Tensor, TensorError, with_element};

/// The value of any element but a string. A bool is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Number {
    /// Of an integer type.
    Whole(i128),
    /// Of a floating-point type.
    Float(f64),
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(whole) => write!(f, "{whole}"),
            Self::Float(float) => write!(f, "{float:?}"),
        }
    }
}

pub(crate) trait Numeric: Sized {
    fn get(&self) -> Option<Number>;
    fn holding(number: Number) -> Option<Self>;
}

macro_rules! numeric {
    (whole: $($whole:ty),*; floats: $($float:ty = $round:expr),*) => {
        $(impl Numeric for $whole {
            #[inline]
            fn get(&self) -> Option<Number> {
                Some(Number::Whole((*self).into()))
            }

            #[inline]
            fn holding(number: Number) -> Option<Self> {
                match number {
                    Number::Whole(whole) => whole.try_into().ok(),
                    Number::Float(float) if float.fract() == 0.0 => (float as i128).try_into().ok(),
                    Number::Float(_) => None,
                }
            }
        })*
        $(impl Numeric for $float {
            #[inline]
            fn get(&self) -> Option<Number> {
                Some(Number::Float((*self).into()))
            }

            #[inline]
            fn holding(number: Number) -> Option<Self> {
                let own: Self = $round(match number {
                    Number::Whole(whole) => whole as f64,
                    Number::Float(float) => float,
                });
                let fits = match number {
                    Number::Whole(whole) => f64::from(own) as i128 == whole,
                    Number::Float(float) => f64::from(own).is_finite() == float.is_finite(),
                };
                fits.then_some(own)
            }
        })*
    };
}

numeric! {
    whole: i8, i16, i32, i64, u8, u16, u32, u64;
    floats: f16 = f16::from_f64, bf16 = bf16::from_f64, f32 = |wide| wide as f32, f64 = |same| same
}

impl Numeric for bool {
    fn get(&self) -> Option<Number> {
        Some(Number::Whole((*self).into()))
    }

    fn holding(number: Number) -> Option<Self> {
        u8::holding(number).filter(|&bit| bit <= 1).map(|bit| bit == 1)
    }
}

impl Numeric for Vec<u8> {
    fn get(&self) -> Option<Number> {
        None
    }

    fn holding(_: Number) -> Option<Self> {
        None
    }
}

impl DType {
    /// Whether it is `f16`, `bf16`, `f32` or `f64`.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

impl Tensor {
    /// The same numbers in another type, as [`Element::from_number`] converts them.
    ///
    /// # Errors
    /// If one does not fit, just one of the types is strings, or the tensor is not on the host.
    pub fn cast(&self, dtype: DType) -> Result<Self, TensorError> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        } else if [dtype, self.dtype()].contains(&DType::Bytes) {
            return Err(Problem::WrongType { expected: dtype, found: self.dtype() }.into());
        }
        let numbers: Box<dyn Iterator<Item = Number>> = with_element!(self.dtype(), T => Box::new(self.as_slice::<T>()?.iter().filter_map(T::to_number)));
        let misfit =
            |index, number: Number| Problem::Misfit { index, number: number.to_string(), dtype };
        with_element!(dtype, T => {
            let fitted = numbers.enumerate().map(|(at, it)| T::from_number(it).ok_or_else(|| misfit(at, it)));
            Self::new(self.shape(), fitted.collect::<Result<_, _>>()?)
        })
    }
}

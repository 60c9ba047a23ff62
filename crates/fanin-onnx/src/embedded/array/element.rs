//! Element types, and the Rust types that hold them.

use std::fmt;

use bytemuck::Pod;
use fanin::DType;

use crate::embedded::error::unsupported;
use crate::proto::element;

/// An array's element type. Those without arithmetic of their own are [stored](Type::stored) as another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    F16,
    BF16,
    F32,
    F64,
    I4,
    I8,
    I16,
    I32,
    I64,
    U4,
    U8,
    U16,
    U32,
    U64,
    Bool,
}

const DTYPES: [(Type, DType); 13] = [
    (Type::F16, DType::F16),
    (Type::BF16, DType::BF16),
    (Type::F32, DType::F32),
    (Type::F64, DType::F64),
    (Type::I8, DType::I8),
    (Type::I16, DType::I16),
    (Type::I32, DType::I32),
    (Type::I64, DType::I64),
    (Type::U8, DType::U8),
    (Type::U16, DType::U16),
    (Type::U32, DType::U32),
    (Type::U64, DType::U64),
    (Type::Bool, DType::Bool),
];

impl Type {
    /// From the file format's number for it.
    pub(crate) fn from_onnx(number: i64) -> anyhow::Result<Self> {
        let known = i32::try_from(number).ok();
        match known {
            Some(element::U4) => Ok(Self::U4),
            Some(element::I4) => Ok(Self::I4),
            _ => match known.and_then(element::dtype) {
                Some(dtype) => Self::from_dtype(dtype),
                None => unsupported!("with ONNX element type {number}"),
            },
        }
    }

    pub(crate) fn from_dtype(dtype: DType) -> anyhow::Result<Self> {
        match DTYPES.iter().find(|(_, own)| *own == dtype) {
            Some(&(ty, _)) => Ok(ty),
            None => unsupported!("with strings"),
        }
    }

    pub(crate) fn dtype(self) -> Option<DType> {
        DTYPES.iter().find(|(own, _)| *own == self).map(|&(_, dtype)| dtype)
    }

    /// The type that its elements have in memory.
    pub(crate) fn stored(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::I4 => Self::I8,
            Self::U4 | Self::Bool => Self::U8,
            other => other,
        }
    }

    /// The bytes that an element takes in memory.
    pub(crate) fn size(self) -> usize {
        with_stored!(self, T => size_of::<T>())
    }

    /// The unsigned integer of its size.
    pub(crate) fn word(self) -> Self {
        match self.size() {
            1 => Self::U8,
            2 => Self::U16,
            4 => Self::U32,
            _ => Self::U64,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self.stored(), Self::F32 | Self::F64)
    }

    /// The narrowest [`Number`] that holds all its values.
    pub(crate) fn computed(self) -> Self {
        match self.stored() {
            Self::I8 | Self::I16 | Self::U8 | Self::U16 => Self::I32,
            Self::U32 => Self::I64,
            other => other,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that elements are stored as.
pub(crate) trait Stored: Pod + Default + PartialOrd + Send + Sync {
    const TYPE: Type;
}

macro_rules! stored {
    ($($variant:ident($ty:ty))*) => {$(
        impl Stored for $ty {
            const TYPE: Type = Type::$variant;
        }
    )*};
}

stored!(F32(f32) F64(f64) I8(i8) I16(i16) I32(i32) I64(i64) U8(u8) U16(u16) U32(u32) U64(u64));

/// A type that arithmetic is compiled for. Integers wrap, and a division by zero gives zero.
pub(crate) trait Number: Stored {
    const ZERO: Self;
    const ONE: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    /// With the sign of `self`.
    fn remainder(self, other: Self) -> Self;
    fn is_nan(self) -> bool;
}

macro_rules! integers {
    ($($ty:ty)*) => {$(
        impl Number for $ty {
            const ZERO: Self = 0;
            const ONE: Self = 1;

            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            fn over(self, other: Self) -> Self {
                if other == 0 { 0 } else { self.wrapping_div(other) }
            }
            fn remainder(self, other: Self) -> Self {
                self.checked_rem(other).unwrap_or(0)
            }
            fn is_nan(self) -> bool {
                false
            }
        }
    )*};
}

macro_rules! floats {
    ($($ty:ty)*) => {$(
        impl Number for $ty {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;

            fn plus(self, other: Self) -> Self {
                self + other
            }
            fn minus(self, other: Self) -> Self {
                self - other
            }
            fn times(self, other: Self) -> Self {
                self * other
            }
            fn over(self, other: Self) -> Self {
                self / other
            }
            fn remainder(self, other: Self) -> Self {
                self % other
            }
            fn is_nan(self) -> bool {
                <$ty>::is_nan(self)
            }
        }
    )*};
}

integers!(i32 i64 u64);
floats!(f32 f64);

/// Evaluates `$body` with `$T` as the one of the listed types that `$ty` is.
macro_rules! with_one_of {
    ($ty:expr, $T:ident, $body:expr; $($variant:ident($rust:ty))*; $last:ty) => {
        match $ty {
            $($crate::embedded::array::Type::$variant => {
                type $T = $rust;
                $body
            })*
            _ => {
                type $T = $last;
                $body
            }
        }
    };
}

/// Evaluates `$body` with `$T` as the Rust type that `$ty` is stored as.
macro_rules! with_stored {
    ($ty:expr, $T:ident => $body:expr) => {
        $crate::embedded::array::with_one_of!($ty.stored(), $T, $body;
            F32(f32) F64(f64) I8(i8) I16(i16) I32(i32) I64(i64) U8(u8) U16(u16) U32(u32); u64)
    };
}

/// Evaluates `$body` with `$T` as the [`Number`] that `$ty` is [computed](Type::computed) in.
macro_rules! with_number {
    ($ty:expr, $T:ident => $body:expr) => {
        $crate::embedded::array::with_one_of!($ty.computed(), $T, $body; F32(f32) F64(f64) I32(i32) I64(i64); u64)
    };
}

/// Evaluates `$body` with `$T` as `f64` if `$ty` is that, and otherwise as `f32`.
macro_rules! with_float {
    ($ty:expr, $T:ident => $body:expr) => {
        $crate::embedded::array::with_one_of!($ty, $T, $body; F64(f64); f32)
    };
}

/// Evaluates `$body` with `$T` as the unsigned integer of `$ty`'s size, for work that only moves bits.
macro_rules! with_word {
    ($ty:expr, $T:ident => $body:expr) => {
        $crate::embedded::array::with_one_of!($ty.word(), $T, $body; U8(u8) U16(u16) U32(u32); u64)
    };
}

pub(crate) use {with_float, with_number, with_one_of, with_stored, with_word};

//! Element types, and the one table that ties each to its Rust type.

use std::fmt;

use half::{bf16, f16};

use crate::TensorError;
use crate::error::Problem;
use crate::number::{Number, Numeric};
use crate::storage::Store;

/// A Rust type that a tensor can hold. Byte strings are `Vec<u8>`.
pub trait Element:
    Stored + Clone + Default + PartialEq + fmt::Debug + Send + Sync + 'static
{
    /// The run-time name of this type.
    const DTYPE: DType;

    /// Its value, unless it is a string.
    fn to_number(&self) -> Option<Number>;

    /// `number` in this type, if it fits. A float may be rounded to another, but must stay finite. Anything
    /// else must stay exactly what it is.
    fn from_number(number: Number) -> Option<Self>;
}

/// Converts between a typed store and an erased one. Unnameable outside, so it seals [`Element`].
pub trait Stored: Sized {
    fn erase(store: Store<Self>) -> AnyStore;
    fn store(any: &AnyStore) -> Option<&Store<Self>>;
    fn store_mut(any: &mut AnyStore) -> Option<&mut Store<Self>>;
}

macro_rules! elements {
    ($($variant:ident($ty:ty) = $name:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant,)*
        }

        impl DType {
            pub(crate) const NAMES: &[&str] = &[$($name),*];
            pub(crate) const COUNT: usize = Self::NAMES.len();
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }

        /// Reads what `Display` writes.
        impl std::str::FromStr for DType {
            type Err = TensorError;

            fn from_str(name: &str) -> Result<Self, TensorError> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(Problem::UnknownType { name: name.into() }.into()),
                }
            }
        }

        #[expect(missing_debug_implementations, reason = "public only to seal `Element`")]
        pub enum AnyStore {
            $($variant(Store<$ty>),)*
        }

        impl AnyStore {
            pub(crate) fn dtype(&self) -> DType {
                match self { $(Self::$variant(_) => DType::$variant,)* }
            }

            pub(crate) fn len(&self) -> usize {
                match self { $(Self::$variant(store) => store.as_slice().len(),)* }
            }

            pub(crate) fn is_writable(&self) -> bool {
                match self { $(Self::$variant(store) => !matches!(store, Store::Foreign(_)),)* }
            }
        }

        $(
            impl Element for $ty {
                const DTYPE: DType = DType::$variant;

                #[inline]
                fn to_number(&self) -> Option<Number> {
                    Numeric::get(self)
                }

                #[inline]
                fn from_number(number: Number) -> Option<Self> {
                    Numeric::holding(number)
                }
            }

            impl Stored for $ty {
                fn erase(store: Store<Self>) -> AnyStore {
                    AnyStore::$variant(store)
                }

                #[inline]
                fn store(any: &AnyStore) -> Option<&Store<Self>> {
                    if let AnyStore::$variant(store) = any { Some(store) } else { None }
                }

                #[inline]
                fn store_mut(any: &mut AnyStore) -> Option<&mut Store<Self>> {
                    if let AnyStore::$variant(store) = any { Some(store) } else { None }
                }
            }
        )*
    };
}

elements! {
    F16(f16) = "f16",
    BF16(bf16) = "bf16",
    F32(f32) = "f32",
    F64(f64) = "f64",
    I8(i8) = "i8",
    I16(i16) = "i16",
    I32(i32) = "i32",
    I64(i64) = "i64",
    U8(u8) = "u8",
    U16(u16) = "u16",
    U32(u32) = "u32",
    U64(u64) = "u64",
    Bool(bool) = "bool",
    Bytes(Vec<u8>) = "bytes",
}

/// Evaluates an expression with a type alias bound to the element type of a [`DType`].
///
/// Element types may be added, so the expression should rely only on `T:` [`Element`].
///
/// ```
/// # use fanin_tensor::{DType, with_element};
/// assert_eq!(with_element!(DType::F16, T => size_of::<T>()), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body;
            F16($crate::f16) BF16($crate::bf16) F32(f32) F64(f64) I8(i8) I16(i16) I32(i32) I64(i64)
            U8(u8) U16(u16) U32(u32) U64(u64) Bool(bool) Bytes(::std::vec::Vec<u8>))
    };
    (@arms $dtype:expr, $T:ident, $body:expr; $($variant:ident($ty:ty))*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $ty;
                $body
            })*
            // The macro lists every type, but other crates must assume that there are more.
            #[allow(unreachable_patterns)]
            _ => unreachable!(),
        }
    };
}

//! Messages that keep the fields that they do not declare, which prost's derive drops.

use prost::DecodeError;
use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType};

/// A Rust type as one field of a message.
pub(crate) trait Field {
    fn merge(
        &mut self,
        wire: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError>;
    fn encode(&self, tag: u32, buf: &mut impl BufMut);
    fn encoded_len(&self, tag: u32) -> usize;
}

/// Implements `Field` for `Option<T>` and `Vec<T>`, through one of prost's encodings.
macro_rules! optional_and_repeated {
    ($($ty:ty: $encoding:ident),*) => {$(
        impl $crate::proto::wire::Field for Option<$ty> {
            fn merge(&mut self, wire: WireType, buf: &mut impl Buf, context: DecodeContext) -> Result<(), DecodeError> {
                prost::encoding::$encoding::merge(wire, self.get_or_insert_default(), buf, context)
            }
            fn encode(&self, tag: u32, buf: &mut impl BufMut) {
                self.iter().for_each(|value| prost::encoding::$encoding::encode(tag, value, buf));
            }
            fn encoded_len(&self, tag: u32) -> usize {
                self.as_ref().map_or(0, |value| prost::encoding::$encoding::encoded_len(tag, value))
            }
        }

        impl $crate::proto::wire::Field for Vec<$ty> {
            fn merge(&mut self, wire: WireType, buf: &mut impl Buf, context: DecodeContext) -> Result<(), DecodeError> {
                prost::encoding::$encoding::merge_repeated(wire, self, buf, context)
            }
            fn encode(&self, tag: u32, buf: &mut impl BufMut) {
                prost::encoding::$encoding::encode_repeated(tag, self, buf);
            }
            fn encoded_len(&self, tag: u32) -> usize {
                prost::encoding::$encoding::encoded_len_repeated(tag, self)
            }
        }
    )*};
}
pub(super) use optional_and_repeated;

optional_and_repeated!(String: string, Bytes: bytes, i64: int64, f32: float);

/// Implements `Field` for a type whose default is not written.
macro_rules! unless_default {
    ($($ty:ty: $merge:path, $encode:path, $len:path;)*) => {$(
        impl Field for $ty {
            fn merge(&mut self, wire: WireType, buf: &mut impl Buf, context: DecodeContext) -> Result<(), DecodeError> {
                $merge(wire, self, buf, context)
            }
            fn encode(&self, tag: u32, buf: &mut impl BufMut) {
                if *self != Self::default() {
                    $encode(tag, self, buf);
                }
            }
            fn encoded_len(&self, tag: u32) -> usize {
                if *self == Self::default() { 0 } else { $len(tag, self) }
            }
        }
    )*};
}

unless_default! {
    String: encoding::string::merge, encoding::string::encode, encoding::string::encoded_len;
    i32: encoding::int32::merge, encoding::int32::encode, encoding::int32::encoded_len;
    i64: encoding::int64::merge, encoding::int64::encode, encoding::int64::encoded_len;
    Packed<i64>: encoding::int64::merge_repeated, encoding::int64::encode_packed, encoding::int64::encoded_len_packed;
}

/// A repeated number that is written as one run.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Packed<T>(Vec<T>);

impl<T> std::ops::Deref for Packed<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> std::ops::DerefMut for Packed<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

/// Copies one field from `buf` to `kept`.
pub(super) fn keep(
    tag: u32,
    wire: WireType,
    buf: &mut impl Buf,
    context: DecodeContext,
    kept: &mut Vec<u8>,
) -> Result<(), DecodeError> {
    macro_rules! copy {
        ($encoding:ident, $ty:ty) => {{
            let mut value = <$ty>::default();
            encoding::$encoding::merge(wire, &mut value, buf, context)?;
            encoding::$encoding::encode(tag, &value, kept);
        }};
    }
    match wire {
        WireType::Varint => copy!(uint64, u64),
        WireType::SixtyFourBit => copy!(fixed64, u64),
        WireType::ThirtyTwoBit => copy!(fixed32, u32),
        // A group, which ONNX does not use, is an error here.
        _ => copy!(bytes, Bytes),
    }
    Ok(())
}

/// Declares messages as `Name { tag field: Type, .. }`. Fields after a `;` are not on the wire.
macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        $name:ident {
            $($(#[$field_doc:meta])* $tag:literal $field:ident: $ty:ty),*
            $(; $(#[$own_doc:meta])* $own:ident: $own_ty:ty)?
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default)]
        pub(crate) struct $name {
            $($(#[$field_doc])* pub(crate) $field: $ty,)*
            $($(#[$own_doc])* pub(crate) $own: $own_ty,)?
            pub(crate) unknown: Vec<u8>,
        }

        impl prost::Message for $name {
            fn merge_field(&mut self, tag: u32, wire: WireType, buf: &mut impl Buf, context: DecodeContext) -> Result<(), DecodeError> {
                match tag {
                    $($tag => wire::Field::merge(&mut self.$field, wire, buf, context),)*
                    _ => wire::keep(tag, wire, buf, context, &mut self.unknown),
                }
            }
            fn encode_raw(&self, buf: &mut impl BufMut) {
                $(wire::Field::encode(&self.$field, $tag, buf);)*
                buf.put_slice(&self.unknown);
            }
            fn encoded_len(&self) -> usize {
                self.unknown.len() $(+ wire::Field::encoded_len(&self.$field, $tag))*
            }
            fn clear(&mut self) {
                *self = Self::default();
            }
        }

        wire::optional_and_repeated!($name: message);
    )*};
}
pub(super) use messages;

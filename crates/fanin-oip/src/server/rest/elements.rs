//! A tensor's elements in JSON: a flat list, or lists nested as its shape says.

use std::fmt;

use fanin::{DType, Element, Number, Tensor, with_element};
use serde::de::{self, DeserializeSeed, SeqAccess, Unexpected};

use crate::wire::{Form, clip, type_name};

enum Scalar<'a> {
    Number(Number),
    Text(&'a str),
}

pub(super) fn parse(form: &Form, json: &str) -> anyhow::Result<Tensor> {
    if form.dtype == DType::Bytes {
        return collect(form, json, |scalar| match scalar {
            Scalar::Text(text) => Some(Vec::<u8>::from(text)),
            Scalar::Number(_) => None,
        });
    }
    with_element!(form.dtype, T => collect(form, json, |scalar| T::from_number(match scalar {
        // JSON writes 1e20 and 100000000000000000000 alike.
        Scalar::Number(Number::Whole(whole)) if T::DTYPE.is_float() => Number::Float(whole as f64),
        // A whole number that has passed through a double may have changed.
        Scalar::Number(Number::Float(float)) if !T::DTYPE.is_float() && float.abs() >= (1_u64 << 53) as f64 => return None,
        Scalar::Number(number) => number,
        Scalar::Text(text @ ("NaN" | "Infinity" | "-Infinity")) => Number::Float(text.parse().ok()?),
        Scalar::Text(_) => return None,
    })))
}

fn collect<T: Element>(
    form: &Form,
    json: &str,
    convert: impl Fn(Scalar<'_>) -> Option<T>,
) -> anyhow::Result<Tensor> {
    let mut elements = Vec::new();
    let mut push = |scalar: Scalar<'_>| {
        elements.push(convert(scalar)?);
        Some(elements.len())
    };
    let mut walk = Walk { form, push: &mut push, depth: 0, is_flat: None };
    walk.deserialize(&mut serde_json::Deserializer::from_str(json))?;
    form.check_len(elements.len())?;
    Ok(Tensor::new(&form.shape, elements)?)
}

struct Walk<'a> {
    form: &'a Form,
    /// Returns how many elements there are now, unless this one does not fit the type.
    push: &'a mut dyn FnMut(Scalar<'_>) -> Option<usize>,
    /// How many lists are open.
    depth: usize,
    is_flat: Option<bool>,
}

impl Walk<'_> {
    fn scalar<E: de::Error>(&mut self, scalar: Scalar<'_>, found: Unexpected<'_>) -> Result<(), E> {
        let is_flat = *self.is_flat.get_or_insert(self.depth <= 1);
        if !is_flat && self.depth != self.form.shape.len() {
            return Err(self.misshapen());
        }
        let count = (self.push)(scalar).ok_or_else(|| E::invalid_value(found, &self))?;
        if count > self.form.len { self.form.check_len(count).map_err(E::custom) } else { Ok(()) }
    }

    fn misshapen<E: de::Error>(&self) -> E {
        E::custom(format_args!(
            "its data is neither flat nor nested as shape {:?}",
            self.form.shape
        ))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Walk<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> de::Visitor<'de> for &mut Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an element of {}", type_name(self.form.dtype))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (depth, mut len) = (self.depth, 0);
        if depth > 0 && (*self.is_flat.get_or_insert(false) || depth >= self.form.shape.len()) {
            return Err(self.misshapen());
        }
        self.depth += 1;
        while list.next_element_seed(&mut *self)?.is_some() {
            len += 1;
        }
        self.depth -= 1;
        if self.is_flat == Some(false) && len != self.form.shape[depth] {
            Err(self.misshapen())
        } else {
            Ok(())
        }
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<(), E> {
        if self.form.dtype != DType::Bool {
            return Err(E::invalid_type(Unexpected::Bool(flag), &self));
        }
        self.scalar(Scalar::Number(Number::Whole(flag.into())), Unexpected::Bool(flag))
    }

    fn visit_i64<E: de::Error>(self, whole: i64) -> Result<(), E> {
        self.scalar(Scalar::Number(Number::Whole(whole.into())), Unexpected::Signed(whole))
    }

    fn visit_u64<E: de::Error>(self, whole: u64) -> Result<(), E> {
        self.scalar(Scalar::Number(Number::Whole(whole.into())), Unexpected::Unsigned(whole))
    }

    fn visit_f64<E: de::Error>(self, float: f64) -> Result<(), E> {
        self.scalar(Scalar::Number(Number::Float(float)), Unexpected::Float(float))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.scalar(Scalar::Text(text), Unexpected::Str(clip(text)))
    }
}

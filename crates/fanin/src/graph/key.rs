//! The two ways to say which value is meant: by name and by handle.

use std::borrow::Cow;

use super::{Value, ValueId};

#[derive(Clone, Debug)]
pub enum Selector<'a> {
    Name(Cow<'a, str>),
    Handle { graph: u64, value: ValueId },
}

impl Selector<'_> {
    #[inline]
    pub(crate) fn into_owned(self) -> Selector<'static> {
        match self {
            Self::Name(name) => Selector::Name(name.into_owned().into()),
            Self::Handle { graph, value } => Selector::Handle { graph, value },
        }
    }
}

/// The name or the [`Value`] handle of a value of any type.
pub trait AnyKey {
    // Its return type cannot be named outside, which seals the trait.
    #[doc(hidden)]
    fn selector(&self) -> Selector<'_>;
}

/// The name or the handle of a value of type `T`. A handle's type is checked by the compiler, a
/// name's when it is used.
pub trait Key<T>: AnyKey {}

impl<T> AnyKey for Value<T> {
    #[inline]
    fn selector(&self) -> Selector<'_> {
        Selector::Handle { graph: self.graph, value: self.id }
    }
}

impl<T> Key<T> for Value<T> {}

macro_rules! names {
    ($($text:ty),*) => {$(
        impl AnyKey for $text {
            fn selector(&self) -> Selector<'_> {
                Selector::Name(Cow::Borrowed(self))
            }
        }

        impl<T> Key<T> for $text {}
    )*};
}

names!(&str, String, &String);

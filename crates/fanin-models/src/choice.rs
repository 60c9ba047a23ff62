//! Options that are written as one of a few words.

use std::fmt::Display;

use anyhow::Context;

/// The one of `all` that is displayed as `text`.
pub(crate) fn parse<T: Copy + Display>(what: &str, all: &[T], text: &str) -> anyhow::Result<T> {
    all.iter().copied().find(|choice| choice.to_string() == text).with_context(|| {
        let known: Vec<_> = all.iter().map(T::to_string).collect();
        format!("there is no {what} {text:?}; there are {}", known.join(", "))
    })
}

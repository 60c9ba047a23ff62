//! Why an operator fails, and how the message comes to name it.

use std::fmt;

use anyhow::anyhow;
use fanin::{Error, ErrorKind};

const WAY_OUT: &str = "ONNX Runtime may run it (`--device ort`)";

/// A valid form of an operator that this device does not compute. The text completes the sentence
/// "the embedded device cannot run the operator ...".
#[derive(Debug)]
pub(super) struct Unsupported(pub(super) String);

/// The call needs this many bytes in all, and the budget does not have them now.
#[derive(Debug)]
pub(super) struct Shortage(pub(super) u64);

/// Returns an [`Unsupported`] error.
macro_rules! unsupported {
    ($($form:tt)*) => {
        return Err($crate::embedded::error::Unsupported(format!($($form)*)).into())
    };
}
pub(super) use unsupported;

/// For a value that no model could make sense of, such as an index past the end of its table.
pub(super) fn invalid_input(message: impl Into<String>) -> anyhow::Error {
    Error::new(ErrorKind::InvalidInput, message.into()).into()
}

pub(super) fn cancelled() -> anyhow::Error {
    Error::new(ErrorKind::Cancelled, "the call was cancelled").into()
}

/// Names the operator in its error, which keeps its kind.
pub(super) fn in_operator(operator: &dyn fmt::Display, error: anyhow::Error) -> anyhow::Error {
    if error.is::<Shortage>() {
        error
    } else if let Some(Unsupported(form)) = error.downcast_ref() {
        anyhow!("the embedded device cannot run {operator} {form}; {WAY_OUT}")
    } else if let Some(error) = error.downcast_ref::<Error>() {
        Error::new(error.kind(), format!("{operator}: {error}")).into()
    } else {
        anyhow!("{operator}: {error:#}")
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the embedded device cannot run a model {}; {WAY_OUT}", self.0)
    }
}

impl std::error::Error for Unsupported {}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it needs at least {} bytes of memory", self.0)
    }
}

impl std::error::Error for Shortage {}

//! The `fanin` command, as a user meets it.

#[cfg(feature = "ort")]
mod check;
mod partition;
mod run;
mod support;

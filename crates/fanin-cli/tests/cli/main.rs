//! The `fanin` command, as a user meets it.

#[cfg(feature = "ort")]
mod check;
mod devices;
mod fallback;
mod limits;
mod lines;
mod partition;
mod run;
mod serve;
mod support;
mod tasks;
mod views;

//! The `fanin` command, as a user meets it.

#[cfg(feature = "ort")]
mod check;
mod devices;
mod fallback;
#[cfg(unix)]
mod interrupted;
mod limits;
mod lines;
mod partition;
mod reload;
mod run;
mod serve;
mod served;
mod support;
mod tasks;
mod views;

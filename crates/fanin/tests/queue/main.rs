//! Data queues and streams, through the public API.

mod closing;
mod flow;
mod manager;
mod random;
mod source;
mod stream;
mod support;
mod uploads;

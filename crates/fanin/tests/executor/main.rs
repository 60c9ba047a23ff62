//! The executor, through its public API.

mod bindings;
mod buffers;
mod cancellation;
mod closures;
mod devices;
mod failures;
mod graphs;
mod pool;
mod random;
mod runtimes;
mod scale;
mod scenarios;
mod selection;
mod shutdown;
mod spans;
mod states;
mod support;

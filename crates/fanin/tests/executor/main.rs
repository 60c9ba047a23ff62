//! The executor, through its public API.

mod bindings;
mod buffers;
mod cancellation;
mod closures;
mod conformance;
mod devices;
mod failures;
mod graphs;
mod pool;
mod random;
mod replicas;
mod residency;
mod runtimes;
mod scale;
mod scenarios;
mod selection;
mod shutdown;
mod spans;
mod states;
mod support;

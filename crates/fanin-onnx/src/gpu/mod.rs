//! What the devices need whose engines compute on an NVIDIA GPU.

mod fault;
#[cfg(any(feature = "tract", test))]
mod lasting_threads;

pub(crate) use fault::sticky_fault;
#[cfg(feature = "tract")]
pub(crate) use lasting_threads::on_lasting_thread;

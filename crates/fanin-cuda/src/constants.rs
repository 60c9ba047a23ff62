//! A graph's constants, uploaded once however many nodes read them.

use std::sync::Weak;

use fanin::Tensor;
use tokio::sync::Mutex;

use crate::memory::{Block, host_bytes};

#[derive(Default)]
pub(crate) struct Constants(pub(crate) Mutex<Vec<Weak<Constant>>>);

pub(crate) struct Constant {
    /// Kept, so that its address identifies it.
    pub(crate) host: Tensor,
    pub(crate) block: Block,
}

impl Constant {
    pub(crate) fn is(&self, tensor: &Tensor) -> bool {
        let both = host_bytes(&self.host).ok().zip(host_bytes(tensor).ok());
        both.is_some_and(|(ours, theirs)| std::ptr::eq(ours, theirs))
    }
}

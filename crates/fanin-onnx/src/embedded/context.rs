use std::sync::Arc;

use rten::ThreadPool;

use super::arena::Arena;
use super::error::cancelled;

/// What every operator is given: where to allocate and compute, and whether to go on.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) arena: &'a Arena,
    /// The device's threads, on one of which the operator is called.
    pub(super) threads: &'a Arc<ThreadPool>,
    pub(super) is_cancelled: &'a (dyn Fn() -> bool + Sync),
}

impl Context<'_> {
    /// Fails once nobody wants the result. Long loops call it now and then.
    pub(super) fn check_cancelled(&self) -> anyhow::Result<()> {
        if (self.is_cancelled)() { Err(cancelled()) } else { Ok(()) }
    }
}

//! What an executor lends to all its kernels.

use std::cell::Cell;
use std::io;
use std::sync::{Arc, OnceLock};

use fanin_pool::{Pool, PoolBuilder};
use parking_lot::Mutex;

use crate::MemoryBudget;
use crate::base::Tasks;

pub(crate) struct Resources {
    pub(crate) memory: MemoryBudget,
    /// The threads of blocking closures.
    pub(crate) compute_pool: Arc<LazyPool>,
    pub(crate) tasks: Tasks,
}

/// Threads that start when they are first needed.
pub(crate) enum LazyPool {
    /// The application's, which the executor does not stop.
    Given(Pool),
    Own {
        /// The lock keeps two first callers from each starting a pool.
        builder: Mutex<PoolBuilder>,
        pool: OnceLock<Pool>,
    },
}

impl LazyPool {
    pub(crate) fn new(builder: PoolBuilder) -> Self {
        Self::Own { builder: builder.into(), pool: OnceLock::new() }
    }

    pub(crate) fn get(&self) -> io::Result<&Pool> {
        let (builder, pool) = match self {
            Self::Given(pool) => return Ok(pool),
            Self::Own { builder, pool } => (builder, pool),
        };
        if let Some(pool) = pool.get() {
            return Ok(pool);
        }
        let builder = builder.lock();
        match pool.get() {
            Some(pool) => Ok(pool),
            None => builder.clone().build().map(|started| pool.get_or_init(|| started)),
        }
    }

    /// The pool that the executor has to stop, if there is one.
    pub(crate) fn started(&self) -> Option<&Pool> {
        match self {
            Self::Given(_) => None,
            Self::Own { pool, .. } => pool.get(),
        }
    }
}

thread_local! {
    /// The address of the `Resources` whose kernel this thread is in.
    static INSIDE: Cell<usize> = const { Cell::new(0) };
}

/// Marks this thread as inside one of an executor's kernels, so that a run which the kernel starts does not queue
/// behind the kernel's own.
pub(crate) struct InsideKernel {
    outer: usize,
}

impl InsideKernel {
    #[inline]
    pub(crate) fn enter(executor: &Resources) -> Self {
        Self { outer: INSIDE.replace(std::ptr::from_ref(executor).addr()) }
    }

    pub(crate) fn is_of(executor: &Resources) -> bool {
        INSIDE.get() == std::ptr::from_ref(executor).addr()
    }
}

impl Drop for InsideKernel {
    #[inline]
    fn drop(&mut self) {
        INSIDE.set(self.outer);
    }
}

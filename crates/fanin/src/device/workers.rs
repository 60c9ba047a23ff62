use std::num::NonZeroUsize;
use std::sync::Arc;

use fanin_pool::{CarriedSpan, Pool};
use tokio::sync::Semaphore;
use tracing::Span;

use crate::base::{Tasks, catch_panic};
use crate::kernel::InsideKernel;
use crate::trace::Phase;
use crate::{Call, Error, Reply};

/// The threads on which a device does its blocking work, from
/// [`LoadContext::workers`](crate::LoadContext::workers). The executor stops them at shutdown.
#[derive(Clone, Debug)]
pub struct Workers(Threads);

#[derive(Clone, Debug)]
enum Threads {
    Pool(Pool),
    Tokio(Arc<Semaphore>, Tasks),
}

impl Workers {
    pub(crate) fn on_pool(pool: Pool) -> Self {
        Self(Threads::Pool(pool))
    }

    pub(crate) fn on_tokio(threads: NonZeroUsize, tasks: Tasks) -> Self {
        Self(Threads::Tokio(Arc::new(Semaphore::new(threads.get())), tasks))
    }

    /// Moves `call` to a thread and runs `work` there, unless the run is cancelled first.
    ///
    /// # Errors
    /// What `work` returns, or an [`Error`] if it panics, its run is cancelled before it starts, or the
    /// threads have stopped.
    ///
    /// # Cancel safety
    /// If the future is dropped, work that has started runs to its end. Until then it keeps its
    /// inputs and its slot, and shutdown waits for it.
    pub async fn run(
        &self,
        mut call: Call,
        work: impl FnOnce(&mut Call) -> anyhow::Result<Reply> + Send + 'static,
    ) -> anyhow::Result<Reply> {
        // The call ends with the job, so its inputs are freed before any child starts.
        let job = move || {
            if call.is_cancelled() {
                return Err(Error::cancelled().into());
            }
            let _inside = InsideKernel::enter(call.resources());
            let _working = call.span_of(Phase::Job, call.node());
            catch_panic(|| Ok(work(&mut call)))?
        };
        match &self.0 {
            Threads::Pool(pool) => pool.spawn(job).await?,
            Threads::Tokio(threads, tasks) => {
                let thread = threads.clone().acquire_owned().await?;
                let span = CarriedSpan::capture(Span::none);
                let job = tasks.spawn_blocking(move || {
                    let _thread = thread;
                    CarriedSpan::within(span.as_ref(), job)
                });
                job.await?
            }
        }
    }
}

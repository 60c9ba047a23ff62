//! Limits on the time of one attempt, and of a whole node.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Layer, Site};
use crate::base::error;
use crate::{Call, Error, ErrorKind, Kernel, KernelInfo, Reply, async_trait};

pub(super) struct AttemptTimeout(pub(super) Duration);

impl Layer for AttemptTimeout {
    fn wrap(&self, inner: Arc<dyn Kernel>, _: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
        // A longer one could overflow the clock.
        Ok(if self.0 > 30 * YEAR { inner } else { Arc::new(Timed { inner, limit: self.0 }) })
    }
}

struct Timed {
    inner: Arc<dyn Kernel>,
    limit: Duration,
}

#[async_trait]
impl Kernel for Timed {
    fn info(&self) -> &KernelInfo {
        self.inner.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let end = Instant::now() + self.limit;
        if call.deadline().is_some_and(|deadline| deadline <= end) {
            return self.inner.call(call).await;
        }
        match timeout_at(end, self.inner.call(call.with_deadline(end))).await {
            Ok(Ok(reply)) => return Ok(reply),
            // What stopped for the attempt's deadline must not pass for the end of the run.
            Ok(Err(cause)) if Instant::now() < end => match Error::from(cause) {
                refusal if refusal.kind() == ErrorKind::DeadlineExceeded => {}
                error => return Err(error.into()),
            },
            Ok(Err(_)) | Err(_) => {}
        }
        Err(error!(AttemptTimedOut, "an attempt did not fit in {:?}", self.limit).into())
    }
}

/// Gives a node up this long before its run's deadline.
pub(super) struct GiveUp(pub(super) Duration);

impl Layer for GiveUp {
    fn wrap(&self, inner: Arc<dyn Kernel>, _: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        Ok(Arc::new(GivingUp { inner, margin: self.0 }))
    }
}

struct GivingUp {
    inner: Arc<dyn Kernel>,
    margin: Duration,
}

#[async_trait]
impl Kernel for GivingUp {
    fn info(&self) -> &KernelInfo {
        self.inner.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let Some(deadline) = call.answer_by() else { return self.inner.call(call).await };
        if let Some(end) = deadline.checked_sub(self.margin).filter(|&end| end > Instant::now()) {
            match timeout_at(end, self.inner.call(call.with_deadline(end))).await {
                Ok(reply) if reply.is_ok() || Instant::now() < end => return reply,
                _ => {}
            }
        }
        Err(error!(DeadlineExceeded, "it was given up {:?} before the run's deadline", self.margin)
            .into())
    }
}

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;

use super::{Layer, Site};
use crate::{Call, Error, Kernel, KernelInfo, Reply, async_trait};

/// When and how often a node repeats a call, for
/// [`NodeBuilder::retry`](crate::graph::NodeBuilder::retry).
///
/// The next attempt goes at once to a device that has not failed the call. If there is none it pauses
/// first, unless the pause and the attempt would not fit in the deadline. A call that has
/// [emitted](crate::Emitter) is not repeated. The run gets the last attempt's error.
#[derive(Clone)]
#[must_use]
pub struct Retry {
    /// `None` for one on each device.
    attempts: Option<u32>,
    first_pause: Duration,
    longest_pause: Duration,
    is_safe: Arc<dyn Fn(&Error) -> bool + Send + Sync>,
}

impl Retry {
    /// Up to `attempts` in all, for [transient](Error::is_transient) errors.
    pub fn new(attempts: u32) -> Self {
        Self { attempts: Some(attempts), ..Self::on_each_device() }
    }

    /// The first pause, which doubles up to `longest`: 10 ms and 1 s by default. Each is cut by up to
    /// half, differently for each run and each item of a map, so that runs that failed together do not return together.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { first_pause: first, longest_pause: longest, ..self }
    }

    /// Repeats the errors that `is_safe` accepts, in place of the transient ones.
    pub fn only_if(self, is_safe: impl Fn(&Error) -> bool + Send + Sync + 'static) -> Self {
        Self { is_safe: Arc::new(is_safe), ..self }
    }

    pub(super) fn on_each_device() -> Self {
        Self {
            attempts: None,
            first_pause: Duration::from_millis(10),
            longest_pause: Duration::from_secs(1),
            is_safe: Arc::new(Error::is_transient),
        }
    }

    fn pause(&self, earlier_pauses: u32, call: &Call) -> Duration {
        let doubled = self.first_pause.saturating_mul(2_u32.saturating_pow(earlier_pauses));
        let half = doubled.min(self.longest_pause) / 2;
        // A hash, so that a test under paused time repeats exactly.
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let jitter = hasher.hash_one((call.run_id(), call.params().jitter, earlier_pauses)) as u8;
        half + half / u32::from(u8::MAX) * u32::from(jitter)
    }
}

impl Layer for Retry {
    fn wrap(&self, inner: Arc<dyn Kernel>, site: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        let (first, longest) = (self.first_pause, self.longest_pause);
        ensure!(self.attempts != Some(0), "a retry needs at least 1 attempt");
        ensure!(first <= longest, "its first pause, {first:?}, is over its longest, {longest:?}");
        Ok(Arc::new(Retried { inner, site: site.clone(), retry: self.clone() }))
    }
}

struct Retried {
    inner: Arc<dyn Kernel>,
    site: Site,
    retry: Retry,
}

#[async_trait]
impl Kernel for Retried {
    fn info(&self) -> &KernelInfo {
        self.inner.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let mut pauses = 0;
        for attempt in 1..self.retry.attempts.unwrap_or(u32::MAX) {
            let error = match self.inner.call(call.fork()).await {
                Ok(reply) => return Ok(reply),
                Err(cause) => Error::from(cause),
            };
            if call.is_cancelled() || call.has_emitted() || !(self.retry.is_safe)(&error) {
                return Err(error.into());
            }
            call.avoid_last_device();
            let pause =
                (!self.site.has_untried_device(&call)).then(|| self.retry.pause(pauses, &call));
            let needed =
                self.site.least_cost(call.size()).saturating_add(pause.unwrap_or_default());
            let is_late = call.time_left().is_some_and(|left| needed >= left);
            if is_late || pause.is_some() && self.retry.attempts.is_none() {
                return Err(error.into());
            }
            tracing::debug!(node = call.node(), attempt, ?pause, %error, "retrying");
            pauses += u32::from(pause.is_some());
            match pause.filter(|pause| !pause.is_zero()) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => tokio::task::coop::consume_budget().await,
            }
        }
        self.inner.call(call).await
    }
}

impl fmt::Debug for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry")
            .field("attempts", &self.attempts)
            .field("backoff", &(self.first_pause, self.longest_pause))
            .finish_non_exhaustive()
    }
}

//! Layers wrap a node's kernel, to repeat, limit, combine or save its calls.
//!
//! [`Retry`], [`Hedge`], attempt time-outs, [`Batching`] and caches are layers. [`from_fn`] makes one from a closure, and
//! one that keeps state or looks at its node implements [`Layer`]. A layer derives calls from the one that it is given, with [`Call::fork`],
//! [`Call::with_inputs`] and [`Call::merge`], so that they keep the run's deadline, priority and context.
//!
//! ```
//! use std::sync::Arc;
//!
//! use fanin::layer::{Layer, Site};
//! use fanin::{Call, Kernel, KernelInfo, Reply, async_trait};
//!
//! /// Logs each failure of a node.
//! struct LogFailures;
//!
//! struct Logged(Arc<dyn Kernel>);
//!
//! impl Layer for LogFailures {
//!     fn wrap(&self, inner: Arc<dyn Kernel>, _: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
//!         Ok(Arc::new(Logged(inner)))
//!     }
//! }
//!
//! #[async_trait]
//! impl Kernel for Logged {
//!     fn info(&self) -> &KernelInfo {
//!         self.0.info()
//!     }
//!
//!     async fn call(&self, call: Call) -> anyhow::Result<Reply> {
//!         self.0.call(call).await.inspect_err(|error| eprintln!("{error:#}"))
//!     }
//! }
//! ```

mod batch;
#[cfg(feature = "cache")]
mod cache;
pub(crate) mod copy;
mod from_fn;
mod hedge;
mod retry;
mod site;
mod timeout;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use batch::Batching;
#[cfg(feature = "cache")]
pub use cache::Cache;
pub use from_fn::{Next, from_fn};
pub use hedge::Hedge;
pub use retry::Retry;
pub use site::{ReservedSlot, Site, SiteInput};

use crate::{Call, Error, ErrorKind, Kernel, KernelInfo, Result};

/// Wraps a node's kernel when its graph is loaded. Add one with
/// [`NodeBuilder::layer`](crate::graph::NodeBuilder::layer).
pub trait Layer: Send + Sync + 'static {
    /// Returns the kernel to call in place of `inner`, with the same signature. Calls to `inner` pass
    /// the inner layers, and then go to a replica and wait for its device.
    ///
    /// # Errors
    /// If the layer does not suit the node, which fails the load.
    fn wrap(&self, inner: Arc<dyn Kernel>, site: &Site) -> anyhow::Result<Arc<dyn Kernel>>;
}

impl<L: Layer + ?Sized> Layer for Box<L> {
    fn wrap(&self, inner: Arc<dyn Kernel>, site: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        (**self).wrap(inner, site)
    }
}

/// A node's layers, outermost first.
#[derive(Default)]
pub(crate) struct Layers {
    pub(crate) give_up_before: Option<Duration>,
    work_size: Option<Box<dyn Layer>>,
    pub(crate) custom: Vec<Box<dyn Layer>>,
    pub(crate) cache: Option<Box<dyn Layer>>,
    pub(crate) retry: Option<Retry>,
    pub(crate) hedge: Option<Hedge>,
    pub(crate) attempt_timeout: Option<Duration>,
    pub(crate) batching: Option<Batching>,
}

impl Layers {
    pub(crate) fn set_work_size(
        &mut self,
        size: impl Fn(&Call) -> anyhow::Result<usize> + Send + Sync + 'static,
    ) {
        let size = Arc::new(size);
        self.work_size = Some(Box::new(from_fn(move |call, next| async move {
            let size = size(&call)?;
            next.call(call.with_size(size)).await
        })));
    }

    pub(crate) fn wrap(&self, site: &Site, info: &KernelInfo) -> Result<Arc<dyn Kernel>> {
        fn erase(layer: &Option<impl Layer>) -> Option<&dyn Layer> {
            layer.as_ref().map(|layer| layer as _)
        }
        let give_up = self.give_up_before.map(timeout::GiveUp);
        let retry = self.retry.clone().or_else(|| site.has_fallback().then(Retry::on_each_device));
        let timeout = self.attempt_timeout.map(timeout::AttemptTimeout);
        let outer = [erase(&give_up), erase(&self.work_size)];
        let inner = [
            erase(&self.cache),
            erase(&retry),
            erase(&self.hedge),
            erase(&timeout),
            erase(&self.batching),
        ];
        let custom = self.custom.iter().map(|layer| Some(&**layer));
        let mut layers = outer.into_iter().chain(custom).chain(inner).flatten().rev();
        let wrapped = layers.try_fold(site.kernel(info), |inner, layer| layer.wrap(inner, site));
        wrapped.map_err(|cause| Error::from_cause(ErrorKind::InvalidGraph, cause))
    }

    /// What a picture says of them.
    pub(crate) fn notes(&self) -> impl Iterator<Item = String> {
        let notes = [
            self.give_up_before.map(|margin| format!("gives up {margin:?} before the deadline")),
            self.cache.as_ref().map(|_| "cached".into()),
            self.hedge.map(|hedge| format!("hedged after {:?}", hedge.delay)),
        ];
        notes.into_iter().flatten()
    }
}

impl fmt::Debug for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layers").finish_non_exhaustive()
    }
}

//! Layers wrap a node's kernel, to repeat, limit or combine its calls.
//!
//! [`Retry`], attempt time-outs and [`Batching`] are layers, and use only what is public here and on
//! [`Call`]. A layer derives calls from the one that it is given, with [`Call::fork`],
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
mod retry;
mod site;
mod timeout;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use batch::Batching;
pub use retry::Retry;
pub use site::{ReservedSlot, Site, SiteInput};

#[cfg(doc)]
use crate::Call;
use crate::{Error, ErrorKind, Kernel, KernelInfo, Result};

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
    pub(crate) custom: Vec<Box<dyn Layer>>,
    pub(crate) retry: Option<Retry>,
    pub(crate) attempt_timeout: Option<Duration>,
    pub(crate) batching: Option<Batching>,
}

impl Layers {
    pub(crate) fn wrap(&self, site: &Site, info: &KernelInfo) -> Result<Arc<dyn Kernel>> {
        let retry = self.retry.clone().or_else(|| site.has_fallback().then(Retry::on_each_device));
        let timeout = self.attempt_timeout.map(timeout::AttemptTimeout);
        let built_in: [Option<&dyn Layer>; 3] = [
            retry.as_ref().map(|layer| layer as _),
            timeout.as_ref().map(|layer| layer as _),
            self.batching.as_ref().map(|layer| layer as _),
        ];
        let layers = self.custom.iter().map(|layer| &**layer).chain(built_in.into_iter().flatten());
        let wrapped =
            layers.rev().try_fold(site.kernel(info), |inner, layer| layer.wrap(inner, site));
        wrapped.map_err(|cause| Error::from_cause(ErrorKind::InvalidGraph, cause))
    }
}

impl fmt::Debug for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layers").finish_non_exhaustive()
    }
}

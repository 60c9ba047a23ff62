use std::fmt;
use std::sync::Arc;

use super::{Layer, Site};
use crate::{Call, Kernel, KernelInfo, Reply, async_trait};

/// A layer from an async closure, which gets each call and the way on to the kernel.
///
/// The closure is cloned for each call, as that of [`Program::task`](crate::Program::task) is.
///
/// ```
/// let log_failures = fanin::layer::from_fn(async |call, next| {
///     next.call(call).await.inspect_err(|error| eprintln!("{error:#}"))
/// });
/// ```
pub fn from_fn<F, Fut>(closure: F) -> impl Layer
where
    F: FnOnce(Call, Next) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<Reply>> + Send,
{
    FromFn(closure)
}

/// The inner layers and the kernel of a node, for the closure of [`from_fn`]. Cheap to clone.
#[derive(Clone)]
pub struct Next(Arc<dyn Kernel>);

impl Next {
    /// Passes `call` on. To pass it on more than once, [fork](Call::fork) it.
    ///
    /// # Errors
    /// What the kernel or an inner layer returns.
    ///
    /// # Cancel safety
    /// Dropping the future cancels the call.
    pub async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        self.0.call(call).await
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").finish_non_exhaustive()
    }
}

struct FromFn<F>(F);

impl<F, Fut> Layer for FromFn<F>
where
    F: FnOnce(Call, Next) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<Reply>> + Send,
{
    fn wrap(&self, inner: Arc<dyn Kernel>, _: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        Ok(Arc::new(Wrapped { closure: self.0.clone(), next: Next(inner) }))
    }
}

struct Wrapped<F> {
    closure: F,
    next: Next,
}

#[async_trait]
impl<F, Fut> Kernel for Wrapped<F>
where
    F: FnOnce(Call, Next) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<Reply>> + Send,
{
    fn info(&self) -> &KernelInfo {
        self.next.0.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        self.closure.clone()(call, self.next.clone()).await
    }
}

//! Loading a node on a device that was lost when its graph was loaded.
//!
//! The first call that finds the device healthy starts the load, and goes to another replica if it can. A task drives
//! the load, and so does every call that waits for it, in case that task's runtime is not being driven.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::{AbortHandle, BoxFuture, Shared, abortable};
use parking_lot::Mutex;

use super::{Copies, DeviceBinding, NodeSpec};
use crate::base::error;
use crate::{Call, Error, KernelInfo, Result};

pub(super) type Loading = Shared<BoxFuture<'static, ()>>;

pub(super) struct LateLoad {
    node: Arc<NodeSpec>,
    /// What the node was wired and layered for.
    expected: KernelInfo,
    latest: Mutex<Option<(Loading, AbortHandle)>>,
}

impl LateLoad {
    pub(super) fn new(node: Arc<NodeSpec>, expected: KernelInfo) -> Self {
        Self { node, expected, latest: Mutex::default() }
    }

    /// The load that is under way, or else a new one. It fills `kernels`, or leaves its error with `binding`.
    pub(super) fn start(
        &self,
        binding: &Arc<DeviceBinding>,
        kernels: &Arc<OnceLock<Copies>>,
        call: &Call,
    ) -> Loading {
        let mut latest = self.latest.lock();
        if let Some((loading, _)) = &*latest
            && (loading.peek().is_none() || kernels.get().is_some())
        {
            return loading.clone();
        }
        let (loading, abort) = abortable(load(
            self.node.clone(),
            self.expected.clone(),
            binding.clone(),
            kernels.clone(),
        ));
        let (loading, _) = latest.insert((loading.map(drop).boxed().shared(), abort));
        call.resources().tasks.spawn(&call.params().runtime, loading.clone());
        loading.clone()
    }
}

/// `node` keeps an unloading waiting, so it comes before `kernels` and is dropped after them.
async fn load(
    node: Arc<NodeSpec>,
    expected: KernelInfo,
    binding: Arc<DeviceBinding>,
    kernels: Arc<OnceLock<Copies>>,
) {
    let device = &*binding.device.name;
    let loading = async {
        let copies = Copies::load(&node, &binding).await?;
        let disagreement = match copies.first().info().couples_rows() && !expected.couples_rows() {
            true => "whether its rows are coupled",
            false if !copies.have_signature_of(&expected) => "its signature",
            false => return Ok(copies),
        };
        Err(error!(LoadFailed, "device {device:?} disagrees with the others on {disagreement}"))
    };
    let loaded: Result<_> = AssertUnwindSafe(loading)
        .catch_unwind()
        .await
        .unwrap_or_else(|it| Err(Error::from_panic(&*it)));
    match loaded {
        Ok(copies) => _ = kernels.set(copies),
        Err(error) => {
            tracing::warn!(
                node = &*node.name,
                device,
                "it is back, but cannot load the node: {error:#}"
            );
            binding.note_failed_load(error);
        }
    }
}

/// Unloading ends a load at once, and does not wait for its task to be polled.
impl Drop for LateLoad {
    fn drop(&mut self) {
        if let Some((loading, abort)) = self.latest.get_mut().take() {
            abort.abort();
            loading.now_or_never();
        }
    }
}

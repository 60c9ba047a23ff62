//! A graph's constants, uploaded once however many nodes read them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyhow::Result;
use fanin::{LoadContext, Tensor};
use tokio::sync::{Mutex, oneshot};

use crate::gpu::Gpu;
use crate::memory::{Block, host_bytes};

#[derive(Default)]
pub(crate) struct Constants(Mutex<Vec<Weak<Constant>>>);

pub(crate) struct Constant {
    /// Kept, so that its address identifies it.
    host: Tensor,
    pub(crate) block: Block,
}

impl Constant {
    pub(crate) fn is(&self, tensor: &Tensor) -> bool {
        let both = host_bytes(&self.host).ok().zip(host_bytes(tensor).ok());
        both.is_some_and(|(ours, theirs)| std::ptr::eq(ours, theirs))
    }
}

pub(crate) async fn upload(
    gpu: &Arc<Gpu>,
    host: &Tensor,
    context: &LoadContext<'_>,
) -> Result<Arc<Constant>> {
    let mut known = gpu.constants.0.lock().await;
    known.retain(|constant| constant.strong_count() > 0);
    if let Some(same) = known.iter().filter_map(Weak::upgrade).find(|it| it.is(host)) {
        return Ok(same);
    }
    context.reserve_memory(host_bytes(host)?.len() as u64)?;
    let (gpu, host, (sender, uploaded)) = (gpu.clone(), host.clone(), oneshot::channel());
    let start = move || {
        let bytes = host_bytes(&host)?;
        let block = gpu.shared.device_memory.take(bytes.len())?;
        let claim = gpu.claim(std::iter::empty());
        // SAFETY: the job owns both sides.
        let started =
            unsafe { claim.stream.raw.copy(block.address, bytes.as_ptr() as u64, bytes.len()) };
        gpu.uploads.fetch_add(1, Relaxed);
        let job = |outcome: Result<(), fanin::Error>| {
            _ = sender.send(outcome.map(|()| Constant { host, block }));
        };
        claim.submit(Box::new(job), true);
        started
    };
    tokio::task::spawn_blocking(start).await??;
    let constant = Arc::new(uploaded.await??);
    known.push(Arc::downgrade(&constant));
    Ok(constant)
}

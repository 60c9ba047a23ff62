//! Where each of a call's inputs is, and how it gets to the GPU.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyhow::Result;
use fanin::{Call, Error, ErrorKind, LoadContext, Tensor};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::constants::Constant;
use crate::driver::Address;
use crate::gpu::Gpu;
use crate::memory::{Block, host_bytes, size_of_tensor};
use crate::resident::Resident;

/// Copying more bytes than this would hold up a Tokio worker for over about 50 µs.
const STAGED_IN_PLACE: usize = 256 << 10;

pub(crate) type Sources = SmallVec<[Source; 4]>;

pub(crate) enum Source {
    /// A Rust value, which stays on the host.
    Value,
    /// On this GPU. An absent input is at address zero.
    Here(Address),
    /// In pinned memory: the caller's, or a copy.
    Host {
        from: Address,
        bytes: usize,
        _staged: Option<Block>,
    },
    Peer {
        from: Address,
        bytes: usize,
    },
}

/// Copies pageable inputs to pinned memory, since the driver would block to do so.
pub(crate) async fn locate(
    gpu: &Arc<Gpu>,
    call: &Call,
    constants: &[Option<Arc<Constant>>],
) -> Result<Sources> {
    let mut sources = Sources::new();
    for index in 0..call.input_count() {
        let constant = constants.get(index).and_then(Option::as_deref);
        sources.push(match call.data(index).ok().map(|data| data.get::<Tensor>()) {
            None => Source::Here(0),
            Some(None) => Source::Value,
            Some(Some(tensor)) => {
                let located = source(gpu, call, tensor, constant).await.map_err(Error::from);
                located
                    .map_err(|cause| Error::new(cause.kind(), format!("input {index}: {cause}")))?
            }
        });
    }
    Ok(sources)
}

async fn source(
    gpu: &Arc<Gpu>,
    call: &Call,
    tensor: &Tensor,
    constant: Option<&Constant>,
) -> Result<Source> {
    let bytes = size_of_tensor(tensor)?;
    if let Some((_, from)) = Resident::of(tensor) {
        let is_here = tensor.space() == Some(&gpu.space);
        return Ok(if is_here { Source::Here(from) } else { Source::Peer { from, bytes } });
    }
    // A layer may have put another tensor in a constant's place.
    if let Some(constant) = constant.filter(|constant| constant.is(tensor)) {
        return Ok(Source::Here(constant.block.address));
    }
    let (pool, from) = (&gpu.shared.pinned_memory, host_bytes(tensor)?.as_ptr() as Address);
    if pool.contains(from) {
        return Ok(Source::Host { from, bytes, _staged: None });
    }
    let _copying = call.copy_span("to pinned memory");
    let (pool, tensor) = (pool.clone(), tensor.clone());
    let stage = move || {
        let mut staged = pool.take(bytes)?;
        staged.write(host_bytes(&tensor)?);
        Ok(Source::Host { from: staged.address, bytes, _staged: Some(staged) })
    };
    if bytes <= STAGED_IN_PLACE {
        return stage();
    }
    tokio::task::spawn_blocking(stage).await.map_err(|cause| match cause.try_into_panic() {
        Ok(panic) => Error::from_panic(&*panic),
        Err(_) => Error::new(ErrorKind::RuntimeUnavailable, "the runtime stopped"),
    })?
}

/// Uploads a constant, unless the GPU has it.
pub(crate) async fn upload_constant(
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
        let job = |outcome: Result<(), Error>| {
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

//! A program on a GPU, and one call's way through it.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, Result};
use fanin::{
    Call, Error, Health, Kernel, KernelInfo, LoadContext, Program, Reply, Tensor, async_trait,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::Work;
use crate::constants::Constant;
use crate::gpu::Gpu;
use crate::inputs::{self, Sources};
use crate::program::{Body, Payload};
use crate::resident::{Allocation, Resident};
use crate::stream::{Fence, Stream};

/// A call whose outputs are over one part in this many of the memory replies only at its end.
const EARLY_SHARE: u64 = 256;
const MOST_KNOWN_SHAPES: usize = 4096;

/// A call keeps its run, and so this, until its work has ended.
pub(crate) struct Loaded(Arc<Inner>);

struct Inner {
    gpu: Arc<Gpu>,
    body: Arc<Body>,
    constants: Vec<Option<Arc<Constant>>>,
    info: KernelInfo,
    /// For a closure, the hashes of the shapes that it has run with. Libraries such as cuBLAS choose their kernels by
    /// shape, and block while they load one for the first time.
    known_shapes: Option<Mutex<HashSet<u64>>>,
    _health: Arc<Health>,
}

impl Loaded {
    pub(crate) async fn new(
        gpu: &Arc<Gpu>,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> Result<Self> {
        let payload = program.payload().with_context(|| {
            format!("device {:?} runs CUDA programs, not {}", context.device(), program.label())
        })?;
        let _health = gpu.report_to(context.health())?;
        let body = prepare(gpu.clone(), payload).await?;

        let names: Vec<_> = match program.signature() {
            Some(signature) => signature.inputs().iter().map(|port| port.name()).collect(),
            None => vec![""; context.input_count()],
        };
        let mut constants = Vec::new();
        for (index, name) in names.into_iter().enumerate() {
            let host = context.constant(index, name).and_then(|data| data.get::<Tensor>());
            constants.push(match host.filter(|tensor| tensor.space().is_none()) {
                Some(host) => Some(inputs::upload_constant(gpu, host, context).await?),
                None => None,
            });
        }
        let info = KernelInfo::from(program).resident_in(gpu.space.clone());
        let info = gpu.peers.lock().iter().cloned().fold(info, KernelInfo::peer);
        let known_shapes = matches!(payload, Payload::Closure { .. }).then(Mutex::default);
        Ok(Self(Arc::new(Inner { gpu: gpu.clone(), body, constants, info, known_shapes, _health })))
    }
}

impl Inner {
    /// The hash of the call's shapes, if they may make its closure block.
    fn new_shapes(&self, call: &Call) -> Option<u64> {
        let (known, mut hasher) = (self.known_shapes.as_ref()?, DefaultHasher::new());
        for index in 0..call.input_count() {
            call.input(index).ok().map(|it| (it.dtype(), it.shape())).hash(&mut hasher);
        }
        Some(hasher.finish()).filter(|hash| !known.lock().contains(hash))
    }

    fn note_shapes(&self, hash: u64) {
        for mut known in self.known_shapes.iter().map(Mutex::lock) {
            if known.len() >= MOST_KNOWN_SHAPES {
                known.clear();
            }
            known.insert(hash);
        }
    }

    /// Enqueues the call's work. The receiver hears of its end, unless the reply need not wait for that.
    fn start(&self, call: Call, located: Result<Sources>) -> (Result<Reply>, Option<Ended>) {
        let claim = self.gpu.claim(fences(&call));
        let stream = claim.stream;
        let mut work = Work::new(&self.gpu, &*stream.raw, &call);
        let mut sources = Sources::new();
        let enqueue = || {
            sources = located?;
            if self.known_shapes.is_some() {
                stream.raw.bind()?;
            }
            fences(&call).try_for_each(|written| written.hold(stream))?;
            // SAFETY: the stream waits for the inputs' writers, and the job owns them and their copies.
            sources.iter().try_for_each(|source| unsafe { work.bring(source) })?;
            (self.body)(&work)
        };
        // Whatever happens, some work may be in the stream.
        let enqueued = catch_unwind(AssertUnwindSafe(enqueue))
            .unwrap_or_else(|panic| Err(Error::from_panic(&*panic).into()));
        let memory = work.into_memory();
        let outputs = memory.outputs.clone();

        // A chain that runs ahead holds all its outputs at once.
        let bytes: usize = outputs.iter().map(|output| output.bytes).sum();
        let is_small = bytes as u64 <= self.gpu.shared.driver.info().memory / EARLY_SHARE;
        let is_early = enqueued.is_ok() && is_small && call.may_reply_early();
        let is_awaited = !is_early || call.reader_count() > 1;
        let (sender, ended) = (!is_early).then(oneshot::channel).unzip();
        let job = move |outcome: Result<(), Error>| {
            drop((memory, sources));
            match (sender, outcome) {
                (Some(sender), outcome) => {
                    drop(call);
                    _ = sender.send(outcome);
                }
                (None, Ok(())) => {}
                (None, Err(fault)) => call.fail(fault),
            }
        };
        let written = claim.submit(Box::new(job), is_awaited);
        let tensor = |output: Allocation| output.into_tensor(&self.gpu, Some(written.clone()));
        (enqueued.and_then(|()| outputs.into_iter().map(tensor).collect()), ended)
    }
}

type Ended = oneshot::Receiver<Result<(), Error>>;

fn fences(call: &Call) -> impl Iterator<Item = &Fence> {
    let tensors = (0..call.input_count()).filter_map(|index| call.data(index).ok()?.get());
    tensors.filter_map(|tensor| Resident::of(tensor)?.0.written.as_ref())
}

/// Compiles, or starts cuBLAS.
async fn prepare(gpu: Arc<Gpu>, payload: &Payload) -> Result<Arc<Body>> {
    match payload {
        Payload::Kernel(code, plan) => {
            let (code, plan) = (code.clone(), plan.clone());
            let function = spawn_blocking(move || gpu.shared.driver.load(&code)).await??;
            // SAFETY: `kernel`'s caller has promised the rest, and `Loaded` owns the function.
            Ok(Arc::new(move |work| unsafe { work.launch(&function, plan(work.call())?) }))
        }
        Payload::Closure { body, uses_blas } => {
            if *uses_blas {
                let start = |stream: &Arc<Stream>| stream.raw.with_blas(&mut |_| Ok(()));
                spawn_blocking(move || gpu.call_streams().iter().try_for_each(start)).await??;
            }
            Ok(body.clone())
        }
    }
}

#[async_trait]
impl Kernel for Loaded {
    fn info(&self) -> &KernelInfo {
        &self.0.info
    }

    async fn call(&self, call: Call) -> Result<Reply> {
        let sources = inputs::locate(&self.0.gpu, &call, &self.0.constants).await;
        let (reply, ended) = match self.0.new_shapes(&call) {
            None => self.0.start(call, sources),
            Some(hash) => {
                let inner = self.0.clone();
                let started = spawn_blocking(move || inner.start(call, sources)).await?;
                if started.0.is_ok() {
                    self.0.note_shapes(hash);
                }
                started
            }
        };
        // Any step fails in a context that earlier work has lost, which only the watcher can tell.
        if let Some(ended) = ended {
            ended.await??;
        }
        reply
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.gpu.discard(std::mem::replace(&mut self.body, Arc::new(|_| Ok(()))));
    }
}

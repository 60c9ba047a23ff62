use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::record::{Log, Recording};
use super::{MockNode, RecordedCall};
use crate::{
    Call, Data, Device, DeviceInfo, Error, Health, Kernel, KernelInfo, LoadContext, Program, Reply,
    Tensor, async_trait,
};

/// A device that takes any program and does what a test tells it. Clones share the script and the
/// record of calls.
///
/// Unscripted, a node returns its first input as its first output and so on, repeating the last
/// input as needed. A node without inputs returns the scalar `0.0_f32`.
#[derive(Clone, Debug, Default)]
pub struct MockDevice {
    info: DeviceInfo,
    uninterruptible: bool,
    nodes: Arc<Mutex<BTreeMap<String, MockNode>>>,
    log: Log,
    /// The names of the nodes that have been loaded on it.
    loaded: Arc<Mutex<BTreeSet<String>>>,
    /// Has one weak reference for each live kernel.
    kernels: Arc<()>,
    /// One for each executor that has loaded something on it.
    health: Arc<Mutex<Vec<Health>>>,
}

impl MockDevice {
    /// A device that takes any number of calls at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes at most `slots` calls at once.
    #[must_use]
    pub fn slots(mut self, slots: usize) -> Self {
        self.info = self.info.slots(slots);
        self
    }

    /// Behaves like an accelerator or a thread: a call that has started keeps its slot and runs to
    /// its end, even if its run is cancelled.
    #[must_use]
    pub fn uninterruptible(mut self) -> Self {
        self.uninterruptible = true;
        self
    }

    /// The script for the nodes called `name`, loaded or not.
    pub fn node(&self, name: &str) -> MockNode {
        self.nodes.lock().entry(name.to_owned()).or_default().clone()
    }

    /// Checks that every name given to [`MockDevice::node`] is that of a node which has been loaded here. A script
    /// under a misspelt name does nothing, so a test can pass without testing what it means to.
    ///
    /// # Panics
    /// If there is another name. The message lists those, and the nodes.
    #[track_caller]
    pub fn assert_scripts_match_nodes(&self) {
        let (scripts, loaded) = (self.nodes.lock(), self.loaded.lock());
        let unused: Vec<_> = scripts.keys().filter(|name| !loaded.contains(*name)).collect();
        assert!(
            unused.is_empty(),
            "the mock has scripts for {unused:?}, but its nodes are {loaded:?}"
        );
    }

    /// Reports a fatal fault to every executor that has loaded something on it. Calls that it holds at
    /// a gate stay there, as on a dead accelerator.
    pub fn fail(&self, message: &str) {
        let executors = self.health.lock().clone();
        executors.iter().for_each(|health| _ = health.fail(anyhow::anyhow!("{message}")));
    }

    /// Undoes [`MockDevice::fail`].
    pub fn recover(&self) {
        self.health.lock().iter().for_each(Health::recover);
    }

    /// Every call so far, in order of arrival.
    pub fn calls(&self) -> Vec<RecordedCall> {
        self.log.lock().clone()
    }

    /// The node of every call so far, in order of arrival.
    pub fn called_nodes(&self) -> Vec<String> {
        self.log.lock().iter().map(|call| call.node.clone()).collect()
    }

    /// How many kernels are loaded and not yet dropped.
    pub fn loaded_kernels(&self) -> usize {
        Arc::weak_count(&self.kernels)
    }
}

#[async_trait]
impl Device for MockDevice {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        self.loaded.lock().insert(context.node().into());
        let script = self.node(context.node());
        if let Some(message) = script.take_load_error() {
            anyhow::bail!(message);
        }
        self.health.lock().push(context.health());
        let signature = program.signature();
        Ok(Arc::new(MockKernel {
            info: program.into(),
            outputs: signature
                .map_or(context.output_count(), |signature| signature.outputs().len()),
            uninterruptible: self.uninterruptible,
            script,
            log: self.log.clone(),
            _counted: Arc::downgrade(&self.kernels),
        }))
    }
}

struct MockKernel {
    info: KernelInfo,
    outputs: usize,
    uninterruptible: bool,
    script: MockNode,
    log: Log,
    _counted: std::sync::Weak<()>,
}

#[async_trait]
impl Kernel for MockKernel {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let (recording, act, outputs) =
            (Recording::start(&self.log, call), self.script.next_call(), self.outputs);
        let work = async move {
            let mut recording = recording;
            let reply = match act.perform(&mut recording.call).await? {
                Some(reply) => reply,
                None => echo(&recording.call, outputs)?,
            };
            recording.replied = true;
            Ok(reply)
        };
        if !self.uninterruptible {
            return work.await;
        }
        match tokio::spawn(work).await {
            Ok(reply) => reply,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => Err(Error::runtime_stopped().into()),
        }
    }
}

fn echo(call: &Call, outputs: usize) -> crate::Result<Reply> {
    let output = |index: usize| match call.input_count().checked_sub(1) {
        Some(last) => call.data(index.min(last)).cloned(),
        None => Ok(Data::from(Tensor::scalar(0.0_f32))),
    };
    (0..outputs).map(output).collect()
}

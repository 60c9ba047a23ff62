use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::host;
use crate::{Call, KernelInfo, Reply, Signature};

/// What a node does: a label, and a payload that its device understands. Cheap to clone.
#[derive(Clone)]
pub struct Program {
    label: Arc<str>,
    payload: Arc<dyn Any + Send + Sync>,
    signature: Option<Arc<Signature>>,
    default_device: Option<&'static str>,
    is_in_order: bool,
    reads_queue: bool,
    inline_below: usize,
    has_one_emitter: bool,
    /// The graph that it is, for outlines. This module cannot name its type.
    pub(crate) graph: Option<Arc<dyn Any + Send + Sync>>,
}

impl Program {
    /// A program for a [`Device`](crate::Device) that knows the type of `payload`.
    pub fn new(label: impl Into<Arc<str>>, payload: impl Any + Send + Sync) -> Self {
        Self {
            label: label.into(),
            payload: Arc::new(payload),
            signature: None,
            default_device: None,
            is_in_order: false,
            reads_queue: false,
            inline_below: 0,
            has_one_emitter: false,
            graph: None,
        }
    }

    /// An async closure, which runs in the node's own task and must not block.
    ///
    /// The closure is cloned for each call, so it can move what it captures into its future:
    /// capture handles that are cheap to clone. The future is dropped if the run is cancelled.
    /// [`GraphBuilder::task`](crate::GraphBuilder::task) is the typed form.
    pub fn task<F, Fut, R>(closure: F) -> Self
    where
        F: FnOnce(Call) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<R>> + Send,
        R: Into<Reply>,
    {
        host::task(move |call| closure.clone()(call))
    }

    /// A closure that computes or blocks, and so runs on a compute thread.
    ///
    /// Once started it cannot be stopped; a long one should look at [`Call::is_cancelled`].
    /// [`GraphBuilder::blocking`](crate::GraphBuilder::blocking) is the typed form.
    pub fn blocking<F, R>(closure: F) -> Self
    where
        F: Fn(&mut Call) -> anyhow::Result<R> + Send + Sync + 'static,
        R: Into<Reply>,
    {
        host::blocking(move |call| closure(call).map(Into::into))
    }

    /// Declares the inputs and outputs of a program that cannot say so itself, such as a closure.
    #[must_use]
    pub fn with_signature(mut self, signature: Signature) -> Self {
        self.signature = Some(Arc::new(signature));
        self
    }

    /// Says what it is, for messages and pictures.
    #[must_use]
    pub fn with_label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = label.into();
        self
    }

    /// Makes its node take one call at a time, in the order in which the runs were admitted, as a reader
    /// or a writer of a sequence must. A run that ends first gives up its place.
    #[must_use]
    pub fn in_order(mut self) -> Self {
        self.is_in_order = true;
        self
    }

    /// Runs a [blocking](Program::blocking) closure in the node's own task when the [size](Call::size)
    /// of its call is below `size`, which saves waking two threads. Only for one that never waits, and
    /// takes no more than about 100 µs at that size.
    #[must_use]
    pub fn inline_below(mut self, size: usize) -> Self {
        self.inline_below = size;
        self
    }

    /// What the program is, for messages.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// The payload, if it is a `T`.
    pub fn payload<T: Any>(&self) -> Option<&T> {
        self.payload.downcast_ref()
    }

    /// What [`Program::with_signature`] declared.
    pub fn signature(&self) -> Option<&Signature> {
        self.signature.as_deref()
    }

    /// Says that it cannot tell which member of a batch an item is for.
    pub(crate) fn with_one_emitter(self) -> Self {
        Self { has_one_emitter: true, ..self }
    }

    /// Says that it is a source node, which also goes in order.
    pub(crate) fn reading_queue(self) -> Self {
        Self { reads_queue: true, ..self.in_order() }
    }

    pub(crate) fn with_default_device(mut self, device: &'static str) -> Self {
        self.default_device = Some(device);
        self
    }

    pub(crate) fn with_payload(self, payload: impl Any + Send + Sync) -> Self {
        Self { payload: Arc::new(payload), ..self }
    }

    pub(crate) fn is_in_order(&self) -> bool {
        self.is_in_order
    }

    pub(crate) fn reads_queue(&self) -> bool {
        self.reads_queue
    }

    pub(crate) fn inline_limit(&self) -> usize {
        self.inline_below
    }

    /// The built-in device that runs it unless its node is placed, if it is a closure or a graph.
    pub fn default_device(&self) -> Option<&str> {
        self.default_device
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Program").field(&self.label).finish()
    }
}

/// For a kernel that knows only what [`Program::with_signature`] declared.
impl From<&Program> for KernelInfo {
    fn from(program: &Program) -> Self {
        let info = program.signature().cloned().map(Self::from).unwrap_or_default();
        info.with_one_emitter(program.has_one_emitter)
    }
}

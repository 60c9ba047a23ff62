use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::{AnyKey, Key, Selector};
use crate::kernel::EmitGate;
use crate::trace::{Trace, TraceContext};
use crate::{CancellationToken, Data, IfBusy, Priority, RunId, Tensor, TensorMut};

/// What one run is given and asked for. It is checked by [`Plan::run`](crate::Plan::run).
///
/// ```
/// # use std::time::Duration;
/// let request = fanin::Request::new().input("text", ["hello"]).timeout(Duration::from_millis(50));
/// ```
#[derive(Default)]
#[must_use]
pub struct Request {
    pub(crate) bindings: SmallVec<[(Selector<'static>, Data); 2]>,
    /// Unlike those of `bindings`, these names may be of nodes' outputs.
    pub(crate) supplied: Vec<(Selector<'static>, Data)>,
    pub(crate) outputs: Vec<Selector<'static>>,
    pub(crate) buffers: Vec<(Selector<'static>, TensorMut)>,
    pub(crate) context: Vec<Data>,
    pub(crate) id: Option<RunId>,
    pub(crate) tokens: Vec<CancellationToken>,
    pub(crate) traces: Vec<Trace>,
    pub(crate) priority: Option<Priority>,
    pub(crate) tenant: Option<Arc<str>>,
    pub(crate) trace_context: Option<TraceContext>,
    pub(crate) emit_gate: Option<Arc<EmitGate>>,
    pub(crate) if_busy: Option<IfBusy>,
    pub(crate) leaves_on_device: bool,
    pub(crate) deadline: Option<Instant>,
    timeout: Option<Duration>,
}

impl Request {
    /// A request for the graph's outputs, with no inputs and no deadline.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Binds a tensor, without copying it.
    ///
    /// A name reaches only the graph's declared inputs, so it may come from a client. A handle may also be a node's
    /// output, as for [`Request::supply`].
    #[inline]
    pub fn input(self, key: impl Key<Tensor>, tensor: impl Into<Tensor>) -> Self {
        self.value(key, tensor.into())
    }

    /// Binds a Rust value, as [`Request::input`] binds a tensor.
    #[inline]
    pub fn value<T: Send + Sync + 'static>(mut self, key: impl Key<T>, value: T) -> Self {
        self.bindings.push((key.selector().into_owned(), Data::new(value)));
        self
    }

    /// Binds a tensor in place of a node's output. The value is used as given, and what would have computed it runs
    /// only if something else needs it.
    ///
    /// That skips whatever those nodes check, so never take `key` from a client.
    pub fn supply(self, key: impl Key<Tensor>, tensor: impl Into<Tensor>) -> Self {
        self.supply_value(key, tensor.into())
    }

    /// Binds a Rust value, as [`Request::supply`] binds a tensor.
    pub fn supply_value<T: Send + Sync + 'static>(mut self, key: impl Key<T>, value: T) -> Self {
        self.supplied.push((key.selector().into_owned(), Data::new(value)));
        self
    }

    /// Asks for any named value. A request that asks for some gets those in place of the graph's
    /// outputs, and nodes that they do not need never run.
    pub fn output(mut self, key: impl AnyKey) -> Self {
        self.outputs.push(key.selector().into_owned());
        self
    }

    /// Asks for a tensor, beside the other outputs, and gives the memory to put it in.
    ///
    /// The buffer is a capacity: its shape does not matter, and too small is an error. It comes
    /// back as that output, and [`Tensor::try_into_mut`] readies it for the next run. A kernel
    /// that uses [`Call::alloc_output`](crate::Call::alloc_output) writes straight into it; any
    /// other costs one copy. The buffer is lost if the run fails, or if a kernel takes it and then
    /// returns another tensor.
    pub fn output_into(mut self, key: impl Key<Tensor>, buffer: impl Into<TensorMut>) -> Self {
        self.buffers.push((key.selector().into_owned(), buffer.into()));
        self
    }

    /// Returns outputs wherever their nodes left them, in place of on the host, so that they can be
    /// another run's inputs without a copy. One with a buffer still comes to the host.
    pub fn leave_on_device(mut self) -> Self {
        self.leaves_on_device = true;
        self
    }

    /// Attaches a value that every node can read with [`Call::context`](crate::Call::context), such
    /// as the user. A later value of the same type wins. Contexts are never logged.
    pub fn context<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.context.push(Data::new(value));
        self
    }

    /// Makes the run, and those inside it, part of a trace that spans services. Remote nodes pass it on.
    pub fn trace_context(mut self, context: TraceContext) -> Self {
        self.trace_context = Some(context);
        self
    }

    /// Labels the run. Ids need not be unique; by default the executor counts from zero.
    pub fn id(mut self, id: impl Into<RunId>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// Fails the run at `deadline`, whether or not anything polls it.
    pub fn deadline(mut self, deadline: impl Into<Instant>) -> Self {
        self.deadline = self.deadline.into_iter().chain([deadline.into()]).min();
        self
    }

    /// Fails the run this long after `Plan::run`, waiting included. Of several deadlines and
    /// time-outs, the earliest counts.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = self.timeout.into_iter().chain([timeout]).min();
        self
    }

    /// Cancels the run when `token`, or any other that it is given, is cancelled. The run never cancels
    /// `token`.
    pub fn cancel_on(mut self, token: CancellationToken) -> Self {
        self.tokens.push(token);
        self
    }

    /// Sets where the run stands at admission and in each device's queue.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = Some(priority);
        self
    }

    /// Names the tenant that the run belongs to. Tenants are served in rotation at admission and in
    /// each device's queue, so a tenant with many runs does not hold up one with few. Runs without
    /// a tenant are scheduled together as one tenant.
    ///
    /// Any name is valid, and a tenant costs nothing while it has no runs. A tenant can have a
    /// [weight and limits](crate::ExecutorBuilder::tenant).
    ///
    /// The last eighth of each [limit](crate::Limits) on running runs and bytes is reserved for
    /// tenants with few runs. A tenant cannot use that reserve once it has a sixty-fourth of the
    /// allowed running runs. Runs without a tenant always can.
    pub fn tenant(mut self, name: impl Into<Arc<str>>) -> Self {
        self.tenant = Some(name.into());
        self
    }

    /// Sets what happens if the run cannot start at once. By default it queues, and in a
    /// [stream](crate::Plan::stream) it waits.
    pub fn if_busy(mut self, if_busy: IfBusy) -> Self {
        self.if_busy = Some(if_busy);
        self
    }

    /// Records the run in `trace`, with the runs that it starts inside.
    pub fn trace(mut self, trace: &Trace) -> Self {
        self.traces.push(trace.clone());
        self
    }

    pub(crate) fn names_values(&self) -> bool {
        self.bindings.len() + self.supplied.len() + self.outputs.len() + self.buffers.len() > 0
    }

    pub(crate) fn has_deadline(&self) -> bool {
        self.deadline.is_some() || self.timeout.is_some()
    }

    /// When a run that starts now expires. A time too far off to represent is never.
    pub(crate) fn expiry(&self, now: Instant) -> Option<Instant> {
        // Tokio rounds a timer's deadline up, and panics if that overflows.
        let representable = |at: &Instant| at.checked_add(Duration::from_secs(1)).is_some();
        let timed_out = self.timeout.and_then(|timeout| now.checked_add(timeout));
        self.deadline.into_iter().chain(timed_out).min().filter(representable)
    }
}

/// No elements and no context: they may be a user's data.
impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("id", &self.id)
            .field("inputs", &self.bindings)
            .field("supplied", &self.supplied)
            .field("outputs", &self.outputs)
            .field("priority", &self.priority)
            .field("tenant", &self.tenant)
            .field("deadline", &self.deadline)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

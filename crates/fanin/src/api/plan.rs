use std::fmt;
use std::sync::Arc;

use futures::Stream;

use super::versions::Versions;
use crate::base::error;
use crate::graph::Key;
use crate::observe::PlanMetrics;
use crate::{
    Error, Executor, Graph, IntoRequest, Port, Request, Result, Run, Runs, Sequence, Spec, Tensor,
    TensorMut, run,
};

/// A graph that is loaded on its devices and ready to run. Cheap to clone.
///
/// A plan keeps its executor alive. When the last clone is dropped, runs in flight go on, and then
/// the plan's tasks end and its kernels are dropped.
#[derive(Clone)]
pub struct Plan(pub(super) Arc<Versions>);

impl Plan {
    /// Starts a run, on the current Tokio runtime unless the executor was given one. If the
    /// [`Limits`](crate::Limits) are reached, it [queues](Request::if_busy) first.
    ///
    /// Inside a node, use [`Call::run`](crate::Call::run).
    ///
    /// # Errors
    /// Every error comes from the returned future. A request with a missing, unknown, mistyped or
    /// misshapen binding fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) before any
    /// node starts.
    pub fn run(&self, mut request: Request) -> Run {
        run::start(&self.0.current.load(), &mut request, None)
    }

    /// Waits for admission once, for a whole loop of runs. `params` gives them their deadline,
    /// cancellation, priority, tenant and context, and names no inputs or outputs.
    ///
    /// # Errors
    /// As a run that is refused, or that ends before it is admitted.
    ///
    /// # Cancel safety
    /// Dropping the future leaves the queue.
    pub async fn sequence(&self, params: Request) -> Result<Sequence> {
        Sequence::start(self, params).await
    }

    /// Runs each of `requests`, with at most `in_flight` started and not yet yielded, so that
    /// successive items overlap across nodes. Results come in order, or [as they
    /// finish](Runs::unordered). An item that fails is one `Err`, and the stream goes on.
    ///
    /// ```
    /// # use fanin::{Plan, Request};
    /// use futures::{StreamExt, stream};
    ///
    /// # async fn embed(plan: Plan, lines: Vec<&str>) -> anyhow::Result<()> {
    /// let requests = stream::iter(lines).map(|line| Request::new().input("text", [line]));
    /// let mut results = plan.stream(requests, 8);
    /// while let Some(outputs) = results.next().await {
    ///     println!("{}", outputs?.tensor("embedding")?);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If `in_flight` is zero, the only item is [`InvalidOptions`](crate::ErrorKind::InvalidOptions).
    pub fn stream<S: Stream<Item: IntoRequest>>(&self, requests: S, in_flight: usize) -> Runs<S> {
        Runs::new(self.clone(), requests, in_flight)
    }

    /// Makes execution states, tasks included, until `runs` of them are idle on the runtime that
    /// [`Plan::run`] would use, so that the first traffic does not pay for them. The plan keeps
    /// that many from then on, even above the executor's cap on idle states.
    ///
    /// # Errors
    /// If there is no runtime, or the plan no longer takes runs.
    pub fn warm(&self, runs: usize) -> Result<()> {
        self.current().warm(runs)
    }

    /// Zeroed host memory for the tensor called `key`, to fill as an input or to give to
    /// [`Request::output_into`]. It comes from a device that reads or writes that value, if one
    /// [supplies memory](crate::Device::alloc_host), and otherwise from the executor's pool.
    ///
    /// # Errors
    /// If the graph has no such tensor, its element type is not declared, or there is no memory for `shape`.
    pub fn alloc(&self, key: impl Key<Tensor>, shape: impl AsRef<[usize]>) -> Result<TensorMut> {
        let plan = self.current();
        let value = plan.compiled.names.resolve(&key.selector(), || "the buffer's key".into())?;
        let Port { name, ty, .. } = &plan.compiled.ports[value];
        let dtype = ty.spec().and_then(Spec::dtype);
        let dtype = dtype
            .ok_or_else(|| error!(InvalidInput, "{name:?} has no element type: it is {ty}"))?;
        let buffer = plan.alloc(Some(value), dtype, shape.as_ref());
        buffer.map_err(|cause| {
            Error::caused_by(cause.kind(), format!("a buffer for {name:?}"), cause)
        })
    }

    /// Whether the plan can serve a run, for a readiness probe.
    ///
    /// # Errors
    /// If it is unloaded, its executor is shutting down, or every device of some node is lost.
    pub fn check_ready(&self) -> Result<()> {
        let plan = self.current();
        plan.check_open()?;
        plan.compiled.fault().map_or(Ok(()), Err)
    }

    /// Its part of [`Executor::metrics`], if the executor [measures](crate::ExecutorBuilder::measure).
    pub fn metrics(&self) -> Option<PlanMetrics> {
        let name = self.current().observer.meter_name()?.clone();
        self.executor().plan_metrics().into_iter().find(|plan| plan.name == *name)
    }

    /// The executor that it is loaded on.
    pub fn executor(&self) -> Executor {
        Executor(self.current().shared.executor.clone())
    }

    /// The graph that this plan runs now.
    pub fn graph(&self) -> Graph {
        self.current().compiled.graph.clone()
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Plan").field(&self.graph().name()).finish()
    }
}

use std::fmt;
use std::sync::Arc;

use futures::Stream;

use crate::engine::{self, Loaded};
use crate::{Graph, IntoRequest, Request, Result, Run, Runs};

/// A graph that is loaded on its devices and ready to run. Cheap to clone.
///
/// A plan keeps its executor alive. When the last clone is dropped, runs in flight go on, and then
/// the plan's tasks end and its kernels are dropped.
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<Loaded>);

impl Plan {
    /// Starts a run, on the current Tokio runtime unless the executor was given one.
    ///
    /// # Errors
    /// Every error comes from the returned future. A request with a missing, unknown, mistyped or
    /// misshapen binding fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) before any
    /// node starts.
    pub fn run(&self, request: Request) -> Run {
        engine::start(&self.0, request)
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
        engine::warm(&self.0, runs)
    }

    /// The graph that this plan runs.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Plan").field(&self.graph().name()).finish()
    }
}

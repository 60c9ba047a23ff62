use std::fmt::Debug;
use std::time::Duration;

use fanin::graph::NodeBuilder;
use fanin::metrics::NodeMetrics;
use fanin::test::MockDevice;
use fanin::{
    Error, ErrorKind, Executor, ExecutorBuilder, Graph, GraphBuilder, Limits, Outputs, Plan,
    Program, Request, Spec, Tensor, Value,
};

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

/// A loaded graph whose nodes run on a mock device called `mock`.
pub struct Rig {
    pub mock: MockDevice,
    pub executor: Executor,
    pub plan: Plan,
}

impl Rig {
    pub async fn new(graph: &Graph) -> Self {
        Self::with(Executor::builder(), MockDevice::new(), graph).await
    }

    pub async fn on(mock: MockDevice, graph: &Graph) -> Self {
        Self::with(Executor::builder(), mock, graph).await
    }

    pub async fn with(builder: ExecutorBuilder, mock: MockDevice, graph: &Graph) -> Self {
        let executor = builder.device("mock", mock.clone()).build().unwrap();
        let plan = executor.load(graph).await.unwrap();
        Self { mock, executor, plan }
    }

    /// Asserts that a plain run of a graph from `x` to `y` works, and leaves nothing behind.
    pub async fn assert_healthy(&self) {
        assert_eq!(y(self.plan.run(x(42.0)).await), 42.0);
        let gauges = self.executor.gauges();
        assert!(gauges.is_at_rest(), "{gauges:?}");
    }
}

pub fn mocked<'a>(graph: &'a mut GraphBuilder, name: &str) -> NodeBuilder<'a> {
    graph.node(name, Program::new("anything", ())).on("mock")
}

/// A graph from the input `x` to the output `y` that `body` wires.
pub fn from_x_to_y(body: impl FnOnce(&mut GraphBuilder, Value) -> Value) -> Graph {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::f32().dim("n"));
    let y = body(&mut graph, x);
    graph.output("y", y);
    graph.build().unwrap()
}

pub fn chain(nodes: &[&str]) -> Graph {
    from_x_to_y(|graph, x| {
        nodes.iter().fold(x, |value, name| mocked(graph, name).input(value).output())
    })
}

/// `left` and `right` both read `x`, and `join` reads both.
pub fn fork() -> Graph {
    from_x_to_y(|graph, x| {
        let branches = ["left", "right"].map(|name| mocked(graph, name).input(x).output());
        mocked(graph, "join").inputs(branches).output()
    })
}

pub fn x(value: f32) -> Request {
    Request::new().input("x", [value])
}

#[track_caller]
pub fn y(outputs: fanin::Result<Outputs>) -> f32 {
    number(&outputs.unwrap(), "y")
}

#[track_caller]
pub fn number(outputs: &Outputs, name: &str) -> f32 {
    outputs.tensor(name).unwrap().as_slice().unwrap()[0]
}

#[track_caller]
pub fn assert_error(result: Result<impl Debug, Error>, kind: ErrorKind, message: &str) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (kind, message));
}

#[track_caller]
pub fn kind(result: Result<impl Debug, Error>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// Under a paused clock, returns once every task has done all that it can.
pub async fn settle() {
    tokio::time::sleep(MS).await;
}

pub fn alive_tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

/// The first number of every call that reached `mock`, in order of arrival.
pub fn served(mock: &MockDevice) -> Vec<f32> {
    batches(mock).iter().map(|numbers| numbers[0]).collect()
}

/// The first input of every call that reached `mock`, in order of arrival.
pub fn batches(mock: &MockDevice) -> Vec<Vec<f32>> {
    mock.calls().iter().map(|call| numbers(call.inputs[0].get().unwrap())).collect()
}

pub fn numbers(tensor: &Tensor) -> Vec<f32> {
    tensor.as_slice().unwrap().to_vec()
}

/// What a kernel returns for a fault that passes.
pub fn unavailable() -> anyhow::Error {
    Error::new(ErrorKind::Unavailable, "try later").into()
}

/// A graph from `x` to `y` of one node called `a`, with these options.
pub fn single(options: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>) -> Graph {
    from_x_to_y(|graph, x| options(mocked(graph, "a")).input(x).output())
}

pub fn limited(running: usize, queued: usize) -> ExecutorBuilder {
    Executor::builder().limits(Limits::new().running(running).queued(queued))
}

pub fn ordered(graph: &mut GraphBuilder, name: &str, x: Value) -> Value {
    graph.node(name, Program::new("anything", ()).in_order()).on("mock").input(x).output()
}

/// Loads `graph` on an executor of its own, which measures and is fit for a paused clock.
pub async fn load(graph: GraphBuilder) -> Plan {
    let executor = Executor::builder().measure(true).use_spawn_blocking(true).build().unwrap();
    executor.load(&graph.build().unwrap()).await.unwrap()
}

pub fn node_metrics(plan: &Plan, node: &str) -> NodeMetrics {
    let plans = plan.executor().metrics().plans;
    let own = plans.into_iter().find(|it| it.name == plan.graph().name()).unwrap();
    own.nodes.into_iter().find(|it| it.name == node).unwrap()
}

/// The result of `work`, and the milliseconds that it took.
pub async fn timed<T>(work: impl Future<Output = T>) -> (T, u128) {
    let start = tokio::time::Instant::now();
    (work.await, start.elapsed().as_millis())
}

pub fn failures(outputs: &Outputs) -> Vec<String> {
    outputs.failures().iter().map(Error::to_string).collect()
}

#[track_caller]
pub fn assert_at_rest(executor: &Executor) {
    let gauges = executor.gauges();
    assert!(gauges.is_at_rest(), "{gauges:?}");
}

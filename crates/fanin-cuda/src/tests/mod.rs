//! Everything above the seam, on simulated GPUs.

mod faults;
mod memory;
mod ordering;
mod queues;
mod sim;

use fanin::graph::NodeBuilder;
use fanin::{
    DType, Executor, Graph, GraphBuilder, Outputs, Plan, Program, Request, Spec, Tensor, Value,
};

use self::sim::Sim;
use crate::{Code, Cuda, CudaBuilder, Launch};

/// One of the simulated kernels.
fn program(entry: &str) -> Program {
    let launch = |call: &fanin::Call| {
        let first = call.input(0)?;
        anyhow::ensure!(first.shape() == call.input(1)?.shape(), "the shapes differ");
        let count = u32::try_from(first.len())?;
        Ok(Launch::for_each(count).output(DType::F32, first.shape()).arg(count))
    };
    // SAFETY: the tests give it two tensors of `f32`.
    unsafe { crate::kernel(Code::ptx("", entry), launch) }
}

fn adder<'a>(graph: &'a mut GraphBuilder, name: &str) -> NodeBuilder<'a> {
    graph.node(name, program("add")).on("gpu")
}

fn from_x_to_y(body: impl FnOnce(&mut GraphBuilder, Value) -> Value) -> Graph {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::f32());
    let y = body(&mut graph, x);
    graph.output("y", y);
    graph.build().unwrap()
}

/// Adds the constant `[1]` in each of `length` nodes.
fn chain(length: usize) -> Graph {
    from_x_to_y(|graph, x| {
        let one = graph.constant("one", Tensor::from([1.0_f32]));
        (0..length).fold(x, |sum, n| adder(graph, &format!("n{n}")).inputs([sum, one]).output())
    })
}

/// One node that adds `x` to itself.
fn twice(entry: &str) -> Graph {
    from_x_to_y(|graph, x| graph.node(entry, program(entry)).on("gpu").inputs([x, x]).output())
}

struct Rig {
    sim: Sim,
    cuda: Cuda,
    executor: Executor,
    plan: Plan,
}

impl Rig {
    async fn new(graph: &Graph) -> Self {
        Self::with(Cuda::builder(), graph).await
    }

    async fn with(options: CudaBuilder, graph: &Graph) -> Self {
        let sim = Sim::new(0);
        let cuda = sim.gpu(options);
        let executor = Executor::builder().device("gpu", cuda.clone()).build().unwrap();
        Self { plan: executor.load(graph).await.unwrap(), sim, cuda, executor }
    }

    async fn launched(&self, count: usize) -> Vec<usize> {
        until(|| self.sim.lock().launches.len() >= count).await;
        self.sim.lock().launches.clone()
    }
}

/// Waits for another thread to bring something about.
async fn until(is_so: impl Fn() -> bool) {
    while !is_so() {
        std::thread::yield_now();
        tokio::task::yield_now().await;
    }
}

fn x(numbers: impl Into<Tensor>) -> Request {
    Request::new().input("x", numbers)
}

#[track_caller]
fn y(outputs: fanin::Result<Outputs>) -> Vec<f32> {
    outputs.unwrap().take::<Tensor>("y").unwrap().into_vec().unwrap()
}

#[test]
fn the_device_conforms() {
    let pair = |a: f32, b: f32| [vec![a; 1000].into(), vec![b; 1000].into()];
    fanin::test::Conformance::new(|| Sim::new(0).gpu(Cuda::builder()), program("add"))
        .example(pair(1.0, 2.0), [vec![3.0_f32; 1000].into()])
        .example(pair(3.0, 4.0), [vec![7.0_f32; 1000].into()])
        .check()
        .unwrap();
}

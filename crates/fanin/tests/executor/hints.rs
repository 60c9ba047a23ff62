//! Shapes that are only hints, and kernels whose rows depend on each other.

use std::sync::Arc;
use std::time::Duration;

use fanin::{
    Batching, Call, Device, Dim, ErrorKind, Executor, Graph, Kernel, KernelInfo, LoadContext, Plan,
    Program, Reply, Request, Signature, Spec, Tensor, async_trait,
};
use futures::future::join_all;
use parking_lot::Mutex;

/// A device that is its own kernel, and notes the shape of each call's first input.
#[derive(Clone)]
struct Function {
    info: KernelInfo,
    apply: fn(&Tensor) -> Tensor,
    calls: Arc<Mutex<Vec<Vec<usize>>>>,
}

#[async_trait]
impl Device for Function {
    async fn load(&self, _: &Program, _: &LoadContext<'_>) -> anyhow::Result<Arc<dyn Kernel>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Kernel for Function {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        self.calls.lock().push(call.input(0)?.shape().into());
        Ok((self.apply)(call.input(0)?).into())
    }
}

impl Function {
    fn hinted(output: Spec, apply: fn(&Tensor) -> Tensor) -> Self {
        let signature = Signature::new().input("x", tokens()).output("y", output).hinted();
        Self { info: signature.into(), apply, calls: Arc::default() }
    }

    async fn load(&self, graph: &Graph) -> Plan {
        let executor = Executor::builder().device("function", self.clone()).build().unwrap();
        executor.load(graph).await.unwrap()
    }

    /// Runs inputs of these shapes at once, checks that each gets the answer that it would alone, and
    /// returns the shapes that reached the kernel.
    async fn serve(&self, plan: &Plan, shapes: &[[usize; 2]]) -> Vec<Vec<usize>> {
        let inputs: Vec<_> = shapes.iter().map(|&shape| ramp(shape)).collect();
        let runs = inputs.iter().map(|x| plan.run(Request::new().input("x", x.clone())));
        for (outputs, x) in join_all(runs).await.into_iter().zip(&inputs) {
            assert_eq!(outputs.unwrap().tensor("y").unwrap(), &(self.apply)(x));
        }
        let mut calls = std::mem::take(&mut *self.calls.lock());
        calls.sort();
        calls
    }
}

fn tokens() -> Spec {
    Spec::f32().dim("batch").dim("length")
}

fn ramp(shape: [usize; 2]) -> Tensor {
    Tensor::new(shape, (1..=shape[0] * shape[1]).map(|it| it as f32).collect()).unwrap()
}

fn graph(program: Program, device: &str, batching: Option<Batching>) -> Graph {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", tokens());
    let node = graph.node("node", program).on(device).input(x);
    let y = match batching {
        Some(batching) => node.batch(batching.wait(Duration::from_secs(1))).output(),
        None => node.output(),
    };
    graph.output("y", y);
    graph.build().unwrap()
}

fn alone() -> Graph {
    graph(Program::new("function", ()), "function", None)
}

fn batched(batching: Batching) -> Graph {
    graph(Program::new("function", ()), "function", Some(batching))
}

fn padded() -> Graph {
    batched(Batching::new(4).pad(["length"], 100))
}

#[tokio::test(start_paused = true)]
async fn a_wrong_extent_name_or_rank_fails_no_run_and_still_shows() {
    let hints = [
        Spec::f32().shape([2, 2]),
        Spec::f32().shape(["length", "batch"]),
        Spec::f32().dim("batch"),
        Spec::f32().scalar(),
    ];
    for hint in hints {
        let function = Function::hinted(hint.clone(), Tensor::clone);
        for graph in [alone(), batched(Batching::new(4)), padded()] {
            let plan = function.load(&graph).await;
            assert_eq!(plan.outline().outputs[0].ty().spec(), Some(&hint));
            function.serve(&plan, &[[1, 3], [1, 3], [1, 5], [6, 2], [0, 2]]).await;
            function.serve(&plan, &[[1, 3], [1, 3], [1, 5], [6, 2], [0, 2]]).await;
        }
    }
}

#[tokio::test]
async fn hints_bar_no_wiring_but_types_and_fixed_inputs_hold() {
    let ports = Signature::new().input("a", Spec::f32().dim("n").dim(1));
    let ports = ports.input("b", Spec::f32().dim("n")).output("y", Spec::f32().dim(7)).hinted();
    let second = Program::task(async |mut call: Call| Ok(call.take_input(1)?));
    let pair = Signature::new().input("y", Spec::f32().dim(2)).output("z", Spec::f32());
    let first = Program::task(async |mut call: Call| Ok(call.take_input(0)?));

    let mut graph = Graph::builder("test");
    let inputs: Vec<_> = ports.inputs().iter().map(|port| graph.input_for(port)).collect();
    let y = graph.node("hinted", second.with_signature(ports)).inputs(inputs).output();
    let z = graph.node("strict", first.with_signature(pair)).input(y).output();
    graph.output("z", z);
    let plan = Executor::builder().build().unwrap().load(&graph.build().unwrap()).await.unwrap();
    let run = |a: Tensor, b: Tensor| plan.run(Request::new().input("a", a).input("b", b));

    let b = Tensor::from([1.0_f32, 2.0]);
    assert_eq!(run(ramp([0, 1]), b.clone()).await.unwrap().tensor("z").unwrap(), &b);
    assert_eq!(run(ramp([2, 2]), b).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        run(ramp([1, 1]), [1_i64].into()).await.unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[tokio::test(start_paused = true)]
async fn padding_starts_once_two_lengths_have_borne_the_hints_out() {
    let function = Function::hinted(tokens(), Tensor::clone);
    let plan = function.load(&padded()).await;
    assert_eq!(function.serve(&plan, &[[1, 2], [1, 3]]).await, [[1, 2], [1, 3]]);
    assert_eq!(function.serve(&plan, &[[1, 2], [1, 3]]).await, [[2, 3]]);
}

#[tokio::test(start_paused = true)]
async fn a_hint_that_is_right_only_by_chance_trims_nothing() {
    let traced_length = Function::hinted(Spec::f32().dim("batch").dim(3), Tensor::clone);
    let fixed_width = Function::hinted(tokens(), |x| {
        Tensor::new([x.shape()[0], 3], vec![1.0_f32; x.shape()[0] * 3]).unwrap()
    });
    for function in [traced_length, fixed_width] {
        let plan = function.load(&padded()).await;
        function.serve(&plan, &[[1, 3]]).await;
        function.serve(&plan, &[[1, 2], [1, 3]]).await;
        assert_eq!(function.serve(&plan, &[[1, 2], [1, 2], [1, 3]]).await, [[1, 3], [2, 2]]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_output_traced_with_one_row_is_batched_unless_it_really_has_one() {
    let hint = Spec::f32().dim(1).dim(Dim::Free);
    let traced = Function::hinted(hint.clone(), Tensor::clone);
    let plan = traced.load(&batched(Batching::new(2))).await;
    traced.serve(&plan, &[[1, 2]]).await;
    assert_eq!(traced.serve(&plan, &[[1, 2], [1, 2]]).await, [[2, 2]]);

    let flattens = Function::hinted(hint, |x| x.reshape([1, x.len()]).unwrap());
    for shapes in [&[[1, 2], [1, 2]][..], &[[5, 2]]] {
        flattens.serve(&flattens.load(&batched(Batching::new(2))).await, shapes).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_axis_that_equals_the_rows_by_chance_is_not_divided() {
    let two_states = Function::hinted(Spec::f32().shape(["layers", "batch", "length"]), |x| {
        let elements = x.as_slice::<f32>().unwrap();
        let both = elements.iter().copied().chain(elements.iter().map(|it| -it));
        Tensor::new([2, x.shape()[0], x.shape()[1]], both.collect()).unwrap()
    });
    for shapes in [&[[1, 3], [1, 3]][..], &[[4, 3]]] {
        two_states.serve(&two_states.load(&batched(Batching::new(2))).await, shapes).await;
    }
}

#[tokio::test(start_paused = true)]
async fn coupled_rows_are_neither_joined_nor_split_nor_padded() {
    let mut function = Function::hinted(tokens(), Tensor::clone);
    function.info = function.info.with_coupled_rows(true);
    let nested = graph(Program::graph(&alone()), "async", Some(Batching::new(4)));
    for graph in [padded(), nested] {
        let plan = function.load(&graph).await;
        for _ in 0..2 {
            let shapes = [[1, 2], [1, 2], [1, 3], [9, 2]];
            assert_eq!(function.serve(&plan, &shapes).await, shapes);
        }
    }
}

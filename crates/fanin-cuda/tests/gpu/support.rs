#![allow(dead_code, reason = "two test binaries share it")]

use fanin::{DType, Executor, Graph, Plan, Program, Request, Spec, Tensor};
use fanin_cuda::{Code, Cuda, Launch};

pub const SOURCE: &str = r#"
    extern "C" __global__ void add(const float* a, const float* b, float* sum, unsigned n) {
        unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= n) return;
        if (a[i] < 0) __trap();
        sum[i] = a[i] + b[i];
    }"#;

/// `code` must have the parameters of `add`, if it loads.
pub fn adder(code: Code) -> Program {
    let launch = |call: &fanin::Call| {
        let (a, b) = (call.input(0)?, call.input(1)?);
        anyhow::ensure!(
            Spec::f32().shape(a.shape().to_vec()) == b.into() && a.dtype() == b.dtype()
        );
        let n = u32::try_from(a.len())?;
        Ok(Launch::for_each(n).output(DType::F32, a.shape()).arg(n))
    };
    // SAFETY: both inputs and the output have `n` floats.
    unsafe { fanin_cuda::kernel(code, launch) }
}

pub fn add() -> Program {
    adder(Code::cuda(SOURCE, "add"))
}

/// Adds its input to itself, on each of `devices` in turn.
pub fn doubling(program: &Program, devices: &[&str]) -> Graph {
    let mut graph = Graph::builder("doubling");
    let x = graph.input("x", Spec::f32());
    let node = |x, (n, &device)| {
        graph.node(format!("n{n}"), program.clone()).on(device).inputs([x, x]).output()
    };
    let y = devices.iter().enumerate().fold(x, node);
    graph.output("y", y);
    graph.build().unwrap()
}

pub fn executor(cuda: &Cuda) -> Executor {
    Executor::builder().device("gpu", cuda.clone()).build().unwrap()
}

pub async fn apply(plan: &Plan, x: impl Into<Tensor>) -> fanin::Result<Tensor> {
    plan.run(Request::new().input("x", x)).await?.take("y")
}

use std::path::PathBuf;

use fanin::test::Conformance;
use fanin::{Device, Element, Executor, Graph, Plan, Program, Request, Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Embedded, Model};
use tempfile::TempDir;

pub fn save(name: &str, bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    (folder, path)
}

/// The folder must outlive any load, as large weights stay in it.
pub fn read(model: &ModelBuilder) -> (TempDir, Model) {
    let (folder, path) = save("model.onnx", &model.to_bytes());
    (folder, Model::read(path).unwrap())
}

/// An executor with `device` under the name `onnx`.
pub fn executor(device: impl Device) -> Executor {
    Executor::builder().device("onnx", device).build().unwrap()
}

pub fn embedded() -> Embedded {
    Embedded::new().threads(2)
}

pub async fn load_on(device: impl Device, model: &ModelBuilder) -> fanin::Result<Plan> {
    let (_folder, model) = read(model);
    executor(device).load(&model.graph("onnx").unwrap()).await
}

pub async fn load(model: ModelBuilder) -> Plan {
    load_on(embedded(), &model).await.unwrap()
}

/// Loads a graph from `x` through `program` to `y`.
pub async fn load_program(program: Program) -> fanin::Result<Plan> {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::any());
    let y = graph.node("model", program).on("onnx").input(x).output();
    graph.output("y", y);
    executor(embedded()).load(&graph.build()?).await
}

pub async fn apply(plan: &Plan, x: impl Into<Tensor>) -> fanin::Result<Tensor> {
    plan.run(Request::new().input("x", x)).await?.take("y")
}

/// Every output of `graph` for the input `x`.
pub async fn outputs(executor: &Executor, graph: &Graph, x: &Tensor) -> Vec<Tensor> {
    let plan = executor.load(graph).await.unwrap();
    let outputs = plan.run(Request::new().input("x", x.clone())).await.unwrap();
    graph.output_names().map(|name| outputs.tensor(name).unwrap().clone()).collect()
}

pub fn unary(operator: &str, input: Spec, output: Spec) -> ModelBuilder {
    ModelBuilder::new().input("x", input).operator(operator, ["x"], "y").output("y", output)
}

/// Runs a model that has all but its input `x` and its output `y`.
pub async fn assert_gives(model: ModelBuilder, x: impl Into<Tensor>, y: impl Into<Tensor>) {
    let (x, y) = (x.into(), y.into());
    let declared = model.input("x", Spec::from(&x)).output("y", Spec::of(y.dtype()));
    assert_close(&apply(&load(declared).await, x).await.unwrap(), &y);
}

pub fn on_x(operator: &str) -> ModelBuilder {
    ModelBuilder::new().operator(operator, ["x"], "y")
}

/// A model whose second operator the embedded device lacks.
pub fn determinant() -> ModelBuilder {
    let model = ModelBuilder::new().input("x", Spec::f32()).operator("Neg", ["x"], "t");
    model.operator("Det", ["t"], "y").output("y", Spec::f32())
}

pub fn dense() -> ModelBuilder {
    ModelBuilder::new()
        .input("x", Spec::f32().dim("batch").dim(2))
        .input("w", Spec::f32().shape([2, 2]))
        .weight("w", [2, 2], &[1.0, 2.0, 3.0, 4.0])
        .operator("MatMul", ["x", "w"], "y")
        .output("y", Spec::f32().dim("batch").dim(2))
}

/// `len` different numbers between -1 and 1.
pub fn wave(len: usize) -> Vec<f32> {
    (1..=len).map(|index| (index as f32 * 12.9898).sin()).collect()
}

pub fn floats<const N: usize>(shape: [usize; N], values: &[f32]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

pub fn tensor<T: Element>(shape: impl AsRef<[usize]>, values: impl Into<Vec<T>>) -> Tensor {
    Tensor::new(shape, values.into()).unwrap()
}

#[track_caller]
pub fn assert_close(got: &Tensor, expected: &Tensor) {
    let is_close = match (got.as_slice::<f32>(), expected.as_slice::<f32>()) {
        (Ok(a), Ok(b)) => a
            .iter()
            .zip(b)
            .all(|(a, b)| (a - b).abs() <= 1e-4 * b.abs().max(1.0) || a.is_nan() && b.is_nan()),
        _ => got == expected,
    };
    assert!(is_close && got.shape() == expected.shape(), "expected {expected:?}, got {got:?}");
}

/// With rows enough that runs end in mid-call.
pub fn assert_conforms<D: Device>(make_device: impl Fn() -> D + 'static) {
    let rows = |row: [f32; 2]| floats([2048, 2], &row.repeat(2048));
    let (_folder, model) = read(&dense());
    Conformance::new(make_device, model.program())
        .example([rows([1.0, 1.0])], [rows([4.0, 6.0])])
        .example([rows([1.0, 0.0])], [rows([1.0, 2.0])])
        .check()
        .unwrap();
}

/// A signature may list a model's inputs and outputs in another order than its file.
pub async fn assert_binds_by_name(device: impl Device) {
    let one = || Spec::f32().dim(1);
    let model = ModelBuilder::new().input("a", one()).input("b", one());
    let model = model.operator("Sub", ["a", "b"], "less").operator("Add", ["a", "b"], "more");
    let (_folder, model) = read(&model.output("less", one()).output("more", one()));
    let reversed = fanin::Signature::new().input("b", one()).input("a", one());
    let program =
        model.program().with_signature(reversed.output("more", one()).output("less", one()));

    let mut graph = Graph::builder("test");
    let (a, b) = (graph.input("a", one()), graph.input("b", one()));
    let [more, less] =
        graph.node("model", program).on("onnx").input(b).input(a).outputs(["more", "less"]);
    graph.output("more", more);
    graph.output("less", less);
    let plan = executor(device).load(&graph.build().unwrap()).await.unwrap();
    let outputs = plan.run(Request::new().input(a, [5.0_f32]).input(b, [2.0_f32])).await.unwrap();
    let got = ["more", "less"].map(|name| outputs.tensor(name).unwrap().clone());
    assert_eq!(got, [[7.0_f32].into(), [3.0_f32].into()]);
}

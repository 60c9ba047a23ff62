//! What a file declares wrongly, or declares and fanin cannot carry, and batches that must not form.

use std::time::Duration;

use fanin::{Batching, DType, Device, ErrorKind, Graph, Request, Spec, Tensor, TensorMut};
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Model, Ort, Strategy};
use futures::future::join_all;

use crate::support::*;

/// A protobuf field that has a length, below 128.
pub fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&[number << 3 | 2, bytes.as_ref().len() as u8], bytes.as_ref()].concat()
}

/// The type of a tensor of `f32`s.
fn tensor_type(shape: &[u8]) -> Vec<u8> {
    let dims: Vec<_> = shape.iter().flat_map(|&extent| field(1, [8, extent])).collect();
    field(1, [vec![8, 1], field(2, dims)].concat())
}

const OUTPUT: u8 = 12;
const INTERMEDIATE: u8 = 13;

/// `model`, with one more value of that kind declared. Protobuf merges a message that comes twice.
fn declaring(model: &ModelBuilder, kind: u8, name: &str, ty: &[u8]) -> Vec<u8> {
    [model.to_bytes(), field(7, field(kind, [field(1, name), field(2, ty)].concat()))].concat()
}

fn rows() -> Spec {
    Spec::f32().dim("n").dim(3)
}

async fn assert_shapes_are_hints<D: Device>(device: impl Fn() -> D) {
    let hints = [
        Spec::f32().shape([2, 3]),
        Spec::f32().shape([3, 4]),
        Spec::f32().shape(["n", "n"]),
        Spec::f32().dim("n"),
        Spec::f32().scalar(),
        Spec::f32().shape([1 << 30, 1 << 30]),
    ];
    for hint in hints {
        let plan = load_on(device(), &unary("Abs", rows(), hint.clone())).await.unwrap();
        assert_eq!(plan.outline().outputs[0].ty().spec(), Some(&hint));
        for count in [2, 4, 0, 2] {
            let x = floats([count, 3], &vec![1.5; count * 3]);
            assert_eq!(apply(&plan, x.clone()).await.unwrap(), x, "{hint}");
        }
    }

    let constant = ModelBuilder::new().input("x", rows()).weight("y", [2, 2], &[1.0; 4]);
    let constant = constant.operator("Abs", ["x"], "z").output("z", rows());
    let plan = load_on(device(), &constant.output("y", Spec::f32().dim(4))).await.unwrap();
    assert_eq!(apply(&plan, floats([1, 3], &[0.0; 3])).await.unwrap(), floats([2, 2], &[1.0; 4]));

    let model = ModelBuilder::new().input("x", rows()).operator("Relu", ["x"], "r");
    let model = model.operator("Shape", ["r"], "y").output("y", Spec::i64());
    let stale = declaring(&model, INTERMEDIATE, "r", &tensor_type(&[1, 3]));
    let (_folder, path) = save("stale.onnx", &stale);
    let graph = Model::read(path).unwrap().graph("onnx").unwrap();
    let got = outputs(&executor(device()), &graph, &floats([4, 3], &wave(12))).await;
    assert_eq!(got, [Tensor::from([4_i64, 3])]);
}

async fn assert_names_are_hints(device: impl Device) {
    let vector = || Spec::f32().dim("n");
    let model = ModelBuilder::new().input("a", vector()).input("b", vector());
    let model = model.operator("Neg", ["a"], "c").operator("Neg", ["b"], "d");
    let model = model.operator("Concat", ["c", "d"], "joined").int("axis", 0);
    let model = model.operator("Add", ["a", "b"], "sum");
    let model = model.output("joined", vector()).output("sum", vector());
    let plan = load_on(device, &model).await.unwrap();
    let run = |a: usize, b: usize| {
        plan.run(Request::new().input("a", vec![1.0_f32; a]).input("b", vec![1.0_f32; b]))
    };
    for (a, b) in [(0, 1), (1, 3), (3, 1)] {
        assert_eq!(
            run(a, b).await.unwrap().tensor("joined").unwrap(),
            &vec![-1.0_f32; a + b].into()
        );
    }
    let error = run(2, 3).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains(r#"n = 2 as in "a", got f32[3]"#), "{error}");
}

async fn assert_dynamic_quantization_is_not_batched(device: impl Device) {
    let column = || Spec::f32().dim("batch").dim(1);
    let model = ModelBuilder::new()
        .input("x", column())
        .weight("levels", [], &[255.0])
        .operator("ReduceMax", ["x"], "most")
        .operator("Div", ["most", "levels"], "scale")
        .operator("Div", ["x", "scale"], "steps")
        .operator("Round", ["steps"], "whole")
        .operator("Mul", ["whole", "scale"], "y")
        .output("y", column());
    let (_folder, model) = read(&model);
    let mut graph = Graph::builder("test");
    let x = graph.input("x", column());
    let batching = Batching::new(2).wait(Duration::from_secs(3600));
    let y = graph.node("model", model.program()).on("onnx").batch(batching).input(x).output();
    graph.output("y", y);
    let plan = executor(device).load(&graph.build().unwrap()).await.unwrap();

    let inputs = [floats([1, 1], &[1.0]), floats([1, 1], &[1000.0])];
    for (y, x) in join_all(inputs.clone().map(|x| apply(&plan, x))).await.into_iter().zip(inputs) {
        assert_close(&y.unwrap(), &x);
    }
    let whole = apply(&plan, floats([3, 1], &[1.0, 1.0, 1000.0])).await.unwrap();
    assert_close(&whole, &floats([3, 1], &[0.0, 0.0, 1000.0]));
}

#[tokio::test]
async fn the_embedded_device_takes_shapes_as_hints() {
    assert_shapes_are_hints(embedded).await;
    assert_names_are_hints(embedded()).await;
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn onnx_runtime_takes_shapes_as_hints() {
    assert_shapes_are_hints(|| Ort::new().threads(2)).await;
    assert_names_are_hints(Ort::new().threads(2)).await;
}

#[tokio::test]
async fn the_embedded_device_gives_each_run_its_own_scale() {
    assert_dynamic_quantization_is_not_batched(embedded()).await;
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn onnx_runtime_gives_each_run_its_own_scale() {
    assert_dynamic_quantization_is_not_batched(Ort::new().threads(2)).await;
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn the_callers_buffer_is_filled_whether_the_hint_is_too_small_or_too_large() {
    for traced in [1, 9] {
        let model = unary("Abs", rows(), Spec::f32().shape([traced, 3]));
        let plan = load_on(Ort::new().threads(2), &model).await.unwrap();
        let (x, buffer) =
            (floats([2, 3], &[1.0; 6]), TensorMut::zeros(DType::F32, [2, 3]).unwrap());
        let address = buffer.as_slice::<f32>().unwrap().as_ptr();
        let request = Request::new().input("x", x.clone()).output_into("y", buffer);
        let y: Tensor = plan.run(request).await.unwrap().take("y").unwrap();
        assert_eq!((y.as_slice::<f32>().unwrap().as_ptr(), &y), (address, &x));
    }
}

#[tokio::test]
async fn a_wrongly_declared_output_may_cross_a_cut() {
    let model = unary("Abs", rows(), Spec::f32().dim(7)).operator("Neg", ["y"], "z");
    let (_folder, model) = read(&model.output("z", rows()));
    let graph = model.partition(&Strategy::at(["y"])).unwrap().on(["onnx"]).graph().unwrap();
    let got = outputs(&executor(embedded()), &graph, &floats([1, 3], &[-2.0; 3])).await;
    assert_eq!(got, [floats([1, 3], &[2.0; 3]), floats([1, 3], &[-2.0; 3])]);
}

#[tokio::test]
async fn an_output_that_is_no_tensor_is_left_out_with_its_operators() {
    let sequence = field(4, field(1, tensor_type(&[])));
    let model = ModelBuilder::new().input("x", rows()).operator("Abs", ["x"], "y");
    let model = model.operator("ai.onnx.ml.ZipMap", ["y"], "maps");
    let (_folder, path) = save("maps.onnx", &declaring(&model, OUTPUT, "maps", &sequence));
    let error = Model::read(path).unwrap_err().to_string();
    assert!(error.contains(r#""maps" is not a tensor"#) && error.contains("ZipMap"), "{error}");

    let model = model.output("y", rows());
    let (_folder, path) = save("both.onnx", &declaring(&model, OUTPUT, "maps", &sequence));
    let model = Model::read(path).unwrap();
    assert_eq!(model.omitted_outputs(), ["maps"]);
    assert_eq!(model.refusals(&embedded()).unwrap(), [""; 0]);
    let x = floats([1, 3], &[1.0; 3]);
    assert_eq!(outputs(&executor(embedded()), &model.graph("onnx").unwrap(), &x).await, [x]);
}

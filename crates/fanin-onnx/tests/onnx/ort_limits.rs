//! Requests that ONNX Runtime cannot serve. `tests/interop/run` supplies the library.

use fanin::{DType, ErrorKind, Executor, Plan, Request, Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Model, Ort};

use crate::hints::field;
use crate::support::*;

const LIMIT: u64 = 64 << 20;

fn device() -> Ort {
    Ort::new().threads(2)
}

async fn load_limited(device: Ort, model: &ModelBuilder) -> fanin::Result<Plan> {
    let (_folder, model) = read(model);
    let executor = Executor::builder().memory(LIMIT).device("onnx", device).build()?;
    executor.load(&model.graph("onnx").unwrap()).await
}

/// Models that make a square of `f32`s with the sides in `x`, and count its elements.
fn squares() -> [ModelBuilder; 3] {
    let start = || ModelBuilder::new().input("x", Spec::i64().dim(2)).weight("one", [1, 1], &[1.0]);
    let broadcast = start()
        .int_weight("first", [2], &[1, 0])
        .operator("Pow", ["x", "first"], "tall")
        .operator("Expand", ["one", "tall"], "column")
        .operator("Transpose", ["column"], "row")
        .operator("Mul", ["column", "row"], "square");
    let constant = start().operator("ConstantOfShape", ["x"], "zeros").operator(
        "Add",
        ["zeros", "one"],
        "square",
    );
    [constant, start().operator("Tile", ["one", "x"], "square"), broadcast].map(|model| {
        model.operator("ReduceSum", ["square"], "y").int("keepdims", 0).output("y", Spec::f32())
    })
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn a_call_past_the_budget_fails_alone() {
    for device in [device(), device().flush_to_zero(true)] {
        for model in squares() {
            let plan = load_limited(device.clone(), &model).await.unwrap();
            for side in [5_000_i64, 30_000] {
                let error = apply(&plan, [side; 2]).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
                assert!(error.to_string().contains("limit of 64.0 MiB"), "{error}");
                assert_eq!(apply(&plan, [1000_i64; 2]).await.unwrap(), Tensor::scalar(1e6_f32));
            }
            for side in [100_000_i64, 1 << 31] {
                let error = apply(&plan, [side; 2]).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
            }
            let budget = plan.executor().memory().clone();
            assert_eq!(budget.used(), budget.held());
        }
    }
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn an_endless_loop_of_small_tensors_stops_at_the_budget() {
    let body = ModelBuilder::new()
        .input("turn", Spec::i64().scalar())
        .input("goes_on", Spec::bool().scalar())
        .operator("Identity", ["goes_on"], "still_goes_on")
        .operator("Neg", ["x"], "kept")
        .output("still_goes_on", Spec::bool().scalar())
        .output("kept", Spec::f32());
    let model = ModelBuilder::new().input("x", Spec::f32()).int_weight("turns", [], &[i64::MAX]);
    let model = model.operator("Loop", ["turns", ""], "y").subgraph("body", body);
    let plan = load_limited(device(), &model.output("y", Spec::f32())).await.unwrap();
    let error = apply(&plan, vec![0.0_f32; 1 << 16]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn a_call_waits_for_a_large_neighbour_unless_it_is_cancelled() {
    let plan = load_limited(device(), &squares()[0]).await.unwrap();
    let budget = plan.executor().memory().clone();
    let neighbour = budget.reserve(LIMIT - budget.held() - (1 << 20)).await.unwrap();
    let until_one_waits = async |waits: bool| {
        while budget.empty_reservation().try_grow(1) == waits {
            tokio::task::yield_now().await;
        }
    };
    let start = || plan.run(Request::new().input("x", [1000_i64; 2]));

    let cancelled = start();
    until_one_waits(true).await;
    drop(cancelled);
    until_one_waits(false).await;

    let patient = start();
    until_one_waits(true).await;
    drop(neighbour);
    assert_eq!(patient.await.unwrap().tensor("y").unwrap(), &Tensor::scalar(1e6_f32));
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn weights_count_until_they_are_unloaded() {
    let model = ModelBuilder::new().input("x", Spec::f32()).weight("w", [512, 512], &wave(1 << 18));
    let model = model.operator("MatMul", ["x", "w"], "y").output("y", Spec::f32());
    let plan = load_limited(device(), &model).await.unwrap();
    let executor = plan.executor();
    assert!((1 << 20..2 << 20).contains(&executor.devices()[0].memory_held));
    executor.shutdown().await;
    assert_eq!(executor.memory().used(), 0);

    let (_folder, model) = read(&model);
    let small = Executor::builder().memory(1 << 19).device("onnx", device()).build().unwrap();
    let error = small.load(&model.graph("onnx").unwrap()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("model.onnx"));
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn a_token_id_out_of_range_is_the_requests_fault() {
    let start = || {
        let ids = ModelBuilder::new().input("x", Spec::i32().dim("batch").dim("length"));
        ids.weight("table", [2, 4], &wave(8)).weight("unit", [4], &[1.0; 4])
    };
    // It must have a second output, which the builder's operators do not.
    let inputs = ["x", "", "table", "table", "", "unit", "unit"].map(|name| field(1, name));
    let rest = [(2, "y"), (2, "mask"), (4, "EmbedLayerNormalization"), (7, "com.microsoft")];
    let fused = [inputs.concat(), rest.map(|(number, text)| field(number, text)).concat()];
    let bytes = |model: ModelBuilder| model.output("y", Spec::f32()).to_bytes();
    for model in [
        bytes(start().operator("Gather", ["table", "x"], "y")),
        [bytes(start()), field(7, field(1, fused.concat()))].concat(),
    ] {
        let (_folder, path) = save("model.onnx", &model);
        let graph = Model::read(path).unwrap().graph("onnx").unwrap();
        let plan = executor(device()).load(&graph).await.unwrap();
        let ids = |id: i32| Tensor::new([1, 1], vec![id]).unwrap();
        assert_eq!(apply(&plan, ids(2)).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(apply(&plan, ids(1)).await.unwrap().shape(), [1, 1, 4]);
    }
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn products_of_8_bit_integers_do_not_saturate_even_with_a_shared_weight() {
    // A tensor of shape [16, 2] and type `i8`, of which the builder makes none.
    let weight = [vec![8, 16, 8, 2, 16, 3], field(8, "w"), field(9, [127; 32])].concat();
    let product = |model: ModelBuilder, left, output| {
        model.operator("MatMulInteger", [left, "w"], output).output(output, Spec::of(DType::I32))
    };
    let once = product(ModelBuilder::new().input("x", Spec::u8()), "x", "y");
    let twice = once.clone().operator("Concat", ["x", "x"], "both").int("axis", 0);
    for model in [once, product(twice, "both", "z")] {
        let (_folder, path) =
            save("m.onnx", &[model.to_bytes(), field(7, field(5, &weight))].concat());
        let graph = Model::read(path).unwrap().graph("onnx").unwrap();
        let x = Tensor::new([2, 16], vec![255_u8; 32]).unwrap();
        for product in outputs(&executor(device()), &graph, &x).await {
            assert_eq!(product.as_slice::<i32>().unwrap(), vec![16 * 255 * 127; product.len()]);
        }
    }
}

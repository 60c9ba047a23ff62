//! No call of the embedded device takes more memory than the budget has, or runs on when it is not wanted.

use std::time::Duration;

use fanin::{DType, ErrorKind, Executor, Plan, Request, Spec, Tensor, f16};
use fanin_onnx::test::ModelBuilder;

use crate::support::*;

const LIMIT: u64 = 16 << 20;

async fn load_within_limit(model: ModelBuilder) -> fanin::Result<(Executor, Plan)> {
    let executor = Executor::builder().memory(LIMIT).device("onnx", embedded()).build()?;
    let (_folder, model) = read(&model);
    let plan = executor.load(&model.graph("onnx")?).await?;
    Ok((executor, plan))
}

/// A loop of `x` passes, that collects each pass's number if it `collects`.
fn counting(collects: bool) -> ModelBuilder {
    let body = ModelBuilder::new()
        .input("pass", Spec::i64())
        .input("go", Spec::bool())
        .input("last", Spec::i64());
    let body = body.output("go", Spec::bool()).output("pass", Spec::i64());
    let model = ModelBuilder::new().input("x", Spec::i64()).output("y", Spec::i64());
    if collects {
        let body = body.operator("Neg", ["pass"], "seen").output("seen", Spec::i64());
        model.operator("Loop", ["x", "", "x"], "end").and_output("y").subgraph("body", body)
    } else {
        model.operator("Loop", ["x", "", "x"], "y").subgraph("body", body)
    }
}

#[tokio::test]
async fn a_size_that_a_request_sets_fails_that_call_alone() {
    let start = || {
        ModelBuilder::new()
            .weight("w", [1, 1], &[1.0])
            .int_weight("zero", [], &[0])
            .int_weight("one", [], &[1])
            .int_weight("ones", [2], &[1, 1])
    };
    let pair = || start().operator("Mul", ["x", "ones"], "pair");
    let column = || {
        start().operator("Range", ["zero", "x", "one"], "row").operator(
            "Unsqueeze",
            ["row", "one"],
            "column",
        )
    };
    let floats = || {
        column().operator("Cast", ["column"], "a").int("to", 1).operator("Transpose", ["a"], "b")
    };
    let models = [
        (pair().operator("ConstantOfShape", ["pair"], "y"), Spec::f32()),
        (pair().operator("Tile", ["w", "pair"], "y"), Spec::f32()),
        (
            pair().operator("Expand", ["w", "pair"], "wide").operator("Softmax", ["wide"], "y"),
            Spec::f32(),
        ),
        (pair().operator("Resize", ["w", "", "", "pair"], "y").text("mode", "linear"), Spec::f32()),
        (
            pair().operator("Concat", ["pair", "pair"], "pads").int("axis", 0).operator(
                "Pad",
                ["w", "pads"],
                "y",
            ),
            Spec::f32(),
        ),
        (column().operator("Add", ["row", "column"], "y"), Spec::i64()),
        (column().operator("OneHot", ["row", "x", "ones"], "y"), Spec::i64()),
        (floats().operator("MatMul", ["a", "b"], "y"), Spec::f32()),
        (floats().operator("Einsum", ["a", "b"], "y").text("equation", "ij,jk"), Spec::f32()),
    ];
    let models = models.map(|(model, y)| model.input("x", Spec::i64()).output("y", y));
    for model in models.into_iter().chain([counting(true)]) {
        let (executor, plan) = load_within_limit(model).await.unwrap();
        for size in [100_000, 1 << 40, i64::MAX] {
            let error = apply(&plan, Tensor::scalar(size)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
            assert!(error.to_string().contains("memory"), "{error}");
        }
        assert!(!apply(&plan, Tensor::scalar(3_i64)).await.unwrap().is_empty());
        assert_eq!(executor.memory().used(), executor.memory().held());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_that_fit_only_one_at_a_time_all_succeed() {
    let model = ModelBuilder::new()
        .input("x", Spec::i64())
        .int_weight("zero", [], &[0])
        .int_weight("one", [], &[1]);
    let model =
        model.operator("Range", ["zero", "x", "one"], "all").operator("ReduceMax", ["all"], "y");
    let (_executor, plan) = load_within_limit(model.output("y", Spec::i64())).await.unwrap();
    let most = (LIMIT / 8 * 2 / 3) as i64;
    let sizes = [most, 5, 4 * most].repeat(4);
    let results =
        futures::future::join_all(sizes.iter().map(|&size| apply(&plan, Tensor::scalar(size))))
            .await;
    for (size, result) in sizes.into_iter().zip(results) {
        let expected =
            if size <= most { Ok(Tensor::from([size - 1])) } else { Err(ErrorKind::OutOfMemory) };
        assert_eq!(result.map_err(|error| error.kind()), expected);
    }
}

#[tokio::test]
async fn a_call_waits_for_memory_that_others_have_and_can_be_cancelled_there() {
    let (executor, plan) = load_within_limit(counting(true)).await.unwrap();
    let budget = executor.memory();
    let neighbour = budget.reserve(LIMIT - budget.used()).await.unwrap();
    let request = || Request::new().input("x", Tensor::scalar(2_i64));
    let error = plan.run(request().timeout(Duration::from_millis(20))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeadlineExceeded);

    let waiting = plan.run(request());
    drop(neighbour);
    assert_eq!(waiting.await.unwrap().tensor("y").unwrap(), &Tensor::from([0_i64, -1]));
    executor.shutdown().await;
}

#[tokio::test]
async fn endless_loops_that_time_out_give_their_slots_back() {
    let (executor, plan) = load_within_limit(counting(false)).await.unwrap();
    let endless = || {
        plan.run(
            Request::new().input("x", Tensor::scalar(i64::MAX)).timeout(Duration::from_millis(20)),
        )
    };
    let (first, second) = tokio::join!(endless(), endless());
    assert_eq!(
        [first, second].map(|run| run.unwrap_err().kind()),
        [ErrorKind::DeadlineExceeded; 2]
    );
    assert_eq!(apply(&plan, Tensor::scalar(3_i64)).await.unwrap(), Tensor::scalar(2_i64));
    executor.shutdown().await;
}

#[tokio::test]
async fn a_loaded_model_holds_what_its_weights_take_in_memory() {
    let halves = |side: usize| {
        let model = ModelBuilder::new()
            .input("x", Spec::of(DType::F16))
            .constant("w", tensor([side, side], vec![f16::ONE; side * side]));
        model
            .operator("MatMul", ["x", "w"], "t")
            .operator("MatMul", ["t", "w"], "y")
            .output("y", Spec::of(DType::F16))
    };
    // As `f32`, packed, and once for both products.
    let (executor, plan) = load_within_limit(halves(512)).await.unwrap();
    let device = executor.devices().remove(0);
    assert_eq!((device.memory_used, device.memory_held), (2 * 512 * 512, 4 * 512 * 512));
    plan.unload().await;
    assert_eq!(executor.memory().used(), 0);

    let error = load_within_limit(halves(2100)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
}

#[tokio::test]
async fn a_large_output_counts_until_it_is_dropped() {
    let model = ModelBuilder::new().input("x", Spec::i64().dim(1));
    let model = model.operator("ConstantOfShape", ["x"], "y").output("y", Spec::f32());
    let (executor, plan) = load_within_limit(model).await.unwrap();
    let loaded = executor.memory().used();
    let output = apply(&plan, [1_i64 << 20]).await.unwrap();
    assert!(executor.memory().used() >= loaded + (4 << 20));
    drop(output);
    assert_eq!(executor.memory().used(), loaded);
}

/// A loop of `x` passes that collects what `body` calls `seen`.
fn collecting(body: ModelBuilder, seen: Spec) -> ModelBuilder {
    let body = body.input("pass", Spec::i64()).input("go", Spec::bool()).input("last", Spec::i64());
    let body = body.output("go", Spec::bool()).output("pass", Spec::i64());
    let model = ModelBuilder::new().input("x", Spec::i64()).output("y", seen.clone());
    let model = model.operator("Loop", ["x", "", "x"], "end").and_output("y");
    model.subgraph("body", body.output("seen", seen))
}

#[tokio::test]
async fn a_loop_that_collects_parts_of_large_values_keeps_only_the_parts() {
    let body = ModelBuilder::new().int_weight("wide", [1 << 17], &vec![0; 1 << 17]);
    let body = body.operator("Add", ["wide", "pass"], "large");
    let body = body.operator("Gather", ["large", "pass"], "seen");
    let (_executor, plan) = load_within_limit(collecting(body, Spec::i64())).await.unwrap();
    let expected: Vec<i64> = (0..50).collect();
    assert_eq!(apply(&plan, Tensor::scalar(50_i64)).await.unwrap(), expected.into());
}

#[tokio::test]
async fn a_seed_gives_new_numbers_in_each_pass_and_the_same_in_each_call() {
    let body = ModelBuilder::new().operator("RandomUniform", [], "seen");
    let plan = load(collecting(body.ints("shape", &[1]).float("seed", 7.0), Spec::f32())).await;
    let draws = apply(&plan, Tensor::scalar(2_i64)).await.unwrap();
    assert_ne!(draws.as_slice::<f32>().unwrap()[0], draws.as_slice::<f32>().unwrap()[1]);
    assert_eq!(apply(&plan, Tensor::scalar(2_i64)).await.unwrap(), draws);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_endless_call_holds_up_no_other_on_the_threads_that_they_share() {
    let start = ModelBuilder::new().input("x", Spec::f32().shape([256, 256]));
    let products = (0..8).fold(start.operator("Identity", ["x"], "0"), |model, step| {
        model.operator("MatMul", [&step.to_string(), "x"], &(step + 1).to_string())
    });
    let (_folder, products) = read(&products.operator("Relu", ["8"], "y").output("y", Spec::f32()));
    let (executor, endless) = load_within_limit(counting(false)).await.unwrap();
    let products = executor.load(&products.graph("onnx").unwrap()).await.unwrap();
    let zeros = floats([256, 256], &vec![0.0; 1 << 16]);
    for _ in 0..20 {
        let short = products.run(Request::new().input("x", zeros.clone()));
        let _until_the_short_one_ends =
            endless.run(Request::new().input("x", Tensor::scalar(i64::MAX)));
        assert_eq!(short.await.unwrap().tensor("y").unwrap(), &zeros);
    }
}

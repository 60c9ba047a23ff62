//! The device that uses ONNX Runtime. `tests/interop/run` supplies the library.

use fanin::{DType, ErrorKind, Executor, Request, Spec, Tensor, TensorMut, bf16};
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Ort, Strategy, Support, ort};

use crate::random_models;
use crate::support::*;

fn device() -> Ort {
    Ort::new().threads(2)
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn it_conforms() {
    assert_conforms(device);
    assert_conforms(|| Ort::new().threads(1).flush_to_zero(true));
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn random_cuts_agree() {
    random_models::assert_random_cuts_agree(device()).await;
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn types_that_the_embedded_device_lacks_come_back_whole() {
    let cases: [Tensor; 7] = [
        [i64::MAX].into(),
        [1e300_f64].into(),
        [u64::MAX].into(),
        [bf16::ONE].into(),
        ["", "naïve"].into(),
        Vec::<u16>::new().into(),
        Tensor::scalar(true),
    ];
    for x in cases {
        for spec in [Spec::from(&x), Spec::of(x.dtype())] {
            let plan = load_on(device(), &unary("Identity", spec.clone(), spec)).await.unwrap();
            assert_eq!(apply(&plan, x.clone()).await.unwrap(), x);
        }
    }
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn an_output_is_written_into_the_callers_buffer() {
    let plan = load_on(device(), &dense()).await.unwrap();
    let buffer = TensorMut::zeros(DType::F32, [1, 2]).unwrap();
    let address = buffer.as_slice::<f32>().unwrap().as_ptr();
    let request = Request::new().input("x", floats([1, 2], &[1.0, 1.0])).output_into("y", buffer);
    let outputs = plan.run(request).await.unwrap();
    let y = outputs.tensor("y").unwrap().as_slice::<f32>().unwrap();
    assert_eq!((y, y.as_ptr()), (&[4.0, 6.0][..], address));
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn an_output_may_be_an_input_or_a_weight() {
    let model = dense().output("x", Spec::f32().dim("batch").dim(2));
    let (_folder, model) = read(&model.output("w", Spec::f32().shape([2, 2])));
    let x = floats([1, 2], &[1.0, 0.0]);
    let got = outputs(&executor(device()), &model.graph("onnx").unwrap(), &x).await;
    assert_eq!(got, [floats([1, 2], &[1.0, 2.0]), x, floats([2, 2], &[1.0, 2.0, 3.0, 4.0])]);
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn a_dropped_run_stops_the_engine_and_the_next_one_works() {
    let body = ModelBuilder::new()
        .input("turn", Spec::i64().scalar())
        .input("goes_on", Spec::bool().scalar())
        .input("before", Spec::f32().dim(1))
        .operator("Identity", ["goes_on"], "still_goes_on")
        .operator("Neg", ["before"], "after")
        .output("still_goes_on", Spec::bool().scalar())
        .output("after", Spec::f32().dim(1));
    let turns = ModelBuilder::new()
        .input("x", Spec::i64().scalar())
        .weight("one", [1], &[1.0])
        .operator("Loop", ["x", "", "one"], "y")
        .subgraph("body", body)
        .output("y", Spec::f32().dim(1));
    for device in [device(), device().flush_to_zero(true)] {
        let ((_folder, model), executor) = (read(&turns), executor(device));
        let plan = executor.load(&model.graph("onnx").unwrap()).await.unwrap();
        let endless = plan.run(Request::new().input("x", Tensor::scalar(i64::MAX)));
        // By then the worker has long been in the loop, or the call never starts, which is as good.
        while executor.devices()[0].total_calls == 0 {
            tokio::task::yield_now().await;
        }
        (0..10_000).for_each(|_| std::thread::yield_now());
        drop(endless);
        assert_eq!(apply(&plan, Tensor::scalar(3_i64)).await.unwrap(), Tensor::from([-1.0_f32]));
    }
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn flushing_to_zero_is_each_devices_own_setting() {
    let model = ModelBuilder::new().input("x", Spec::f32()).weight("half", [1], &[0.5]);
    let model = model.operator("Mul", ["x", "half"], "y").output("y", Spec::f32());
    for (flush, expected) in [(true, 0.0), (false, f32::MIN_POSITIVE / 2.0), (true, 0.0)] {
        let plan = load_on(Ort::new().threads(1).flush_to_zero(flush), &model).await.unwrap();
        assert_eq!(apply(&plan, [f32::MIN_POSITIVE]).await.unwrap(), Tensor::from([expected]));
    }
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn a_model_that_flushes_can_be_unloaded_as_soon_as_it_has_answered() {
    let ((_folder, model), executor) = (read(&dense()), executor(device().flush_to_zero(true)));
    let graph = model.graph("onnx").unwrap();
    for _ in 0..300 {
        let plan = executor.load(&graph).await.unwrap();
        let y = apply(&plan, floats([1, 2], &[1.0, 0.0])).await.unwrap();
        plan.unload().await;
        assert_eq!(y, floats([1, 2], &[1.0, 2.0]));
    }
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn a_missing_provider_fails_the_load_even_where_the_cpu_may_help() {
    let by_hand = device().provider(ort::ep::CUDA::default());
    for cuda in [by_hand, device().cuda(0), device().cuda(0).allow_cpu_fallback(true)] {
        let error = load_on(cuda, &dense()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LoadFailed);
        assert!(error.to_string().contains("cannot use CUDAExecutionProvider"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs ONNX Runtime"]
async fn what_the_embedded_device_refuses_runs_here() {
    let ((_folder, model), (ours, theirs)) = (read(&determinant()), (embedded(), device()));
    let devices: [(_, &dyn Support); 2] = [("embedded", &ours), ("onnx", &theirs)];
    let partition = model.partition(&Strategy::by_support(devices)).unwrap();
    let places: Vec<_> = partition.parts().iter().map(|part| part.devices.join(" ")).collect();
    assert_eq!(places, ["embedded", "onnx"]);

    let executor = Executor::builder().device("embedded", ours).device("onnx", theirs);
    let (executor, x) = (executor.build().unwrap(), floats([1, 1, 2, 2], &wave(4)));
    let whole = outputs(&executor, &model.graph("onnx").unwrap(), &x).await;
    assert_eq!(outputs(&executor, &partition.graph().unwrap(), &x).await, whole);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs ONNX Runtime"]
async fn every_replica_flushes_and_rust_code_does_not() {
    use std::hint::black_box;
    let is_exact = || black_box(black_box(f32::MIN_POSITIVE) / black_box(2.0)).to_bits() != 0;
    let model = ModelBuilder::new().input("x", Spec::f32()).weight("w", [1], &[1e-39]);
    let (_folder, model) = read(&model.operator("Mul", ["x", "w"], "y").output("y", Spec::f32()));
    let mut graph = fanin::Graph::builder("test");
    let x = graph.input("x", Spec::f32());
    let y = graph.node("model", model.program()).on("onnx").input(x).output();
    let y = graph.blocking("rust", y, move |y: Tensor, _| Ok(is_exact().then_some(y).unwrap()));
    graph.output("y", y);
    let flushing = || device().flush_to_zero(true);
    let executor =
        Executor::builder().device("onnx", flushing()).device("onnx", flushing()).build().unwrap();
    let plan = executor.load(&graph.build().unwrap()).await.unwrap();
    for _ in 0..8 {
        let y = apply(&plan, vec![0.5_f32; 1 << 20]).await.unwrap();
        assert!(y.as_slice::<f32>().unwrap().iter().all(|it| it.to_bits() == 0));
        assert!(is_exact() && tokio::spawn(async move { is_exact() }).await.unwrap());
    }
    assert!(executor.devices().iter().all(|own| own.total_calls > 0));
}

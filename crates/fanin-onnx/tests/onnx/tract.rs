//! The device that uses tract: on its CPU runtime, and on a GPU.

use fanin::{ErrorKind, Spec, Tensor, f16};
use fanin_onnx::Tract;
use fanin_onnx::test::ModelBuilder;

use crate::support::*;

#[test]
fn it_conforms() {
    assert_conforms(|| Tract::cpu().slots(2));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_it_conforms() {
    assert_conforms(|| Tract::cuda().slots(2));
}

#[tokio::test]
async fn every_type_comes_back_whole_and_strings_are_refused() {
    let cases: [Tensor; 6] = [
        [i64::MIN, -1, i64::MAX].into(),
        [1e300_f64].into(),
        [u64::MAX].into(),
        [f16::ONE].into(),
        Vec::<u16>::new().into(),
        Tensor::scalar(true),
    ];
    for x in cases {
        let model = unary("Identity", Spec::from(&x), Spec::of(x.dtype()));
        let plan = load_on(Tract::cpu(), &model).await.unwrap();
        assert_eq!(apply(&plan, x.clone()).await.unwrap(), x);
    }
    let error = load_on(Tract::cpu(), &unary("Identity", Spec::bytes(), Spec::bytes())).await;
    assert!(error.unwrap_err().to_string().contains(r#""x" is of type bytes"#));
}

#[tokio::test]
async fn extents_may_have_any_name_and_be_an_output() {
    let input = Spec::f32().dim("past + 1").dim("batch size");
    let input = input.dim(fanin::Dim::Free).dim(fanin::Dim::Free);
    let plan = load_on(Tract::cpu(), &unary("Shape", input, Spec::i64().dim(4))).await.unwrap();
    let shape = apply(&plan, floats([1, 2, 3, 4], &wave(24))).await.unwrap();
    assert_eq!(shape, Tensor::from([1_i64, 2, 3, 4]));
}

#[tokio::test]
async fn large_weights_give_what_the_embedded_device_gives() {
    let rows = Spec::f32().dim("batch").dim(64);
    let model = ModelBuilder::new().input("x", rows.clone()).weight("w", [64, 64], &wave(4096));
    let model = model.operator("MatMul", ["x", "w"], "y").output("y", rows);
    let (ours, x) = (load_on(Tract::cpu(), &model).await.unwrap(), floats([3, 64], &wave(192)));
    let expected = apply(&load(model).await, x.clone()).await.unwrap();
    assert_close(&apply(&ours, x).await.unwrap(), &expected);
}

#[tokio::test]
async fn an_unknown_operator_is_named() {
    let model = unary("Frobnicate", Spec::f32().dim(1), Spec::f32());
    let error = load_on(Tract::cpu(), &model).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LoadFailed);
    assert!(error.to_string().contains("Frobnicate"), "{error}");
}

#[tokio::test]
async fn a_signature_may_have_another_order_than_the_file() {
    assert_binds_by_name(Tract::cpu()).await;
}

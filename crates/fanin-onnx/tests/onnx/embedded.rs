//! Small models through the embedded device.

use fanin::{ErrorKind, Request, Signature, Spec, Tensor, f16};
use fanin_onnx::test::ModelBuilder;

use crate::support::*;

#[test]
fn it_conforms() {
    assert_conforms(embedded);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_runs_share_one_model_and_get_their_own_rows() {
    let plan = load(dense()).await;
    let rows =
        |n: usize, row: [f32; 2]| Tensor::new([n, 2], row.map(|x| x * n as f32).repeat(n)).unwrap();
    let outputs = futures::future::try_join_all((0..32).map(|n| apply(&plan, rows(n, [1.0, 1.0]))));
    for (n, output) in outputs.await.unwrap().into_iter().enumerate() {
        assert_eq!(output, rows(n, [4.0, 6.0]));
    }
}

#[tokio::test]
async fn every_supported_type_comes_back_as_declared() {
    let cases: [(&str, Tensor, Tensor); 9] = [
        ("Neg", [1.5_f32].into(), [-1.5_f32].into()),
        ("Neg", [1.5_f64, f64::INFINITY].into(), [-1.5_f64, f64::NEG_INFINITY].into()),
        ("Neg", [f16::ONE].into(), [f16::NEG_ONE].into()),
        ("Neg", Tensor::scalar(7_i32), Tensor::scalar(-7_i32)),
        (
            "Identity",
            [i32::MIN, i32::MAX].map(i64::from).into(),
            [i32::MIN, i32::MAX].map(i64::from).into(),
        ),
        ("Not", [true, false].into(), [false, true].into()),
        ("Identity", [-8_i8].into(), [-8_i8].into()),
        ("Identity", Vec::<u8>::new().into(), Vec::<u8>::new().into()),
        (
            "Transpose",
            Tensor::new([2, 2], vec![1_i64, 2, 3, 4]).unwrap(),
            Tensor::new([2, 2], vec![1_i64, 3, 2, 4]).unwrap(),
        ),
    ];
    for (operator, input, expected) in cases {
        let plan = load(unary(operator, Spec::from(&input), Spec::from(&expected))).await;
        assert_eq!(apply(&plan, input).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn an_operator_that_fails_is_an_error_and_the_next_run_works() {
    let model = ModelBuilder::new().input("x", Spec::f32()).weight("w", [2], &[1.0, 2.0]);
    let plan = load(model.operator("Add", ["x", "w"], "y").output("y", Spec::f32())).await;
    assert_eq!(apply(&plan, [0.0_f32; 3]).await.unwrap_err().kind(), ErrorKind::KernelFailed);
    assert_eq!(apply(&plan, [1.0_f32; 2]).await.unwrap(), Tensor::from([2.0_f32, 3.0]));
}

#[tokio::test]
async fn an_output_may_be_an_input_or_a_weight() {
    let model = dense().output("x", Spec::f32()).output("w", Spec::f32());
    let x = Tensor::new([1, 2], vec![1.0_f32, 0.0]).unwrap();
    let outputs = load(model).await.run(Request::new().input("x", x.clone())).await.unwrap();
    assert_eq!(outputs.tensor("x").unwrap(), &x);
    assert_eq!(outputs.tensor("w").unwrap().as_slice::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0]);
}

#[tokio::test]
async fn a_declared_shape_is_a_hint_and_a_given_one_is_checked() {
    let (_folder, path) =
        save("model.onnx", &unary("Neg", Spec::f32().dim("n"), Spec::f32().dim(1)).to_bytes());
    let plan = load_program(fanin_onnx::file(&path)).await.unwrap();
    assert_eq!(apply(&plan, [1.0_f32; 2]).await.unwrap(), Tensor::from([-1.0_f32; 2]));

    let corrected = |output: &str, spec| {
        fanin_onnx::file(&path)
            .with_signature(Signature::new().input("x", Spec::f32()).output(output, spec))
    };
    let plan = load_program(corrected("y", Spec::f32().dim(1))).await.unwrap();
    let error = apply(&plan, [1.0_f32; 2]).await.unwrap_err();
    assert_eq!(error.to_string(), r#"node "model": output "y": expected f32[1], got f32[2]"#);
    for (program, message) in [
        (corrected("z", Spec::f32()), r#"the model has no output "z""#),
        (corrected("y", Spec::i64()), r#"output "y" is of type f32, not i64[..]"#),
    ] {
        let error = load_program(program).await.unwrap_err().to_string();
        assert!(error.ends_with(message), "{error}");
    }
}

#[tokio::test]
async fn extents_that_only_seem_equal_are_not_taken_to_be() {
    let shape_of = |dims: [&str; 2]| unary("Shape", Spec::f32().shape(dims), Spec::i64().dim(2));
    let mut plans = Vec::new();
    for placeholder in ["?", "None", "-1", ""] {
        plans.push(load(shape_of([placeholder; 2])).await);
    }
    let relaxed = Signature::new().input("x", Spec::f32()).output("y", Spec::i64());
    let (_folder, path) = save("model.onnx", &shape_of(["n", "n"]).to_bytes());
    plans.push(load_program(fanin_onnx::file(path).with_signature(relaxed)).await.unwrap());

    for plan in plans {
        let input = Tensor::new([2, 5], vec![0.0_f32; 10]).unwrap();
        assert_eq!(apply(&plan, input).await.unwrap(), Tensor::from([2_i64, 5]));
    }
}

#[tokio::test]
async fn weights_count_against_the_devices_memory_until_they_are_unloaded() {
    let (executor, (_folder, model)) = (executor(embedded().memory(24)), read(&dense()));
    let graph = model.graph("onnx").unwrap();
    let first = executor.load(&graph).await.unwrap();
    assert_eq!(executor.devices()[0].memory_used, 16);
    let (_other_folder, other) = read(&dense());
    let other = other.graph("onnx").unwrap();
    assert_eq!(executor.load(&other).await.unwrap_err().kind(), ErrorKind::OutOfMemory);
    first.unload().await;
    executor.load(&other).await.unwrap();
}

#[tokio::test]
async fn plans_share_a_models_weights_but_not_those_of_a_file_that_has_taken_its_place() {
    let adding = |addend: f32| {
        let model =
            ModelBuilder::new().input("x", Spec::f32()).weight("w", [1024], &[addend; 1024]);
        model.operator("Add", ["x", "w"], "y").output("y", Spec::f32()).to_bytes()
    };
    let (executor, (_folder, path)) = (executor(embedded()), save("model.onnx", &adding(1.0)));
    let mut graph = fanin::Graph::builder("add");
    let x = graph.input("x", Spec::f32());
    let y = graph.node("model", fanin_onnx::file(&path)).on("onnx").input(x).output();
    graph.output("y", y);
    let graph = graph.build().unwrap();
    let memory = || (executor.devices()[0].memory_used, executor.devices()[0].memory_held);
    let sum = async |plan| apply(plan, [1.0_f32]).await.unwrap().as_slice::<f32>().unwrap()[0];

    let first = executor.load(&graph).await.unwrap();
    let (for_one, second) = (memory(), executor.load(&graph).await.unwrap());
    first.unload().await;
    assert_eq!((memory(), sum(&second).await), (for_one, 2.0));

    // The same length and time, as after `cp -p`.
    let modified = path.metadata().unwrap().modified().unwrap();
    std::fs::write(&path, adding(5.0)).unwrap();
    std::fs::File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
    let third = executor.load(&graph).await.unwrap();
    assert_eq!((sum(&second).await, sum(&third).await, memory().0), (2.0, 6.0, 2 * for_one.0));
}

#[tokio::test]
async fn a_signature_may_have_another_order_than_the_file() {
    assert_binds_by_name(embedded()).await;
}

//! Where models are cut, and that the parts equal the whole.

use fanin::{Executor, Graph, Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Embedded, Model, Part, Partition, Strategy, Support};

use crate::support::*;

const WIDTH: usize = 64;
const LAYER_BYTES: u64 = 4 * (WIDTH * WIDTH + WIDTH) as u64;

/// Layers of `MatMul`, `Add` and `Relu`, from `x` through `h1`, `h2` and so on.
fn perceptron(layers: usize) -> ModelBuilder {
    let (row, width) = (|| Spec::f32().dim("batch").dim(WIDTH), WIDTH as i64);
    let start = (ModelBuilder::new().input("x", row()), "x".to_owned());
    let (model, last) = (1..=layers).fold(start, |(model, input), layer| {
        let [w, b, product, sum, h] =
            ["w", "b", "p", "s", "h"].map(|name| format!("{name}{layer}"));
        let model = model
            .weight(&w, [width, width], &wave(WIDTH * WIDTH))
            .weight(&b, [width], &wave(WIDTH))
            .operator("MatMul", [&input, &w], &product)
            .operator("Add", [&product, &b], &sum)
            .operator("Relu", [&sum], &h);
        (model, h)
    });
    model.output(&last, row())
}

fn inputs_of(partition: &Partition) -> Vec<String> {
    let names = |part: &Part| {
        let inputs = part.model.signature().inputs().iter();
        inputs.map(|port| port.name()).collect::<Vec<_>>().join(" ")
    };
    partition.parts().iter().map(names).collect()
}

fn cut(model: &Model, strategy: Strategy<'_>) -> Vec<String> {
    inputs_of(&model.partition(&strategy).unwrap())
}

/// Cuts it into each number of parts up to `most`, and returns what the whole gives.
async fn assert_every_cut_agrees(model: ModelBuilder, x: Tensor, most: usize) -> Vec<Tensor> {
    let ((_folder, model), executor) = (read(&model), executor(embedded()));
    let whole = outputs(&executor, &model.graph("onnx").unwrap(), &x).await;
    for count in 1..=most {
        let partition = model.partition(&Strategy::parts(count)).unwrap().on(["onnx"]);
        assert_eq!(partition.parts().len(), count);
        let got = outputs(&executor, &partition.graph().unwrap(), &x).await;
        got.iter().zip(&whole).for_each(|(got, whole)| assert_close(got, whole));
    }
    assert!(model.partition(&Strategy::parts(most + 1)).is_err());
    whole
}

#[test]
fn equal_parts_begin_where_no_fusion_is_broken_and_report_their_figures() {
    let (_folder, model) = read(&perceptron(8));
    let partition = model.partition(&Strategy::parts(4)).unwrap();
    assert_eq!(inputs_of(&partition), ["x", "h2", "h4", "h6"]);
    for (part, traffic) in partition.parts().iter().zip([256, 256, 256, 0]) {
        assert_eq!((part.operators, part.model.weight_bytes()), (6, 2 * LAYER_BYTES));
        assert_eq!((part.cost, part.traffic), (partition.parts()[0].cost, traffic));
    }
    assert_eq!(partition.parts()[1].model.signature().inputs()[0].ty().to_string(), "f32[?, 64]");
}

#[test]
fn a_narrow_place_near_the_middle_is_preferred() {
    let weight = |model: ModelBuilder, (name, rows, columns): (&str, usize, usize)| {
        model.weight(name, [rows as i64, columns as i64], &wave(rows * columns))
    };
    let model = [("a", 4, 512), ("b", 512, 2), ("c", 2, 512), ("d", 512, 12)]
        .into_iter()
        .fold(ModelBuilder::new().input("x", Spec::f32().shape([1, 4])), weight)
        .operator("MatMul", ["x", "a"], "wide")
        .operator("MatMul", ["wide", "b"], "narrow")
        .operator("MatMul", ["narrow", "c"], "wide_again")
        .operator("MatMul", ["wide_again", "d"], "y")
        .output("y", Spec::f32());
    assert_eq!(cut(&read(&model).1, Strategy::parts(2)), ["x", "narrow"]);
}

#[test]
fn a_memory_limit_gives_the_fewest_parts_that_fit() {
    let (_folder, model) = read(&perceptron(6));
    assert_eq!(cut(&model, Strategy::fit(6 * LAYER_BYTES)), ["x"]);
    assert_eq!(cut(&model, Strategy::fit(5 * LAYER_BYTES)), ["x", "h3"]);
    assert_eq!(cut(&model, Strategy::fit(2 * LAYER_BYTES)), ["x", "h2", "h4"]);
}

#[test]
fn named_tensors_end_parts_in_any_order() {
    let (_folder, model) = read(&perceptron(4));
    assert_eq!(cut(&model, Strategy::at(["p3", "h1", "p3"])), ["x", "h1", "p3"]);
}

#[tokio::test]
async fn each_operator_goes_to_the_first_device_that_runs_it() {
    let (_folder, model) = read(&perceptron(2));
    let (no_relu, anything) = (|kind: &str| kind != "Relu", |_: &str| true);
    let devices: [(_, &dyn Support); 2] = [("fast", &no_relu), ("onnx", &anything)];
    let partition = model.partition(&Strategy::by_support(devices)).unwrap();
    let places: Vec<_> = partition.parts().iter().map(|part| part.devices.join(" ")).collect();
    assert_eq!(places, ["fast", "onnx", "fast", "onnx"]);

    let executor = Executor::builder().device("fast", embedded()).device("onnx", embedded());
    let (executor, x) = (executor.build().unwrap(), floats([1, WIDTH], &wave(WIDTH)));
    let whole = outputs(&executor, &model.graph("onnx").unwrap(), &x).await;
    assert_close(&outputs(&executor, &partition.graph().unwrap(), &x).await[0], &whole[0]);
}

#[test]
fn parts_are_dealt_over_devices_and_copied_over_spare_ones() {
    let (_folder, model) = read(&perceptron(3));
    let parts = |count| model.partition(&Strategy::parts(count)).unwrap();
    let places = |partition: Partition| -> Vec<_> {
        partition.parts().iter().map(|part| part.devices.join(" ")).collect()
    };
    assert_eq!(places(parts(3).on(["a", "b"])), ["a", "b", "a"]);
    assert_eq!(places(parts(2).on(["a", "b", "c", "d"])), ["a", "b"]);
    assert_eq!(places(parts(2).saturate(["a", "b", "c", "d", "e"])), ["a c", "b d"]);
    assert!(parts(2).graph().unwrap_err().to_string().contains("on no device"));
}

#[tokio::test]
async fn parts_join_a_larger_graph() {
    let (_folder, model) = read(&perceptron(2));
    let (executor, x) = (executor(embedded()), floats([1, WIDTH], &wave(WIDTH)));
    let partition = model.partition(&Strategy::parts(2)).unwrap().on(["onnx"]);
    let mut graph = Graph::builder("twice");
    let input = graph.input("x", Spec::f32());
    let once = partition.add_to(&mut graph, "first/", &[input]).unwrap();
    let twice = partition.add_to(&mut graph, "second/", &once).unwrap();
    graph.output("y", twice[0]);

    let whole = model.graph("onnx").unwrap();
    let expected = outputs(&executor, &whole, &outputs(&executor, &whole, &x).await[0]).await;
    assert_close(&outputs(&executor, &graph.build().unwrap(), &x).await[0], &expected[0]);
}

#[test]
fn a_cut_that_cannot_be_made_names_the_file_and_the_cause() {
    let (_folder, model) = read(&perceptron(2));
    let nothing: [(_, &dyn Support); 1] = [("npu", &|kind: &str| kind != "Add")];
    for (strategy, cause) in [
        (Strategy::parts(0), "into 0 parts"),
        (Strategy::parts(7), "into 7 parts: it has 6 operators"),
        (Strategy::parts(1).memory_limit(LAYER_BYTES), "it needs 2 parts of at most 16640 bytes"),
        (Strategy::fit(1000), "needs 16384 bytes of weights in one part, over the limit of 1000"),
        (Strategy::at(["p1"]).memory_limit(LAYER_BYTES), "part1 has 16896 bytes of weights"),
        (Strategy::at(["absent"]), r#"no tensor "absent""#),
        (Strategy::at(["w1"]), r#"no tensor "w1""#),
        (Strategy::at(["h2"]), "nothing is left after"),
        (Strategy::by_support(nothing), "no device runs Add"),
    ] {
        let error = model.partition(&strategy).unwrap_err().to_string();
        assert!(error.contains("model.onnx: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_value_of_unknown_type_is_never_cut() {
    let model = unary("Neg", Spec::f32(), Spec::f32())
        .operator("vendor.Mystery", ["y"], "opaque")
        .operator("vendor.Mystery", ["opaque"], "z")
        .output("z", Spec::f32());
    let (_folder, model) = read(&model);
    assert_eq!(cut(&model, Strategy::parts(2)), ["x", "y"]);
    for (strategy, cause) in [
        (Strategy::parts(3), "cross values of unknown type"),
        (Strategy::at(["opaque"]), r#""opaque", which is not a tensor of a known type"#),
    ] {
        let error = model.partition(&strategy).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_convolutional_network_without_declared_intermediates_is_cut_anywhere() {
    let model = ModelBuilder::new()
        .input("x", Spec::f32().dim("batch").dim(2).dim(8).dim(8))
        .weight("k1", [4, 2, 3, 3], &wave(72))
        .weight("k2", [4, 4, 3, 3], &wave(144))
        .weight("ones", [4], &[1.0; 4])
        .weight("head", [4, 3], &wave(12))
        .operator("Conv", ["x", "k1"], "c1")
        .ints("pads", &[1; 4])
        .operator("BatchNormalization", ["c1", "ones", "ones", "ones", "ones"], "n1")
        .operator("MaxPool", ["n1"], "m1")
        .ints("kernel_shape", &[2, 2])
        .operator("Conv", ["m1", "k2"], "c2")
        .ints("pads", &[1; 4])
        .operator("Add", ["c2", "m1"], "skip")
        .operator("GlobalAveragePool", ["skip"], "pooled")
        .operator("Flatten", ["pooled"], "flat")
        .operator("Gemm", ["flat", "head"], "scores")
        .operator("ArgMax", ["scores"], "class")
        .int("axis", 1)
        .operator("Cast", ["class"], "label")
        .int("to", 6)
        .output("scores", Spec::f32().dim("batch").dim(3))
        .output("label", Spec::i32());
    assert_every_cut_agrees(model, floats([2, 2, 8, 8], &wave(256)), 10).await;
}

#[tokio::test]
async fn values_and_weights_that_a_subgraph_captures_cross_the_cut() {
    let branch = |operator, other| {
        ModelBuilder::new()
            .operator(operator, ["early", other], operator)
            .output(operator, Spec::f32())
    };
    let model = ModelBuilder::new()
        .input("x", Spec::f32().dim(1))
        .weight("w", [1], &[10.0])
        .operator("Neg", ["x"], "early")
        .operator("Less", ["early", "x"], "is_positive")
        .operator("If", ["is_positive"], "chosen")
        .subgraph("then_branch", branch("Mul", "w"))
        .subgraph("else_branch", branch("Sub", "x"))
        .operator("Neg", ["chosen"], "y")
        .output("y", Spec::f32());
    for (x, y) in [(2.0_f32, 20.0_f32), (-2.0, -4.0)] {
        assert_eq!(assert_every_cut_agrees(model.clone(), [x].into(), 4).await, [[y].into()]);
    }
}

#[tokio::test]
async fn local_functions_are_cut_inside_though_their_names_clash_with_the_models() {
    let cube = ModelBuilder::new()
        .input("y", Spec::f32())
        .operator("Mul", ["y", "y"], "t")
        .operator("Mul", ["t", "y"], "x")
        .output("x", Spec::f32());
    let model = ModelBuilder::new()
        .function("Cube", cube)
        .input("x", Spec::f32())
        .operator("local.Cube", ["x"], "t")
        .operator("local.Cube", ["t"], "y")
        .output("y", Spec::f32());
    assert_eq!(assert_every_cut_agrees(model, [2.0_f32].into(), 4).await, [[512.0_f32].into()]);
}

#[tokio::test]
async fn weights_are_shared_and_an_output_may_be_an_intermediate_an_input_or_a_constant() {
    let model = ModelBuilder::new()
        .input("x", Spec::f32())
        .weight("w", [1], &[3.0])
        .operator("Neg", ["w"], "constant")
        .operator("Mul", ["x", "constant"], "t")
        .operator("Add", ["t", "w"], "u")
        .operator("Mul", ["u", "constant"], "y");
    let model = ["y", "t", "x", "constant", "w"]
        .iter()
        .fold(model, |all, name| all.output(name, Spec::f32()));
    let expected = [9.0_f32, -6.0, 2.0, -3.0, 3.0].map(|value| Tensor::from([value]));
    assert_eq!(assert_every_cut_agrees(model, [2.0_f32].into(), 3).await, expected);
}

#[tokio::test]
async fn a_random_value_is_drawn_once_for_all_the_parts_that_read_it() {
    let model = ModelBuilder::new()
        .input("x", Spec::f32())
        .operator("RandomUniform", [], "noise")
        .ints("shape", &[1])
        .operator("Add", ["x", "noise"], "t")
        .operator("Sub", ["t", "noise"], "y")
        .output("y", Spec::f32());
    let (_folder, model) = read(&model);
    assert_eq!(cut(&model, Strategy::at(["t"])), ["x", "t noise"]);
    assert_eq!(Embedded::new().refusals(&model), [None, None, None]);
}

#[test]
fn the_shape_of_an_expansion_as_pytorch_writes_it_is_followed() {
    let model = ModelBuilder::new()
        .input("x", Spec::f32().dim("batch").dim(3))
        .int_weight("wanted", [3], &[5, -1, -1])
        .int_weight("flat", [1], &[-1])
        .int_weight("ones", [3], &[1; 3])
        .operator("Reshape", ["wanted", "flat"], "shape")
        .operator("Equal", ["shape", "flat"], "is_kept")
        .operator("Where", ["is_kept", "ones", "shape"], "target")
        .operator("Expand", ["x", "target"], "wide")
        .operator("Relu", ["wide"], "y")
        .output("y", Spec::f32());
    let (_folder, model) = read(&model);
    let partition = model.partition(&Strategy::at(["wide"])).unwrap();
    let cut = &partition.parts()[1].model.signature().inputs()[0];
    assert_eq!(cut.ty().to_string(), "f32[5, ?, 3]");
}

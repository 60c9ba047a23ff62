//! Random small models, cut at random, equal the whole.

use fanin::{Device, Spec};
use fanin_onnx::Strategy;
use fanin_onnx::test::ModelBuilder;
use rand::prelude::*;

use crate::support::*;

/// A model whose values `v0`, `v1` and so on are 4 by 4 floats, and the names of those.
fn random_model(random: &mut StdRng) -> (ModelBuilder, Vec<String>) {
    let square = || Spec::f32().shape([4, 4]);
    let mut model = ModelBuilder::new().input("x", square()).weight("w", [4, 4], &wave(16));
    let mut values = vec!["x".to_owned()];
    for number in 0..random.random_range(2..12) {
        let [a, b] = [(); 2].map(|()| values.choose(random).unwrap().clone());
        let [out, step, other] = ["v", "step", "other"].map(|name| format!("{name}{number}"));
        let branch = |operator, output: &str| {
            ModelBuilder::new().operator(operator, [&b, "w"], output).output(output, square())
        };
        model = match random.random_range(0..9) {
            0 => model.operator("MatMul", [&a, "w"], &step).operator("Tanh", [&step], &out),
            1 => model.operator("Add", [&a, &b], &out),
            2 => model.operator("Transpose", [&a], &out),
            3 => model.operator("Softmax", [&a], &out),
            4 => model.operator("Sigmoid", [&a], &step).operator("Mul", [&step, &b], &out),
            5 => model.operator("Shape", [&a], &step).operator("Reshape", [&b, &step], &out),
            6 => model.operator("Neg", ["w"], &step).operator("Max", [&a, &step], &out),
            7 => model.operator("Less", ["x", "w"], &step).operator("Where", [&step, &a, &b], &out),
            _ => model
                .operator("Size", [&a], &step)
                .operator("Cast", [&step], &other)
                .int("to", 9)
                .operator("If", [&other], &out)
                .subgraph("then_branch", branch("Sub", &format!("then{number}")))
                .subgraph("else_branch", branch("Add", &format!("else{number}"))),
        };
        values.push(out);
    }
    let last = values.pop().unwrap();
    values.remove(0);
    let outputs = values.iter().filter(|_| random.random_bool(0.3)).chain([&last]);
    (outputs.fold(model, |model, name| model.output(name, square())), values)
}

pub async fn assert_random_cuts_agree(device: impl Device) {
    let executor = executor(device);
    for seed in 0..100 {
        let mut random = StdRng::seed_from_u64(seed);
        let (model, values) = random_model(&mut random);
        let ((_folder, model), x) = (read(&model), floats([4, 4], &wave(32)[16..]));
        let whole = outputs(&executor, &model.graph("onnx").unwrap(), &x).await;

        let operators = model.partition(&Strategy::parts(1)).unwrap().parts()[0].operators;
        let named = values.iter().filter(|_| random.random_bool(0.5)).collect::<Vec<_>>();
        let count = random.random_range(1..=operators.div_ceil(2));
        for strategy in [Strategy::at(named), Strategy::parts(count)] {
            println!("seed {seed}");
            let partition = match model.partition(&strategy) {
                Ok(partition) => partition.on(["onnx"]),
                // No output needs the named value, so the model does not compute it.
                Err(error) if error.to_string().contains("computes no tensor") => continue,
                Err(error) => panic!("{error}"),
            };
            let got = outputs(&executor, &partition.graph().unwrap(), &x).await;
            assert_eq!(got.len(), whole.len());
            got.iter().zip(&whole).for_each(|(got, whole)| assert_close(got, whole));
        }
    }
}

#[tokio::test]
async fn on_the_embedded_device() {
    assert_random_cuts_agree(embedded()).await;
}

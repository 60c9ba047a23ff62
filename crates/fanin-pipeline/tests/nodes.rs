//! Steps, conditions, batching, retries and extensions in pipeline files.

use fanin::test::MockDevice;
use fanin::{Call, Error, ErrorKind, Executor, Plan, Program, Request, Tensor};
use fanin_pipeline::Registry;
use futures::future::join_all;

/// Format 1 with the keys of nodes. It must always open as it stands.
const FORMAT_1: &str = r#"format = 1
refuse_early = false
limits = { running = 8, queued = 0 }

[outputs]
best = "best.indices"
probabilities = "probabilities"

[nodes.best]
step = "top-k"
k = 2
inputs = "probabilities"

[nodes.probabilities]
step = "softmax"
inputs = ["either"]
after = "scores"

[nodes.either]
step = "first-present"
inputs = ["flipped", "model.out"]

[nodes.flipped]
step = "scale"
factor = -1
when = "flip"
inputs = ["model"]

[nodes.model]
step = "mocked"
device = "first"
fallback = "second"
inputs = { rows = "scores" }
signature.inputs.rows = { type = "f32", shape = ["batch", "width"] }
signature.outputs.out = { type = "f32", shape = ["batch", "width"] }
retry = { attempts = 2, first_pause = "1ms", longest_pause = "2ms" }
attempt_timeout = "1m"
batch = { rows = 4, wait = "1s", pad = ["width"], max_padding = 4, pad_with.rows = -9, isolate = true }

[inputs]
scores = { type = "f32" }
flip = { type = "bool", optional = true }

[devices]
first = { kind = "mock", index = 0 }
second = { kind = "mock", index = 1 }
"#;

async fn load(text: &str, mocks: &[MockDevice; 2]) -> anyhow::Result<(Executor, Plan)> {
    let mocks = mocks.clone();
    let registry = Registry::new()
        .device("mock", move |settings| Ok(mocks[settings.require::<usize>("index")?].clone()))
        .step("mocked", |_| Ok(Program::new("anything", ())))
        .step("scale", |settings| {
            let factor: f32 = settings.require("factor")?;
            anyhow::ensure!(factor != 0.0, "a factor of zero loses everything");
            Ok(Program::task(async move |mut call: Call| {
                let mut x = call.take_input(0)?.into_mut()?;
                x.as_mut_slice::<f32>()?.iter_mut().for_each(|x| *x *= factor);
                Ok(x)
            }))
        });
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("p.toml"), text)?;
    registry.read(folder.path().join("p.toml")).await?.load().await
}

fn scores(row: &[f32]) -> Request {
    Request::new().input("scores", Tensor::new([1, row.len()], row.to_vec()).unwrap())
}

#[tokio::test(start_paused = true)]
async fn every_key_of_a_node_has_its_effect() {
    let mocks = [MockDevice::new(), MockDevice::new()];
    let (_executor, plan) = load(FORMAT_1, &mocks).await.unwrap();
    let requests = [scores(&[1.0, 3.0, 2.0]).input("flip", [true]), scores(&[1.0, 2.0])];
    let results = join_all(requests.map(|request| plan.run(request))).await;
    let best = |result: &fanin::Result<fanin::Outputs>| {
        result.as_ref().unwrap().tensor("best").unwrap().as_slice::<i64>().unwrap().to_vec()
    };
    assert_eq!(results.iter().map(best).collect::<Vec<_>>(), [[0, 2], [1, 0]]);
    let batch = mocks[0].calls()[0].inputs[0].get::<Tensor>().unwrap().clone();
    assert_eq!(batch.as_slice::<f32>().unwrap(), [1.0, 3.0, 2.0, 1.0, 2.0, -9.0]);

    mocks[0]
        .node("model")
        .reply(|_| Err::<Tensor, _>(Error::new(ErrorKind::Unavailable, "later").into()));
    assert_eq!(best(&plan.run(scores(&[2.0, 1.0])).await), [0, 1]);
    assert_eq!(mocks[1].calls().len(), 1);
    let runs: Vec<_> = (0..9).map(|_| plan.run(scores(&[1.0, 2.0]))).collect();
    assert_eq!(join_all(runs).await[8].as_ref().unwrap_err().kind(), ErrorKind::Overloaded);
}

#[tokio::test]
async fn a_mistake_is_named_with_its_line() {
    for (right, wrong, message) in [
        ("[outputs]", "[output]", r#":5: there is no key "output"; did you mean "outputs"?"#),
        ("running = 8", "running = 0", ":3: `limits`: `running` must be at least 1"),
        ("best.indices", "best", r#":6: node "best" has several outputs: ["best.values", "#),
        ("best = \"best", "scores = \"best", r#":6: output "scores" needs a name that no other"#),
        ("k = 2", "k = 'two'", r#":11: node "best": `k`: invalid type: string "two""#),
        ("k = 2", "k = 2\nmodel = 'm.onnx'", r#":12: node "best": there is no key "model""#),
        ("first = {", "blocking = {", r#":45: device "blocking": a built-in device has that name"#),
        ("k = 2\n", "", r#":9: node "best": `k` is missing"#),
        (
            "step = \"top",
            "stap = \"top",
            r#":10: node "best": there is no key "stap"; did you mean "step"?"#,
        ),
        (
            "softmax",
            "normalise",
            r#":15: node "probabilities": there is no step "normalise"; did you mean "normalize"?"#,
        ),
        (
            "[\"either\"]",
            "[\"either\", \"flip\"]",
            r#":16: node "probabilities": it is given 2 inputs, and has only ["scores"]"#,
        ),
        (
            "[\"either\"]",
            "[\"flip\"]",
            r#":16: node "probabilities": input "scores": expected f32[..], but "flip" is bool"#,
        ),
        (
            "after = \"scores\"",
            "after = \"best.values\"",
            r#"cycle: "best" reads "probabilities" reads "best""#,
        ),
        ("factor = -1", "factor = 0", r#":23: node "flipped": a factor of zero loses everything"#),
        ("factor = -1", "factor = 1\nextra = 1", r#":26: node "flipped": there is no key "extra""#),
        (
            "when = \"flip\"",
            "when = \"scores\"",
            r#":26: node "flipped": condition: expected bool"#,
        ),
        ("\"1m\"", "60", r#":37: node "model": `attempt_timeout`: expected a time with its unit"#),
        (
            "wait =",
            "wiat =",
            r#":38: node "model": `batch`: there is no key "wiat"; did you mean "wait"?"#,
        ),
        ("[\"width\"], max", "[\"depth\"], max", r#":29: node "model": "#),
        (
            "\"mock\", index = 0",
            "\"moc\", index = 0",
            r#":45: device "first": there is no kind "moc"; did you mean "mock"?"#,
        ),
        (
            "step = \"mocked\"",
            "model = \"hf:a/../../b\"",
            r#":30: node "model": expected hf:OWNER/REPO/FILE"#,
        ),
    ] {
        let mocks = [MockDevice::new(), MockDevice::new()];
        let error =
            load(&FORMAT_1.replacen(right, wrong, 1), &mocks).await.unwrap_err().to_string();
        assert!(error.contains("p.toml:") && error.contains(message), "{wrong}: {error}");
    }
}

#[tokio::test]
async fn steps_along_the_last_axis_keep_a_known_shape() {
    let text = FORMAT_1.replace("[\"either\"]", "[\"model\"]");
    let (_executor, plan) = load(&text, &[MockDevice::new(), MockDevice::new()]).await.unwrap();
    let types: Vec<_> =
        plan.graph().outline().outputs.iter().map(|port| port.ty().to_string()).collect();
    assert_eq!(types, ["i64[batch, 2]", "f32[batch, width]"]);
}

#[tokio::test(start_paused = true)]
async fn padding_may_be_any_number_that_the_input_holds() {
    let mocks = [MockDevice::new(), MockDevice::new()];
    let text = r#"format = 1
inputs.x = {}
outputs.y = "model"
devices.only = { kind = "mock", index = 0 }
[nodes.model]
step = "mocked"
inputs = ["x"]
signature.inputs.x = { type = "i64", shape = ["batch", "width"] }
signature.outputs.y = { type = "i64", shape = ["batch", "width"] }
batch = { rows = 2, wait = "1s", pad = "width", max_padding = 1, pad_with.x = 9223372036854775807 }
"#;
    let (_executor, plan) = load(text, &mocks).await.unwrap();
    let ones =
        |width| Request::new().input("x", Tensor::new([1, width], vec![1_i64; width]).unwrap());
    join_all([1, 2].map(|width| plan.run(ones(width)))).await;
    let batch = mocks[0].calls()[0].inputs[0].get::<Tensor>().unwrap().clone();
    assert_eq!(batch.as_slice::<i64>().unwrap(), [1, 1, 1, i64::MAX]);

    let error = load(&text.replace("i64", "i32"), &mocks).await.unwrap_err();
    assert!(error.to_string().contains("that can hold 9223372036854775807"), "{error}");
    let padded = |number| text.replace("i64", "f32").replace("9223372036854775807", number);
    load(&padded("-inf"), &mocks).await.unwrap();
    let error = load(&padded("-1e39"), &mocks).await.unwrap_err();
    assert!(error.to_string().contains("that can hold -1"), "{error}");
}

#[tokio::test]
async fn a_models_declared_shapes_refuse_neither_a_later_step_nor_its_written_parts() {
    use fanin_onnx::{Model, Strategy, test::ModelBuilder};

    let row = |name| fanin::Spec::f32().dim("batch").dim(name);
    let model = ModelBuilder::new().input("a", row("n")).input("b", row("n"));
    let model = model.operator("Concat", ["a", "b"], "both").int("axis", 1);
    let model = model.operator("Neg", ["both"], "y").output("y", fanin::Spec::f32().shape([1, 4]));
    let folder = tempfile::tempdir().unwrap();
    let (path, file) = (folder.path().join("m.onnx"), folder.path().join("p.toml"));
    std::fs::write(&path, model.to_bytes()).unwrap();
    let text = r#"format = 1
        inputs = { a = { type = "f32" }, b = { type = "f32" } }
        nodes.model = { model = "m.onnx", inputs = ["a", "b"] }
        nodes.chances = { step = "softmax", inputs = ["model"] }
        outputs.y = "chances"
    "#;
    std::fs::write(&file, text).unwrap();
    let halves = Model::read(&path).unwrap().partition(&Strategy::parts(2)).unwrap().on(["cpu"]);
    let engines = [("cpu", fanin_pipeline::Engine::Embedded)];
    let written = fanin_pipeline::write_partition(&halves, &engines, folder.path().join("parts"));

    for file in [file, written.unwrap()] {
        let (_executor, plan) = fanin_pipeline::load(file).await.unwrap();
        let zeros = |n| fanin::Tensor::new([2, n], vec![0.0_f32; 2 * n]).unwrap();
        let request = fanin::Request::new().input("a", zeros(0)).input("b", zeros(3));
        assert_eq!(plan.run(request).await.unwrap().tensor("y").unwrap().shape(), [2, 3]);
    }
}

#[tokio::test]
async fn a_list_of_inputs_that_are_named_like_each_others_ports_is_refused() {
    let file = |inputs: &str| {
        format!(
            r#"format = 1
inputs = {{ mask = {{}}, types = {{}} }}
outputs.score = "model"
devices.only = {{ kind = "mock", index = 0 }}

[nodes.model]
step = "mocked"
device = "only"
inputs = {inputs}
signature.inputs = {{ mask = {{}}, types = {{}} }}
signature.outputs.score = {{}}
"#
        )
    };
    let mocks = Default::default();
    let error = format!("{:#}", load(&file(r#"["types", "mask"]"#), &mocks).await.unwrap_err());
    assert!(error.contains(r#"wires "types" to "mask", and "mask" to "types""#), "{error}");
    assert!(error.contains("with a table as `inputs`"), "{error}");
    for right in [r#"["mask", "types"]"#, r#"{ mask = "types", types = "mask" }"#] {
        load(&file(right), &mocks).await.unwrap();
    }
}

/// The keys that format 2 has added. It must always open as it stands.
const FORMAT_2: &str = r#"format = 2
limits.bytes = "64MiB"
tenants.small = { weight = 2, running = 1, queued = 0 }
other_tenants.queued = 100

[inputs]
scores = { type = "f32" }
bias = { type = "f32" }

[devices]
first = { kind = "mock", index = 0 }
second = { kind = "mock", index = 1 }

[nodes.model]
step = "mocked"
device = "first"
inputs = ["scores", "bias"]
signature.inputs.row = { type = "f32", shape = [1, "width"] }
signature.inputs.bias = { type = "f32" }
signature.outputs.row = { type = "f32", shape = [1, "width"] }
map = { concurrency = 2, share = "bias" }
cache = { size = "1MiB", ttl = "1m", across_tenants = true }
give_up_before = "10ms"

[nodes.backup]
step = "mocked"
device = "second"
inputs = ["scores"]
hedge = { after = "1h", budget = 0.5 }
batch = { rows = 4, max_size = 100, pad_side = "left" }
optional = true

[nodes.either]
step = "first-ok"
inputs = ["model", "backup"]

[outputs]
y = "either"
"#;

#[tokio::test(start_paused = true)]
async fn format_2_maps_caches_races_and_does_without() {
    use std::time::Duration;

    let mocks = [MockDevice::new(), MockDevice::new()];
    let (_executor, plan) = load(FORMAT_2, &mocks).await.unwrap();
    let rows = Tensor::new([3, 1], vec![1.0_f32, 1.0, 2.0]).unwrap();
    let request =
        || Request::new().input("scores", rows.clone()).input("bias", [0.0_f32; 5]).tenant("small");
    mocks[1].node("backup").delay(Duration::from_secs(1));

    let (first, second) = tokio::join!(plan.run(request()), plan.run(request()));
    assert_eq!(
        (first.unwrap().tensor("y").unwrap(), second.unwrap_err().kind()),
        (&rows, ErrorKind::Overloaded)
    );
    assert_eq!(mocks[0].calls().len(), 2);

    mocks[0].node("each row").fail_next("no");
    let outputs = plan
        .run(Request::new().input("scores", rows.clone()).input("bias", [1.0_f32]))
        .await
        .unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &rows);
    assert_eq!(outputs.failures()[0].to_string(), r#"node "model" > "each row": item 0: no"#);

    for (right, wrong, message) in [
        ("format = 2", "format = 1", r#":21: node "model": `map` needs `format = 2`"#),
        ("format = 2", "format = 3", "this fanin reads up to format 2"),
        (
            "share = \"bias\"",
            "share = \"bais\"",
            r#"`map`: there is no input "bais"; did you mean "bias"?"#,
        ),
        (
            "share = \"bias\"",
            "share = [\"bias\", \"row\"]",
            "it has no input to take the rows from",
        ),
        ("size = \"1MiB\", ", "", "`cache`: `size` is missing"),
        ("budget = 0.5", "budget = 5.0", "`budget` must be above 0 and at most 1"),
        ("weight = 2", "weight = 0", r#"tenant "small": `weight` must be at least 1"#),
    ] {
        let error =
            load(&FORMAT_2.replacen(right, wrong, 1), &mocks).await.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[tokio::test]
async fn in_format_1_a_registered_step_keeps_the_keys_that_format_2_has_taken() {
    let registry = Registry::new().step("own", |settings| {
        let cache: f32 = settings.require("cache")?;
        Ok(Program::task(async move |_| Ok(Tensor::from([cache]))))
    });
    let folder = tempfile::tempdir().unwrap();
    let text = "format = 1\nnodes.a = { step = \"own\", cache = 3 }\noutputs.y = \"a\"";
    std::fs::write(folder.path().join("p.toml"), text).unwrap();
    let (_executor, plan) =
        registry.read(folder.path().join("p.toml")).await.unwrap().load().await.unwrap();
    assert_eq!(plan.run(Request::new()).await.unwrap().slice::<f32>("y").unwrap(), [3.0]);
}

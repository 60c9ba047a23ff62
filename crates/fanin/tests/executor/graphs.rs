//! Mistakes in a graph are found when it is built or loaded.

use fanin::test::MockDevice;
use fanin::{
    Call, ErrorKind, Executor, Graph, GraphBuilder, Program, Request, Signature, Spec, Tensor,
    Value,
};

use crate::support::*;

type Mistake = fn(&mut GraphBuilder, Value);

fn with_x(mistake: Mistake) -> fanin::Result<Graph> {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::f32().dim("n"));
    mistake(&mut graph, x);
    graph.build()
}

fn foreign() -> Value {
    Graph::builder("other").input("x", Spec::f32())
}

/// Takes `a` and `b`; returns `a - b` and `a`.
fn subtract() -> Program {
    let vector = || Spec::f32().dim("k");
    let signature = Signature::new().input("a", vector()).input("b", vector());
    let subtract = async |call: Call| {
        let (a, b) = (call.input(0)?.as_slice::<f32>()?[0], call.input(1)?.as_slice::<f32>()?[0]);
        Ok([Tensor::from([a - b]), Tensor::from([a])])
    };
    Program::task(subtract)
        .with_signature(signature.output("difference", vector()).output("first", vector()))
}

fn returning([first, second]: [&str; 2]) -> Program {
    subtract()
        .with_signature(Signature::new().output(first, Spec::any()).output(second, Spec::any()))
}

#[test]
fn the_builder_reports_its_first_mistake() {
    let mistakes: [(Mistake, &str); 13] = [
        (|g, _| _ = g.input("", Spec::f32()), "an input has an empty name"),
        (|g, _| _ = g.constant("", 1), "a constant has an empty name"),
        (|g, _| _ = mocked(g, "").output(), "a node has an empty name"),
        (|g, x| g.output("", x), "an output has an empty name"),
        (|g, _| _ = mocked(g, "a").outputs([""]), r#"node "a": an output has an empty name"#),
        (|g, _| _ = mocked(g, "x").output(), r#"two values are named "x""#),
        (|g, _| _ = mocked(g, "a").outputs(["p", "p"]), r#"two values are named "a.p""#),
        (
            |g, _| _ = ["p", "q"].map(|port| mocked(g, "a").outputs([port])),
            r#"two nodes are named "a""#,
        ),
        (|g, x| _ = [(); 2].map(|()| g.output("y", x)), r#"two outputs are named "y""#),
        (|g, _| g.output("y", foreign()), r#"output "y" is a value of another graph"#),
        (
            |g, x| _ = mocked(g, "a").inputs([x, foreign()]).output(),
            r#"node "a": input 1 comes from another graph"#,
        ),
        (
            |g, _| _ = mocked(g, "a").after(foreign()).output(),
            r#"node "a": a value that it waits for comes from another graph"#,
        ),
        (
            |g, x| _ = mocked(g, "a").input(x).named_input("b", x).output(),
            r#"node "a": some inputs are wired by name and some by position"#,
        ),
    ];
    for (mistake, message) in mistakes {
        assert_error(with_x(mistake), ErrorKind::InvalidGraph, message);
    }
    assert_error(Graph::builder("").build(), ErrorKind::InvalidGraph, "the graph's name is empty");
}

#[tokio::test]
async fn loading_checks_the_wiring_against_the_signature() {
    let mistakes: [(Mistake, &str); 11] = [
        (
            |g, _| _ = g.node("n", returning(["o", "o"])).done(),
            r#"the kernel has two outputs named "o""#,
        ),
        (
            |g, _| _ = g.node("n", returning(["o", ""])).done(),
            "the kernel has an output with an empty name",
        ),
        (
            |g, x| _ = g.node("n", subtract()).input(x).done(),
            r#"expected 2 inputs ("a", "b"), got 1"#,
        ),
        (
            |g, x| _ = g.node("n", subtract()).named_input("a", x).done(),
            r#"input "b" is not wired"#,
        ),
        (
            |g, x| _ = g.node("n", subtract()).named_input("c", x).done(),
            r#"the kernel has no input "c" (inputs: "a", "b")"#,
        ),
        (
            |g, x| _ = g.node("n", subtract()).named_input("a", x).named_input("a", x).done(),
            r#"input "a" is wired twice"#,
        ),
        (
            |g, x| _ = g.node("n", subtract()).inputs([x, x]).outputs(["sum"]),
            r#"the kernel has no output "sum" (outputs: "difference", "first")"#,
        ),
        (
            |g, x| _ = g.node("n", subtract()).inputs([x, x]).output(),
            r#"expected a kernel with 1 output, got one with 2 ("difference", "first"); choose with `outputs`"#,
        ),
        (
            |g, x| {
                let ids = g.constant("ids", Tensor::from([1_i64]));
                _ = g.node("n", subtract()).inputs([x, ids]).done();
            },
            r#"input "b": expected f32[k], but "ids" is i64[1]"#,
        ),
        (
            |g, x| {
                let count = g.input_value::<u32>("count");
                _ = g.node("n", subtract()).input(x).input(count).done();
            },
            r#"input "b": expected f32[k], but "count" is a Rust value of type u32"#,
        ),
        (
            |g, x| _ = mocked(g, "n").named_input("a", x).done(),
            "inputs are wired by name, but the kernel has no signature",
        ),
    ];
    let executor = Executor::builder().device("mock", MockDevice::new()).build().unwrap();
    for (mistake, message) in mistakes {
        let loaded = executor.load(&with_x(mistake).unwrap()).await;
        assert_error(loaded, ErrorKind::InvalidGraph, &format!("node \"n\": {message}"));
    }
}

#[tokio::test]
async fn names_pick_a_kernels_ports_in_any_order() {
    let graph = from_x_to_y(|graph, x| {
        let ten = graph.constant("ten", Tensor::from([10.0_f32]));
        let node = graph.node("subtract", subtract()).named_input("b", x).named_input("a", ten);
        let [_, difference] = node.outputs(["first", "difference"]);
        difference
    });
    let rig = Rig::new(&graph).await;
    assert_eq!(y(rig.plan.run(x(3.0)).await), 7.0);
    let outputs = rig.plan.run(x(3.0).output("subtract.first")).await.unwrap();
    assert_eq!(number(&outputs, "subtract.first"), 10.0);
}

#[tokio::test]
async fn a_missing_device_fails_the_load_before_anything_is_loaded() {
    let rig = Rig::new(&chain(&["a"])).await;
    let misplaced: Mistake = |g, x| {
        _ = mocked(g, "first").input(x).output();
        _ = mocked(g, "second").on("gpu").output();
    };
    rig.mock.node("first").fail_next_load("must not be reached");
    let devices = r#"(devices: "async", "blocking", "mock")"#;
    assert_error(
        rig.executor.load(&with_x(misplaced).unwrap()).await,
        ErrorKind::UnknownDevice,
        &format!(r#"node "second": there is no device "gpu" {devices}"#),
    );
    let unplaced = with_x(|g, _| _ = g.node("n", Program::new("model", ())).output()).unwrap();
    assert_error(
        rig.executor.load(&unplaced).await,
        ErrorKind::UnknownDevice,
        &format!(r#"node "n": no device was chosen with `on` {devices}"#),
    );
    rig.assert_healthy().await;
}

#[tokio::test]
async fn a_failed_load_drops_what_it_had_loaded() {
    let rig = Rig::new(&chain(&[])).await;
    rig.mock.node("b").fail_next_load("no memory");
    assert_error(
        rig.executor.load(&chain(&["a", "b"])).await,
        ErrorKind::LoadFailed,
        r#"node "b": no memory"#,
    );
    assert_eq!(rig.mock.loaded_kernels(), 0);

    let not_a_closure = with_x(|g, _| _ = mocked(g, "n").on("async").output()).unwrap();
    let message = r#"node "n": device "async" runs closures, not anything"#;
    assert_error(rig.executor.load(&not_a_closure).await, ErrorKind::LoadFailed, message);
}

#[tokio::test]
async fn a_handle_can_be_looked_up_once_by_name() {
    let rig = Rig::new(&chain(&["a"])).await;
    let graph = rig.plan.graph();
    let (x, y) = (graph.handle("x").unwrap(), graph.handle("y").unwrap());
    let outputs = rig.plan.run(Request::new().input(x, [4.0_f32])).await.unwrap();
    assert_eq!(outputs.tensor(y).unwrap(), &Tensor::from([4.0_f32]));
    assert_error(
        graph.handle::<u8>("x"),
        ErrorKind::InvalidInput,
        r#""x" is f32[n], not a Rust value of type u8"#,
    );
}

#[test]
fn a_typed_closure_cannot_return_a_writable_tensor_or_gain_an_input() {
    assert_error(
        with_x(|graph, x| _ = graph.blocking("a", x, |x: Tensor, _| Ok(x.into_mut()?))),
        ErrorKind::InvalidGraph,
        r#"node "a": it returns a `TensorMut`: `freeze` it to return a tensor"#,
    );
    assert_error(
        with_x(|graph, x| {
            let inputs = fanin::Inputs::with(x, move |node| node.input(x));
            _ = graph.blocking("a", inputs, |x: Tensor, _| Ok(x));
        }),
        ErrorKind::InvalidGraph,
        r#"node "a": `with` cannot add an input: put it among the closure's inputs"#,
    );
}

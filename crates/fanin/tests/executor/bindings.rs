//! Every request is checked, and none depends on an earlier one.

use fanin::{ErrorKind, Graph, Request, Spec, Tensor, TensorMut};

use crate::support::*;

/// Returns `a` as `first` and `b` as `second`.
fn pair() -> Graph {
    let mut graph = Graph::builder("pair");
    let a = graph.input("a", Spec::f32().dim("n"));
    let b = graph.input("b", Spec::f32().dim("n"));
    graph.input_value::<u32>("spare");
    graph.constant("fixed", Tensor::from([0.0_f32]));
    let [first, second] = mocked(&mut graph, "both").inputs([a, b]).outputs(["p", "q"]);
    graph.output("first", first);
    graph.output("second", second);
    graph.build().unwrap()
}

fn both(a: f32, b: f32) -> Request {
    Request::new().input("a", [a]).input("b", [b])
}

#[tokio::test]
async fn bad_bindings_are_refused_before_any_node_starts() {
    let rig = Rig::new(&pair()).await;
    let a = || Request::new().input("a", [1.0_f32]);
    let foreign = Graph::builder("other").input("b", Spec::f32());
    let unknown =
        r#"graph "pair" has no value "c" (inputs: "a", "b", "spare"; outputs: "first", "second")"#;
    let buffer = || TensorMut::from(vec![0.0_f32]);
    let mistakes = [
        (Request::new(), r#"inputs "a", "b" are missing"#),
        (a(), r#"input "b" is missing: expected f32[n]"#),
        (both(1.0, 2.0).input("c", [1.0_f32]), unknown),
        (both(1.0, 2.0).output("c"), unknown),
        (both(1.0, 2.0).output_into("c", buffer()), unknown),
        (a().input("b", [1_i64]), r#"input "b": expected f32[n], got i64[1]"#),
        (a().input("b", Tensor::scalar(1.0_f32)), r#"input "b": expected f32[n], got f32[]"#),
        (
            a().input("b", [1.0_f32, 2.0]),
            r#"input "b": expected f32[n] with n = 1 as in "a", got f32[2]"#,
        ),
        (a().value("b", 1_u8), r#"input "b": expected f32[n], got a Rust value of type u8"#),
        (
            both(1.0, 2.0).value("spare", 1_i32),
            r#"input "spare": expected a Rust value of type u32, got a Rust value of type i32"#,
        ),
        (
            a().supply_value("first", 1_u8),
            r#"value "both.p": expected tensor[..], got a Rust value of type u8"#,
        ),
        (
            a().input(foreign, [1.0_f32]),
            r#"binding 1 (f32[1]) is a value of another graph than "pair""#,
        ),
        (
            both(1.0, 2.0).output(foreign),
            r#"requested output 0 is a value of another graph than "pair""#,
        ),
        (both(1.0, 2.0).input("a", [1.0_f32]), r#""a" is bound twice"#),
        (both(1.0, 2.0).input("fixed", [1.0_f32]), r#""fixed" is a constant, bound at load"#),
        (
            both(1.0, 2.0).output_into("first", buffer()).output_into("both.p", buffer()),
            r#""both.p" is given two buffers"#,
        ),
        (
            both(1.0, 2.0).output_into("spare", buffer()),
            r#"the buffer for "spare" holds f32, but the value is a Rust value of type u32"#,
        ),
    ];
    for (request, message) in mistakes {
        let refused = rig.plan.run(request.id(3)).await;
        assert_eq!(refused.as_ref().unwrap_err().run_id(), Some(3.into()));
        assert_error(refused, ErrorKind::InvalidInput, message);
    }
    assert!(rig.mock.calls().is_empty());
    assert_eq!(number(&rig.plan.run(both(1.0, 2.0)).await.unwrap(), "second"), 2.0);
}

#[tokio::test]
async fn one_state_serves_bindings_that_are_reordered_added_and_dropped() {
    let rig = Rig::new(&pair()).await;
    let requests = [
        (both(1.0, 2.0), (1.0, 2.0)),
        (Request::new().input("b", [3.0_f32]).input("a", [4.0_f32]), (4.0, 3.0)),
        (both(5.0, 6.0).value("spare", 1_u32).supply("first", [7.0_f32]), (7.0, 6.0)),
        (both(8.0, 9.0), (8.0, 9.0)),
    ];
    for (request, expected) in requests {
        let outputs = rig.plan.run(request).await.unwrap();
        assert_eq!((number(&outputs, "first"), number(&outputs, "second")), expected);
    }
    assert_eq!(rig.executor.gauges().idle_states, 1);
    assert_eq!(
        kind(rig.plan.run(Request::new().input("a", [1.0_f32])).await),
        ErrorKind::InvalidInput
    );
}

#[tokio::test]
async fn shapes_may_change_from_run_to_run() {
    let rig = Rig::new(&chain(&["a", "b"])).await;
    for len in [3, 0, 1000] {
        let outputs = rig.plan.run(Request::new().input("x", vec![1.0_f32; len])).await.unwrap();
        assert_eq!(outputs.tensor("y").unwrap().shape(), [len]);
    }
}

#[tokio::test]
async fn reading_outputs_wrongly_names_the_output() {
    let rig = Rig::new(&pair()).await;
    let mut outputs = rig.plan.run(both(1.0, 2.0)).await.unwrap();
    let invalid = ErrorKind::InvalidInput;
    assert_error(outputs.tensor("a"), invalid, r#"output "a" was not asked for"#);
    assert_error(
        outputs.take::<u8>("first"),
        invalid,
        r#"output "first" is f32[1], not a Rust value of type u8"#,
    );
    assert_eq!(outputs.take::<Tensor>("first").unwrap(), Tensor::from([1.0_f32]));
    assert_error(outputs.tensor("first"), invalid, r#"output "first" has been taken already"#);
}

#[tokio::test]
async fn a_name_from_a_client_cannot_skip_a_node_that_authorises() {
    let mut graph = Graph::builder("guarded");
    let password = graph.input_value::<&str>("password");
    let user = graph.task("user", password, async |password: &str, _| {
        anyhow::ensure!(password == "right", "forbidden");
        Ok(7_u32)
    });
    let secret = graph.task("secret", user, async |user: u32, _| Ok(user));
    graph.output("answer", secret);
    let rig = Rig::new(&graph.build().unwrap()).await;

    for name in ["user", "secret", "answer"] {
        let message = format!(
            "{name:?} is not an input of graph \"guarded\" (inputs: \"password\"); a node computes it, and only \
             `Request::supply` or its handle can replace it"
        );
        assert_error(
            rig.plan.run(Request::new().value(name, 1_u32)).await,
            ErrorKind::InvalidInput,
            &message,
        );
    }
    for request in [Request::new().value(user, 1), Request::new().supply_value("user", 1_u32)] {
        assert_eq!(rig.plan.run(request).await.unwrap().get(secret).unwrap(), &1);
    }
}

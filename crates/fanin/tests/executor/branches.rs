//! Conditions, merges and optional inputs.

use fanin::{ErrorKind, Graph, Inputs, Program, Request, Signature, Spec, Tensor};

use crate::support::*;

/// `large` then `after` if `x` is over 10, and otherwise `small`.
fn either() -> Graph {
    from_x_to_y(|graph, x| {
        let is_large = graph.task("is large", x, async |x, _| Ok(numbers(&x)[0] > 10.0));
        let large = mocked(graph, "large").when(is_large).input(x).output();
        let after = mocked(graph, "after").input(large).output();
        let small = mocked(graph, "small").unless(is_large).input(x).output();
        graph.first_present("merge", [after, small])
    })
}

#[tokio::test]
async fn only_the_chosen_branch_runs() {
    for fuses in [true, false] {
        let builder = fanin::Executor::builder().fuse_chains(fuses);
        let rig = Rig::with(builder, Default::default(), &either()).await;
        for number in [1.0, 20.0, 2.0] {
            assert_eq!(y(rig.plan.run(x(number)).await), number);
        }
        assert_eq!(rig.mock.called_nodes(), ["small", "large", "after", "small"]);
        rig.assert_healthy().await;
    }
}

#[tokio::test]
async fn a_skipped_output_is_absent_and_says_so() {
    let rig = Rig::new(&either()).await;
    let request = x(1.0).output("small").output_into("after", vec![0.0_f32]);
    let outputs = rig.plan.run(request).await.unwrap();
    assert!(outputs.contains("small") && !outputs.contains("after"));
    let message = r#"output "after" is absent: this run skipped it"#;
    assert_error(outputs.tensor("after"), ErrorKind::Skipped, message);
}

#[tokio::test]
async fn a_request_can_decide_a_condition_itself() {
    let rig = Rig::new(&either()).await;
    assert_eq!(y(rig.plan.run(x(1.0).supply_value("is large", true)).await), 1.0);
    assert_eq!(rig.mock.called_nodes(), ["large", "after"]);
}

#[tokio::test]
async fn a_failure_in_a_branch_is_no_absence() {
    let rig = Rig::new(&either()).await;
    rig.mock.node("small").fail_next("broken");
    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::KernelFailed, r#"node "small": broken"#);
}

#[tokio::test]
async fn a_tensor_is_a_condition_if_it_holds_one_bool() {
    let graph = from_x_to_y(|graph, x| {
        let flag = graph.input("flag", Spec::any());
        mocked(graph, "a").when(flag).input(x).output()
    });
    let rig = Rig::new(&graph).await;
    let run = |flag: Tensor| rig.plan.run(x(1.0).input("flag", flag));
    assert!(run(Tensor::scalar(true)).await.unwrap().contains("y"));
    assert!(!run([false].into()).await.unwrap().contains("y"));
    let message = |got| format!("node \"a\": condition \"flag\": expected one bool, got {got}");
    assert_error(run([true, true].into()).await, ErrorKind::InvalidInput, &message("bool[2]"));
    assert_error(run([1_i64].into()).await, ErrorKind::InvalidInput, &message("i64[1]"));
}

#[tokio::test]
async fn an_optional_input_skips_gives_a_default_or_reads_as_none() {
    let mut graph = Graph::builder("optional");
    let name = graph.optional_input_value::<String>("name");
    let nobody = graph.constant("nobody", "nobody".to_owned());
    let defaulted = graph.first_present("defaulted", [name, nobody]);
    let length = graph.task("length", name, async |name, _| Ok(name.len()));
    let later = graph.task("later", ().after(length), async |(), _| Ok(()));
    let seen = graph.task("seen", (name.optional(), nobody), async |both, _| Ok(both));
    graph.output("defaulted", defaulted);
    graph.output("later", later);
    graph.output("seen", seen);
    let rig = Rig::new(&graph.build().unwrap()).await;

    for given in [None, Some("Ada"), None] {
        let bind = |request: Request, given: &str| request.value(name, given.to_owned());
        let outputs = rig.plan.run(given.into_iter().fold(Request::new(), bind)).await.unwrap();
        assert_eq!(outputs.get(defaulted).unwrap(), given.unwrap_or("nobody"));
        assert_eq!(outputs.contains(later), given.is_some());
        assert_eq!(outputs.get(seen).unwrap(), &(given.map(str::to_owned), "nobody".to_owned()));
    }
}

#[tokio::test]
async fn a_signature_lets_an_input_be_absent_or_unwired() {
    let row = || Spec::f32().dim("n");
    let signature = Signature::new().optional_input("bias", row()).input("x", row());
    let add = Program::task(async |call| {
        let bias = if call.has_input(0) { numbers(call.input(0)?)[0] } else { 0.0 };
        Ok(Tensor::from([numbers(call.input(1)?)[0] + bias]))
    });
    let add = add.with_signature(signature.output("y", row()));
    let graph = from_x_to_y(|graph, x| {
        let bias = graph.optional_input("bias", row());
        let x = graph.node("unwired", add.clone()).named_input("x", x).output();
        graph.node("wired", add).inputs([bias, x]).output()
    });
    let rig = Rig::new(&graph).await;
    assert_eq!(y(rig.plan.run(x(1.0)).await), 1.0);
    assert_eq!(y(rig.plan.run(x(1.0).input("bias", [10.0_f32])).await), 11.0);
}

#[tokio::test(start_paused = true)]
async fn a_skipped_ordered_node_gives_its_turn_up() {
    let graph = from_x_to_y(|graph, x| {
        let flag = graph.input_value::<bool>("flag");
        let ordered = graph.node("a", Program::new("anything", ()).in_order()).on("mock");
        let taken = ordered.when(flag).input(x).output();
        let either = graph.first_present("either", [taken, x]);
        mocked(graph, "b").input(either).output()
    });
    let rig = Rig::new(&graph).await;
    let _gate = rig.mock.node("b").gate();
    let _runs = [false, true].map(|flag| rig.plan.run(x(1.0).value("flag", flag)));
    settle().await;
    assert_eq!(rig.mock.called_nodes().iter().filter(|node| *node == "a").count(), 1);
}

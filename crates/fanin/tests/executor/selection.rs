//! Only the nodes that a request needs run.

use fanin::{Graph, Inputs, Request, Spec, Tensor};

use crate::support::*;

#[tokio::test]
async fn every_subset_of_outputs_runs_exactly_the_nodes_that_it_needs() {
    let mut graph = Graph::builder("ensemble");
    let x = graph.input("x", Spec::f32());
    let stem = mocked(&mut graph, "stem").input(x).output();
    let [p, q] = mocked(&mut graph, "twins").input(stem).outputs(["p", "q"]);
    let deep = mocked(&mut graph, "deep").input(q).output();
    let apart = mocked(&mut graph, "apart").input(x).output();
    let outputs = [
        (p, &["stem", "twins"][..]),
        (q, &["stem", "twins"]),
        (deep, &["stem", "twins", "deep"]),
        (apart, &["apart"]),
    ];
    let rig = Rig::new(&graph.build().unwrap()).await;

    for subset in 1..16 {
        let is_chosen = |index: usize| subset & (1 << index) != 0;
        let chosen = || (0..4).filter(|&index| is_chosen(index)).map(|index| outputs[index]);
        let request =
            chosen().fold(Request::new().input(x, [1.0_f32]), |all, (value, _)| all.output(value));
        let before = rig.mock.calls().len();
        let returned = rig.plan.run(request).await.unwrap();

        for (index, (value, _)) in outputs.into_iter().enumerate() {
            assert_eq!(returned.tensor(value).is_ok(), is_chosen(index));
        }
        let mut needed: Vec<_> = chosen().flat_map(|(_, nodes)| nodes).copied().collect();
        needed.sort();
        needed.dedup();
        let mut called = rig.mock.called_nodes().split_off(before);
        called.sort();
        assert_eq!(called, needed);
    }
}

#[tokio::test]
async fn a_supplied_value_replaces_its_ancestors_and_their_inputs() {
    let rig = Rig::new(&chain(&["a", "b", "c"])).await;
    assert_eq!(y(rig.plan.run(Request::new().supply("b", [5.0_f32])).await), 5.0);
    assert_eq!(rig.mock.called_nodes(), ["c"]);

    let outputs = rig
        .plan
        .run(x(1.0).supply("b", [5.0_f32]).output("a").output("y").output("x"))
        .await
        .unwrap();
    assert_eq!(["x", "a", "y"].map(|name| number(&outputs, name)), [1.0, 1.0, 5.0]);
}

#[tokio::test]
async fn more_output_sets_than_are_cached_all_work() {
    let names: Vec<_> = (0..100).map(|index| format!("n{index}")).collect();
    let rig = Rig::new(&chain(&names.iter().map(String::as_str).collect::<Vec<_>>())).await;
    for name in names.iter().chain(&names) {
        assert_eq!(number(&rig.plan.run(x(2.0).output(name)).await.unwrap(), name), 2.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_can_wait_for_another_without_reading_it() {
    let graph = from_x_to_y(|graph, x| {
        let audit = mocked(graph, "audit").input(x).done();
        _ = mocked(graph, "unwanted").input(x).done();
        let serve = mocked(graph, "serve").input(x).after(audit).output();
        graph.task("typed", serve.after(audit), async |tensor: Tensor, _| Ok(tensor))
    });
    let rig = Rig::new(&graph).await;
    let gate = rig.mock.node("audit").gate();
    let run = rig.plan.run(x(1.0));
    settle().await;
    assert_eq!(rig.mock.called_nodes(), ["audit"]);

    gate.open();
    assert_eq!(y(run.await), 1.0);
    assert_eq!(rig.mock.called_nodes(), ["audit", "serve"]);
    assert_eq!(rig.mock.calls()[1].inputs.len(), 1);
}

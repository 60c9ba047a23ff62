//! Large graphs: nothing recurses on depth, and nothing walks a join twice.

use fanin::test::MockDevice;
use fanin::{Call, Executor, GraphBuilder, Program, Value};

use crate::support::*;

fn forward(
    graph: &mut GraphBuilder,
    name: String,
    inputs: impl IntoIterator<Item = Value>,
) -> Value {
    graph
        .node(name, Program::task(async |mut call: Call| Ok(call.take_input(0)?)))
        .inputs(inputs)
        .output()
}

#[tokio::test]
async fn a_chain_of_a_hundred_thousand_nodes_loads_runs_and_unloads() {
    let graph = from_x_to_y(|graph, x| {
        (0..100_000).fold(x, |value, n| forward(graph, n.to_string(), [value]))
    });
    for fuse in [false, true] {
        let rig = Rig::with(Executor::builder().fuse_chains(fuse), MockDevice::new(), &graph).await;
        rig.assert_healthy().await;
        rig.executor.shutdown().await;
    }
}

#[tokio::test]
async fn ten_thousand_branches_join_in_one_node() {
    let graph = from_x_to_y(|graph, x| {
        let branches: Vec<_> = (0..10_000).map(|n| forward(graph, n.to_string(), [x])).collect();
        forward(graph, "join".into(), branches)
    });
    Rig::new(&graph).await.assert_healthy().await;
}

#[tokio::test]
async fn two_hundred_stacked_diamonds_load() {
    let graph = from_x_to_y(|graph, x| {
        (0..200).fold(x, |top, n| {
            let sides = ["left", "right"].map(|side| forward(graph, format!("{side}{n}"), [top]));
            forward(graph, format!("join{n}"), sides)
        })
    });
    Rig::new(&graph).await.assert_healthy().await;
}

#[tokio::test]
async fn a_long_fused_chain_lets_other_tasks_run() {
    let names: Vec<_> = (0..20_000).map(|n| n.to_string()).collect();
    let graph = chain(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let rig = Rig::with(Executor::builder().fuse_chains(true), MockDevice::new(), &graph).await;
    let run = rig.plan.run(x(1.0));
    let mock = rig.mock.clone();
    let seen = tokio::spawn(async move { mock.called_nodes().len() }).await.unwrap();
    assert!((1..20_000).contains(&seen), "{seen}");
    assert_eq!(y(run.await), 1.0);
}

//! Mistakes that would otherwise pass in silence.

use std::sync::{Arc, Mutex};

use fanin::test::MockDevice;
use fanin::{Batching, ErrorKind, Executor, Graph, Program, Signature, Spec};
use tracing::instrument::WithSubscriber;
use tracing::{Dispatch, Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use crate::support::*;

struct Warnings(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |_: &_, value: &dyn std::fmt::Debug| text += &format!("{value:?} "));
        self.0.lock().unwrap().extend((*event.metadata().level() == Level::WARN).then_some(text));
    }
}

async fn warnings_of(work: impl Future) -> Vec<String> {
    let warnings = Arc::default();
    let dispatch = Dispatch::new(Registry::default().with(Warnings(Arc::clone(&warnings))));
    // With two subscribers alive, tracing asks each thread's own before it disables a call site.
    let _second = Dispatch::new(Registry::default());
    work.with_subscriber(dispatch).await;
    warnings.lock().unwrap().clone()
}

#[track_caller]
fn assert_only(warnings: &[String], words: &str) {
    assert!(matches!(warnings, [only] if only.contains(words)), "{warnings:?}");
}

#[tokio::test]
async fn a_graph_without_outputs_loads_with_a_warning() {
    let graph = Graph::builder("idle").build().unwrap();
    assert_only(&warnings_of(Rig::new(&graph)).await, "it has no outputs");
    assert_eq!(warnings_of(Rig::new(&chain(&["a"]))).await, [""; 0]);
}

#[tokio::test]
async fn batching_where_calls_never_wait_loads_with_a_warning() {
    let [eager, patient] =
        [Batching::new(4), Batching::new(4).wait(MS)].map(|it| single(|node| node.batch(it)));
    assert_only(&warnings_of(Rig::new(&eager)).await, "calls never wait for its device");
    assert_eq!(warnings_of(Rig::new(&patient)).await, [""; 0]);
    assert_eq!(warnings_of(Rig::on(MockDevice::new().slots(1), &eager)).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_is_logged() {
    let rig = Rig::new(&single(|node| node.batch(Batching::new(2).wait(MS)))).await;
    rig.mock.node("a").fail_next("corrupt");
    let runs = async { futures::join!(rig.plan.run(x(1.0)), rig.plan.run(x(2.0))) };
    assert_only(&warnings_of(runs).await, "a batch failed: corrupt");
}

#[tokio::test]
#[should_panic = r#"the mock has scripts for ["modle"], but its nodes are {"model"}"#]
async fn the_mock_can_find_scripts_that_no_node_has() {
    let rig = Rig::new(&chain(&["model"])).await;
    rig.mock.node("model").delay(MS);
    rig.mock.assert_scripts_match_nodes();
    rig.mock.node("modle").delay(MS);
    rig.mock.assert_scripts_match_nodes();
}

#[tokio::test]
async fn values_that_are_named_like_each_others_ports_are_not_wired_by_position() {
    const PORTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
    let load = async |order: [usize; 3], by_name: bool| {
        let mut graph = Graph::builder("test");
        let tokens = mocked(&mut graph, "tokenize").outputs(PORTS);
        let signature =
            PORTS.into_iter().fold(Signature::new(), |all, port| all.input(port, Spec::any()));
        let model =
            graph.node("model", Program::new("bert", ()).with_signature(signature)).on("mock");
        let wired = PORTS.into_iter().zip(order).fold(model, |node, (port, index)| match by_name {
            true => node.named_input(port, tokens[index]),
            false => node.input(tokens[index]),
        });
        let done = wired.done();
        graph.output("done", done);
        Executor::builder().device("mock", MockDevice::new()).build()?.load(&graph.build()?).await
    };
    let message = "node \"model\": its inputs look swapped: by position it wires \"tokenize.token_type_ids\" to \
                   \"attention_mask\", and \"tokenize.attention_mask\" to \"token_type_ids\"; wire them by name, \
                   with `named_input` or, in a pipeline file, with a table as `inputs`";
    assert_error(load([0, 2, 1], false).await, ErrorKind::InvalidGraph, message);
    assert_eq!(kind(load([1, 2, 0], false).await), ErrorKind::InvalidGraph);
    for (order, by_name) in [([0, 1, 2], false), ([0, 1, 1], false), ([0, 2, 1], true)] {
        load(order, by_name).await.unwrap();
    }
}

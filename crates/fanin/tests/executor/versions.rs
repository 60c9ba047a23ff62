//! Replacing a plan's graph under traffic.

use fanin::test::MockDevice;
use fanin::{ErrorKind, Graph, Request, Spec, Tensor};
use futures::FutureExt;

use crate::support::*;

/// Two nodes that each add `amount`.
fn adding(amount: f32) -> Graph {
    from_x_to_y(|graph, x| {
        ["first", "second"].into_iter().fold(x, |value, name| {
            graph.task(name, value, async move |x, _| {
                tokio::task::yield_now().await;
                Ok(Tensor::from([numbers(&x)[0] + amount]))
            })
        })
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn under_traffic_each_answer_comes_wholly_from_one_version() {
    let rig = Rig::with(limited(2, 100), MockDevice::new(), &adding(1.0)).await;
    let client = |_| {
        let plan = rig.plan.clone();
        tokio::spawn(async move {
            let mut latest = 1;
            while latest < 200 {
                let outputs = plan.run(x(0.0)).await.unwrap();
                assert_eq!(number(&outputs, "y"), 2.0 * outputs.version() as f32);
                assert!(outputs.version() >= latest);
                latest = outputs.version();
            }
        })
    };
    let clients: Vec<_> = (0..8).map(client).collect();
    for version in 2..=200_u8 {
        rig.plan.replace(&adding(version.into())).await.unwrap().await;
    }
    futures::future::try_join_all(clients).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn what_was_accepted_finishes_on_the_old_version_which_then_goes() {
    let rig = Rig::with(limited(2, 10), MockDevice::new(), &chain(&["old"])).await;
    let gate = rig.mock.node("old").gate();
    let sequence = rig.plan.sequence(Request::new()).await.unwrap();
    let [running, queued] = [1.0, 2.0].map(|n| rig.plan.run(x(n)));
    let mut retired = rig.plan.replace(&chain(&["new"])).await.unwrap();
    let later = rig.plan.run(x(3.0));
    gate.open();
    let version = async |run: fanin::Run| run.await.unwrap().version();
    assert_eq!([version(running).await, version(queued).await, version(later).await], [1, 1, 2]);

    settle().await;
    assert!((&mut retired).now_or_never().is_none());
    assert_eq!(version(sequence.run(x(4.0))).await, 1);
    drop(sequence);
    retired.await;
    assert_eq!(rig.mock.called_nodes(), ["old", "old", "new", "old"]);
    assert_eq!((rig.mock.loaded_kernels(), rig.plan.version()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_failed_load_or_a_changed_interface_keeps_the_old_version() {
    let rig = Rig::new(&chain(&["old"])).await;
    rig.mock.node("b").fail_next_load("no weights");
    let failed = rig.plan.replace(&chain(&["a", "b"])).await;
    assert_error(failed, ErrorKind::LoadFailed, r#"node "b": no weights"#);

    let with = |inputs: &[(&str, Spec)], output: &str| {
        let mut graph = Graph::builder("next");
        let inputs: Vec<_> =
            inputs.iter().map(|(name, it)| graph.input(*name, it.clone())).collect();
        let value = mocked(&mut graph, "new").inputs(inputs).output();
        graph.output(output, value);
        graph.build().unwrap()
    };
    let cases = [
        (with(&[("z", Spec::f32())], "y"), r#"it has no input "x""#),
        (with(&[("x", Spec::f32())], "z"), r#"it has no output "y""#),
        (with(&[("x", Spec::f32().dim(7))], "y"), r#"input "x" is f32[7], not f32[n]"#),
        (with(&[("x", Spec::i64())], "y"), r#"input "x" is i64[..], not f32[n]"#),
        (with(&[("x", Spec::f32()), ("z", Spec::f32())], "y"), r#"it also needs input "z""#),
    ];
    for (graph, problem) in cases {
        let message = format!(r#"graph "next" cannot replace "test": {problem}"#);
        assert_error(rig.plan.replace(&graph).await, ErrorKind::InvalidGraph, &message);
    }
    settle().await;
    assert_eq!((rig.plan.version(), rig.mock.loaded_kernels()), (1, 1));
    rig.assert_healthy().await;
}

#[tokio::test]
async fn handles_of_the_first_graph_keep_working() {
    let mut graph = Graph::builder("test");
    let input = graph.input("x", Spec::f32().dim("n"));
    let output = mocked(&mut graph, "a").input(input).output();
    graph.output("y", output);
    let rig = Rig::new(&graph.build().unwrap()).await;
    for amount in 1..40_u8 {
        rig.plan.replace(&adding(amount.into())).await.unwrap();
        let outputs = rig.plan.run(Request::new().input(input, [0.0_f32])).await.unwrap();
        assert_eq!(numbers(outputs.tensor(output).unwrap()), [2.0 * f32::from(amount)]);
    }
}

#[tokio::test(start_paused = true)]
async fn unloading_takes_every_version_and_ends_replacing() {
    let rig = Rig::new(&chain(&["old"])).await;
    rig.mock.node("old").delay(10 * MS);
    let run = rig.plan.run(x(1.0));
    rig.plan.replace(&chain(&["new"])).await.unwrap();
    rig.plan.unload().await;
    assert_eq!((rig.mock.loaded_kernels(), y(run.await)), (0, 1.0));
    assert_eq!(kind(rig.plan.replace(&chain(&["newer"])).await), ErrorKind::Unloaded);
}

//! The scenarios of Glow's `ThreadPoolExecutorTest`, with one plan shared by all their runs.

use std::sync::Barrier;

use fanin::test::MockDevice;
use fanin::{Call, ErrorKind, Executor, Graph, Plan, Program, Request, Tensor};
use futures::FutureExt;
use tokio::runtime::Handle;

use crate::support::*;

/// Makes `node` return `bias` plus the sum of its inputs, each weighted by its position.
fn script(mock: &MockDevice, node: &str, bias: f32) {
    mock.node(node).reply(move |call: &mut Call| {
        let mut sum = bias;
        for index in 0..call.input_count() {
            sum += call.input(index)?.as_slice::<f32>()?[0] * (index + 1) as f32;
        }
        Ok(Tensor::from([sum]))
    });
}

const BOWTIE: [&str; 5] = ["alpha", "beta", "gamma", "delta", "epsilon"];

/// {alpha, beta} → gamma → {delta, epsilon}, with `placement` choosing each node's device.
async fn bowtie(placement: [usize; 5]) -> (Vec<MockDevice>, Plan) {
    let mocks: Vec<_> = (0..3).map(|_| MockDevice::new().slots(3)).collect();
    let mut graph = Graph::builder("bowtie");
    let x = graph.input("x", fanin::Spec::f32());
    let mut node = |index: usize, inputs: &[fanin::Value]| {
        script(&mocks[placement[index]], BOWTIE[index], index as f32);
        let node = graph.node(BOWTIE[index], Program::new("sum", ()));
        node.on(placement[index].to_string()).inputs(inputs.iter().copied()).output()
    };
    let sources = [node(0, &[x]), node(1, &[x])];
    let gamma = node(2, &sources);
    let (delta, epsilon) = (node(3, &[gamma]), node(4, &[gamma]));
    graph.output("delta", delta);
    graph.output("epsilon", epsilon);

    let devices = mocks.iter().enumerate();
    let builder = devices
        .fold(Executor::builder(), |all, (id, mock)| all.device(id.to_string(), mock.clone()));
    let plan = builder.build().unwrap().load(&graph.build().unwrap()).await.unwrap();
    (mocks, plan)
}

async fn assert_bowtie(plan: &Plan, id: u64) {
    let input = id as f32;
    let outputs = plan.run(x(input).id(id)).await.unwrap();
    let gamma = 2.0 + input + 2.0 * (input + 1.0);
    assert_eq!(outputs.run_id(), id.into());
    assert_eq!(
        (number(&outputs, "delta"), number(&outputs, "epsilon")),
        (gamma + 3.0, gamma + 4.0)
    );
}

/// Runs `body` on 100 threads that start together.
fn on_100_threads(body: impl AsyncFn(u64) + Sync) {
    let (runtime, start) = (Handle::current(), Barrier::new(100));
    std::thread::scope(|scope| {
        for id in 0..100 {
            let (runtime, start, body) = (&runtime, &start, &body);
            scope.spawn(move || {
                start.wait();
                runtime.block_on(body(id));
            });
        }
    });
}

#[tokio::test]
async fn empty_graph_succeeds_at_once() {
    let rig = Rig::new(&Graph::builder("empty").build().unwrap()).await;
    let outputs = rig.plan.run(Request::new().id(7)).now_or_never().unwrap().unwrap();
    assert_eq!(outputs.run_id(), 7.into());

    let passthrough = Rig::new(&chain(&[])).await;
    assert_eq!(y(passthrough.plan.run(x(3.0)).now_or_never().unwrap()), 3.0);
}

#[tokio::test]
async fn single_node() {
    let rig = Rig::on(MockDevice::new().slots(1), &chain(&["only"])).await;
    script(&rig.mock, "only", 1.0);
    assert_eq!(y(rig.plan.run(x(2.0).id(10)).await), 3.0);

    let [call] = &rig.mock.calls()[..] else { panic!("expected one call") };
    assert_eq!((call.node.as_str(), call.run_id), ("only", 10.into()));
    assert_eq!(call.inputs[0].get(), Some(&Tensor::from([2.0_f32])));
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_single_node() {
    let rig = Rig::on(MockDevice::new().slots(3), &chain(&["only"])).await;
    on_100_threads(async |id| {
        let outputs = rig.plan.run(x(id as f32).id(id)).await.unwrap();
        assert_eq!((outputs.run_id(), number(&outputs, "y")), (id.into(), id as f32));
    });
    assert_eq!(rig.mock.calls().len(), 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_runs_that_share_an_id_all_get_their_own_result() {
    let rig = Rig::on(MockDevice::new().slots(3), &chain(&["only"])).await;
    on_100_threads(async |input| {
        let outputs = rig.plan.run(x(input as f32).id(1)).await.unwrap();
        assert_eq!((outputs.run_id(), number(&outputs, "y")), (1.into(), input as f32));
    });
}

#[tokio::test]
async fn multi_node() {
    let (mocks, plan) = bowtie([0; 5]).await;
    assert_bowtie(&plan, 5).await;
    assert_eq!(mocks[0].calls().len(), 5);
    assert_eq!(mocks[0].called_nodes()[2], "gamma");
}

#[tokio::test(start_paused = true)]
async fn multi_node_with_failure_stops_every_branch() {
    let graph = from_x_to_y(|graph, x| {
        let ends = [["alpha", "beta", "gamma"], ["delta", "epsilon", "zeta"]].map(|names| {
            names.iter().fold(x, |value, name| mocked(graph, name).input(value).output())
        });
        graph.output("other", ends[1]);
        ends[0]
    });
    let rig = Rig::new(&graph).await;
    let beta = rig.mock.node("beta").gate();
    rig.mock.node("epsilon").delay(MS).fail_next("no luck");

    let error = rig.plan.run(x(1.0).id(9)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::KernelFailed);
    assert_eq!((error.node(), error.run_id()), (Some("epsilon"), Some(9.into())));
    beta.open();
    settle().await;
    assert_eq!(rig.mock.called_nodes(), ["alpha", "delta", "beta", "epsilon"]);
    rig.assert_healthy().await;
}

#[tokio::test]
async fn multi_node_multi_device() {
    let (mocks, plan) = bowtie([0, 1, 2, 0, 1]).await;
    assert_bowtie(&plan, 5).await;
    assert_eq!(mocks[0].called_nodes(), ["alpha", "delta"]);
    assert_eq!(mocks[1].called_nodes(), ["beta", "epsilon"]);
    assert_eq!(mocks[2].called_nodes(), ["gamma"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_multi_node() {
    let (mocks, plan) = bowtie([0; 5]).await;
    on_100_threads(async |id| assert_bowtie(&plan, id).await);
    assert_eq!(mocks[0].calls().len(), 500);
}

#[tokio::test]
async fn runs_are_numbered_unless_the_caller_does_it() {
    let rig = Rig::new(&chain(&["only"])).await;
    let ids = [x(0.0), x(0.0).id(50), x(0.0)].map(|request| u64::from(rig.plan.run(request).id()));
    assert_eq!(ids, [0, 50, 1]);
}

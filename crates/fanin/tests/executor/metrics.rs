//! Snapshots, Prometheus's text, and the `metrics` facade.

use fanin::queue::{Queue, QueueOptions};
use fanin::test::MockDevice;
use fanin::{Batching, ErrorKind, Executor, Request, Spec};
use futures::future::join_all;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn runs_are_counted_by_outcome_and_timed_by_node() {
    let graph = single(|node| node.batch(Batching::new(8)));
    let rig = Rig::with(limited(4, 1).measure(true), MockDevice::new().slots(1), &graph).await;
    rig.mock.node("a").delay(10 * MS);
    let runs: Vec<_> = (0..6).map(|_| rig.plan.run(x(1.0))).collect();
    settle().await;
    let busy = rig.executor.metrics();
    assert_eq!(
        (busy.plans[0].running, busy.plans[0].queued, busy.devices[0].outstanding),
        (4, 1, 4)
    );
    join_all(runs).await;
    rig.mock.node("a").fail_next("broken");
    _ = (rig.plan.run(x(1.0)).await, rig.plan.run(Request::new()).await);

    let plan = &rig.executor.metrics().plans[0];
    let failed = [ErrorKind::Overloaded, ErrorKind::KernelFailed, ErrorKind::InvalidInput];
    assert_eq!((plan.succeeded, &plan.failed[..]), (5, &failed.map(|kind| (kind, 1))[..]));
    assert_eq!((plan.admission.sum(), plan.time.quantile(1.0)), (0.01, 0.03));
    let node = &plan.nodes[0];
    assert_eq!(
        (node.batch_size.count(), node.batch_size.quantile(1.0), node.failures),
        (4, 3.0, 1)
    );
    assert_eq!((node.waiting.count(), node.waiting.sum()), (6, 0.04));
}

#[tokio::test]
async fn series_do_not_grow_with_runs_or_reloads() {
    let rig = Rig::with(Executor::builder().measure(true), MockDevice::new(), &chain(&["a"])).await;
    let lines = || fanin::metrics::prometheus(&[rig.executor.metrics()]).lines().count();
    let at_first = lines();
    for version in 0..20 {
        rig.plan.replace(&chain(&[&format!("node {version}")])).await.unwrap().await;
        drop(rig.executor.load(&fork()).await.unwrap());
        rig.assert_healthy().await;
    }
    assert_eq!((lines(), rig.executor.metrics().plans[0].succeeded), (at_first, 20));
}

#[tokio::test(start_paused = true)]
async fn prometheus_gets_whole_families_and_escaped_labels() {
    let rig =
        Rig::with(Executor::builder().measure(true), MockDevice::new(), &chain(&["a\"\\\nb"]))
            .await;
    rig.assert_healthy().await;
    rig.mock.fail("gone");
    let queue = Queue::new("lines", QueueOptions::new().tensor("x", Spec::f32())).unwrap();
    let snapshots =
        ["one", "two"].map(|name| rig.executor.metrics().with_queues([&queue]).labelled(name));
    let text = fanin::metrics::prometheus(&snapshots);
    for expected in [
        "# TYPE fanin_device_healthy gauge\n\
         fanin_device_healthy{executor=\"one\",device=\"mock\"} 0\n\
         fanin_device_healthy{executor=\"two\",device=\"mock\"} 0\n",
        r#"fanin_node_batch_size_bucket{executor="one",plan="test",node="a\"\\\nb",le="1"} 1"#,
        r#"fanin_runs_total{executor="one",plan="test",outcome="ok"} 1"#,
        r#"fanin_queue_capacity{executor="two",queue="lines"} 2"#,
    ] {
        assert!(text.contains(expected), "{expected} is not in {text}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_facade_hears_of_runs_as_they_end_and_of_devices_when_published() {
    let recorder = DebuggingRecorder::new();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let rig = Rig::with(Executor::builder().measure(true), MockDevice::new(), &chain(&["a"])).await;
    rig.mock.node("a").delay(250 * MS);
    _ = (rig.plan.run(x(1.0)).await, rig.plan.run(x(1.0).timeout(MS)).await);
    rig.executor.metrics().publish();

    let all = recorder.snapshotter().snapshot().into_vec();
    let value = |name: &str, label: &str| {
        let is_it =
            |key: &metrics::Key| key.name() == name && key.labels().any(|it| it.value() == label);
        &all.iter().find(|(key, ..)| is_it(key.key())).unwrap().3
    };
    assert_eq!(value("fanin_runs_total", "deadline_exceeded"), &DebugValue::Counter(1));
    assert_eq!(value("fanin_run_seconds", "test"), &DebugValue::Histogram(vec![0.25.into()]));
    assert_eq!(value("fanin_device_calls_total", "mock"), &DebugValue::Counter(2));
}

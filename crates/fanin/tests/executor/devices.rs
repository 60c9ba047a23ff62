//! What the executor gives a device, and what it asks of one.

use std::sync::{Arc, Mutex};

use fanin::test::MockDevice;
use fanin::{
    Call, Device, DeviceInfo, ErrorKind, Executor, Host, Kernel, LoadContext, Program, Tensor,
    async_trait,
};
use futures::future::try_join_all;

use crate::support::*;

/// A mock that shows each `LoadContext` to a closure first.
struct Spy<F>(DeviceInfo, F);

#[async_trait]
impl<F: Fn(&LoadContext<'_>) + Send + Sync + 'static> Device for Spy<F> {
    fn info(&self) -> DeviceInfo {
        self.0.clone()
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        self.1(context);
        MockDevice::new().load(program, context).await
    }
}

#[test]
fn bad_options_are_refused() {
    let builder = Executor::builder;
    let range = format!("must be from 1 to {}, not 0", usize::MAX >> 3);
    let mistakes = [
        (builder().threads(0), format!("the executor's threads {range}")),
        (
            builder().device("gpu", Host::new().slots(0)),
            format!("the slots of device \"gpu\" {range}"),
        ),
        (builder().device("", Host::new()), "a device has an empty name".into()),
        (
            builder().device("async", Host::new()),
            "there is a device named \"async\" already".into(),
        ),
    ];
    for (builder, message) in mistakes {
        assert_error(builder.build(), ErrorKind::InvalidOptions, &message);
    }
}

#[tokio::test]
async fn engines_divide_the_thread_budget() {
    let shares = Arc::new(Mutex::new(Vec::new()));
    let engines = [
        ("a", DeviceInfo::new().shares_cpu()),
        ("b", DeviceInfo::new().threads(2)),
        ("c", DeviceInfo::new().shares_cpu()),
    ];
    let builder = engines.iter().fold(Executor::builder().threads(8), |builder, (name, info)| {
        let shares = shares.clone();
        let note = move |context: &LoadContext<'_>| shares.lock().unwrap().push(context.threads());
        builder.device(*name, Spy(info.clone(), note))
    });
    let graph = from_x_to_y(|graph, x| {
        engines
            .iter()
            .fold(x, |value, (name, _)| mocked(graph, name).on(*name).input(value).output())
    });
    builder.build().unwrap().load(&graph).await.unwrap();
    assert_eq!(*shares.lock().unwrap(), [3, 2, 3]);
}

#[tokio::test]
async fn a_constant_is_shown_once_at_load_and_shared_by_every_run() {
    let weights = Tensor::from([5.0_f32]);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let spy = Spy(DeviceInfo::new(), {
        let seen = seen.clone();
        move |context: &LoadContext<'_>| {
            let constants = [0, 1].map(|index| {
                context.constant(index, "").and_then(|data| data.get::<Tensor>()).cloned()
            });
            seen.lock().unwrap().push(constants);
        }
    });
    let graph = from_x_to_y(|graph, x| {
        let weights = graph.constant("weights", weights.clone());
        mocked(graph, "layer").inputs([weights, x]).output()
    });
    let plan = Executor::builder().device("mock", spy).build().unwrap().load(&graph).await.unwrap();
    for _ in 0..2 {
        let outputs = plan.run(x(1.0)).await.unwrap();
        assert!(std::ptr::eq(
            outputs.tensor("y").unwrap().as_slice::<f32>().unwrap(),
            weights.as_slice().unwrap()
        ));
    }
    assert_eq!(*seen.lock().unwrap(), [[Some(weights), None]]);
}

#[tokio::test]
async fn a_device_that_panics_in_load_is_an_error() {
    let spy = Spy(DeviceInfo::new(), |_: &LoadContext<'_>| panic!("bad driver"));
    let executor = Executor::builder().device("mock", spy).build().unwrap();
    assert_error(
        executor.load(&chain(&["a"])).await,
        ErrorKind::Panicked,
        r#"node "a": panicked: bad driver"#,
    );
    executor.shutdown().await;
}

#[tokio::test(start_paused = true)]
async fn calls_beyond_a_devices_slots_wait_in_order() {
    let rig = Rig::on(MockDevice::new().slots(2), &chain(&["a"])).await;
    let gate = rig.mock.node("a").gate();
    let runs: Vec<_> = (0..5).map(|id| rig.plan.run(x(0.0).id(id))).collect();
    settle().await;
    let gauges = rig.executor.gauges();
    assert_eq!((gauges.runs, gauges.calls, gauges.queued_calls, gauges.busy_slots), (5, 2, 3, 2));

    gate.release_one();
    settle().await;
    assert_eq!(rig.mock.calls().len(), 3);
    gate.open();
    try_join_all(runs).await.unwrap();
    let order: Vec<u64> = rig.mock.calls().iter().map(|call| call.run_id.into()).collect();
    assert_eq!(order, [0, 1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_host_device_of_ones_own_limits_closures_even_if_they_drop_their_call() {
    let nap = Program::task(async |call: Call| {
        let input = call.input(0)?.clone();
        drop(call);
        tokio::time::sleep(10 * MS).await;
        Ok(input)
    });
    let graph = from_x_to_y(|graph, x| graph.node("query", nap).on("database").input(x).output());
    let builder = Executor::builder().device("database", Host::new().slots(2));
    let rig = Rig::with(builder, MockDevice::new(), &graph).await;
    let start = tokio::time::Instant::now();
    try_join_all((0..6).map(|_| rig.plan.run(x(0.0)))).await.unwrap();
    assert_eq!(start.elapsed(), 30 * MS);
}

/// Loads what its programs' payloads stand for once, and counts the loads.
#[derive(Clone, Default)]
struct Sharing(std::sync::Arc<std::sync::atomic::AtomicUsize>);

#[fanin::async_trait]
impl fanin::Device for Sharing {
    fn info(&self) -> fanin::DeviceInfo {
        fanin::DeviceInfo::new().memory(100)
    }

    async fn load(
        &self,
        program: &fanin::Program,
        context: &fanin::LoadContext<'_>,
    ) -> anyhow::Result<std::sync::Arc<dyn fanin::Kernel>> {
        let bytes: u64 = *program.payload().unwrap();
        let load = async || {
            tokio::time::sleep(MS).await;
            Ok(self.0.fetch_add(1, std::sync::atomic::Ordering::SeqCst))
        };
        context.share(bytes, bytes, load).await?;
        fanin::test::MockDevice::new().load(program, context).await
    }
}

#[tokio::test(start_paused = true)]
async fn plans_on_a_device_share_what_it_loads_until_the_last_is_unloaded_but_copies_do_not() {
    let device = Sharing::default();
    let executor = fanin::Executor::builder().device("sharing", device.clone()).build().unwrap();
    let load = async |bytes: u64, copies| {
        let program = fanin::Program::new("weights", bytes);
        executor
            .load(&from_x_to_y(|graph, x| {
                graph.node("a", program).on("sharing").copies(copies).input(x).output()
            }))
            .await
    };
    let state =
        || (device.0.load(std::sync::atomic::Ordering::SeqCst), executor.devices()[0].memory_used);

    let (first, second) = tokio::try_join!(load(40, 1), load(40, 1)).unwrap();
    assert_eq!(state(), (1, 40));
    let with_copies = load(40, 2).await.unwrap();
    assert_eq!((state(), kind(load(30, 1).await)), ((2, 80), fanin::ErrorKind::OutOfMemory));
    with_copies.unload().await;
    first.unload().await;
    assert_eq!(state(), (2, 40));
    second.unload().await;
    assert_eq!(state(), (2, 0));
}

//! Fair shares at admission and before devices.

use fanin::test::MockDevice;
use fanin::trace::{Level, Trace};
use fanin::{Batching, ErrorKind, Executor, ExecutorBuilder, IfBusy, Request, Run, TenantLimits};
use futures::future::join_all;

use crate::support::*;

/// The tenant's name is the number.
fn of(tenant: u32) -> Request {
    x(tenant as f32).tenant(tenant.to_string())
}

fn start(rig: &Rig, tenant: u32, count: usize) -> Vec<Run> {
    (0..count).map(|_| rig.plan.run(of(tenant))).collect()
}

/// The order in which `tenants` are served, each with six runs, behind one that holds the only place.
async fn order(builder: ExecutorBuilder, mock: MockDevice, tenants: &[u32]) -> Vec<f32> {
    let rig = Rig::with(builder, mock, &chain(&["a"])).await;
    let (gate, mut runs) = (rig.mock.node("a").gate(), start(&rig, 0, 1));
    for &tenant in tenants {
        settle().await;
        runs.extend(start(&rig, tenant, 6));
    }
    settle().await;
    gate.open();
    assert!(join_all(runs).await.iter().all(Result::is_ok));
    served(&rig.mock)[1..9].into()
}

#[tokio::test(start_paused = true)]
async fn tenants_take_turns_by_their_weights_at_admission_and_at_a_device() {
    let places: [(fn() -> _, _); 2] =
        [(|| limited(1, 100), usize::from(u8::MAX)), (Executor::builder, 1)];
    for (builder, slots) in places {
        let mock = || MockDevice::new().slots(slots);
        assert_eq!(
            order(builder(), mock(), &[1, 2, 3]).await,
            [1.0, 2.0, 3.0, 1.0, 2.0, 3.0, 1.0, 2.0]
        );
        let weighted = builder().tenant("2", TenantLimits::new().weight(3));
        let served = order(weighted, mock(), &[1, 2]).await;
        assert_eq!(served.iter().filter(|&&tenant| tenant == 2.0).count(), 6, "{served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_light_tenant_waits_for_one_call_at_each_node_however_large_the_flood() {
    for graph in [
        chain(&["a", "b"]),
        from_x_to_y(|graph, x| {
            ["a", "b"].iter().fold(x, |value, name| {
                mocked(graph, name).batch(Batching::new(8)).input(value).output()
            })
        }),
    ] {
        let rig = Rig::on(MockDevice::new().slots(1), &graph).await;
        rig.mock.node("a").delay(10 * MS);
        rig.mock.node("b").delay(10 * MS);
        let _flood = start(&rig, 1, 2000);
        for _ in 0..5 {
            tokio::time::sleep(25 * MS).await;
            let (answer, took) = timed(rig.plan.run(of(2))).await;
            assert!(y(answer) == 2.0 && took <= 40, "{took} ms");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_that_come_and_go_do_not_starve_one_that_stays() {
    let rig = Rig::on(MockDevice::new().slots(1), &chain(&["a"])).await;
    rig.mock.node("a").delay(10 * MS);
    let (steady, mut others) = (start(&rig, 1, 10), Vec::new());
    for tenant in 2..30 {
        others.push(rig.plan.run(of(tenant)));
        tokio::time::sleep(20 * MS).await;
    }
    assert_eq!(timed(join_all(steady)).await.1, 0);
}

#[tokio::test(start_paused = true)]
async fn a_tenants_limits_hold_over_all_plans_and_hold_up_nobody_else() {
    let builder = Executor::builder()
        .tenant("9", TenantLimits::new())
        .other_tenants(TenantLimits::new().running(2).queued(1));
    let rig = Rig::with(builder, MockDevice::new(), &chain(&["a"])).await;
    let (other, gate) =
        (rig.executor.load(&chain(&["a"])).await.unwrap(), rig.mock.node("a").gate());
    let mut runs = vec![rig.plan.run(of(1)), other.run(of(1)), other.run(of(1))];
    let message = r#"graph "test" has no room for a run, and the queue of tenant "1" is full"#;
    assert_error(rig.plan.run(of(1)).await, ErrorKind::Overloaded, message);
    runs.push(rig.plan.run(of(1).if_busy(IfBusy::Wait)));
    runs.extend(
        start(&rig, 9, 3).into_iter().chain(start(&rig, 2, 2)).chain([rig.plan.run(x(0.0))]),
    );
    settle().await;
    assert_eq!(served(&rig.mock), [1.0, 1.0, 9.0, 9.0, 9.0, 2.0, 2.0, 0.0]);
    let text = fanin::metrics::prometheus(&[rig.executor.metrics()]);
    for line in [
        r#"tenant_runs_running{tenant="9"} 3"#,
        r#"tenant_runs_running{tenant=""} 5"#,
        r#"tenant_runs_queued{tenant=""} 2"#,
    ] {
        assert!(text.contains(line), "{text}");
    }
    gate.open();
    assert!(join_all(runs).await.iter().all(Result::is_ok));

    let wrong = Executor::builder().tenant("a", TenantLimits::new().weight(0)).build();
    assert_error(
        wrong,
        ErrorKind::InvalidOptions,
        r#"the weight of tenant "a" must be at least 1"#,
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_turns_away_the_tenant_with_the_most_in_it() {
    let rig = Rig::with(limited(1, 4), MockDevice::new(), &chain(&["a"])).await;
    let gate = rig.mock.node("a").gate();
    let (flood, light) = (start(&rig, 1, 9), start(&rig, 2, 3));
    gate.open();
    let answered = async |runs| {
        join_all(runs).await.iter().map(Result::is_ok).map(u8::from).collect::<Vec<_>>()
    };
    assert_eq!(
        (answered(flood).await, answered(light).await),
        (vec![1, 1, 1, 0, 0, 0, 0, 0, 0], vec![1, 1, 0])
    );
}

#[tokio::test(start_paused = true)]
async fn one_tenants_queue_has_no_other_refused_early() {
    let rig = Rig::with(
        Executor::builder().refuse_early(true),
        MockDevice::new().slots(1),
        &chain(&["a"]),
    )
    .await;
    rig.mock.node("a").delay(10 * MS);
    rig.assert_healthy().await;
    rig.assert_healthy().await;
    let _flood = start(&rig, 1, 50);
    settle().await;
    assert_eq!(kind(rig.plan.run(of(1).timeout(50 * MS)).await), ErrorKind::Overloaded);
    assert_eq!(y(rig.plan.run(of(2).timeout(50 * MS)).await), 2.0);
}

#[tokio::test(start_paused = true)]
async fn a_sequence_passes_its_tenant_on_to_calls_and_traces_and_a_mixed_batch_has_none() {
    let rig = Rig::new(&single(|node| node.batch(Batching::new(2).wait(MS)))).await;
    rig.mock.node("a").reply(|call| {
        let tenant = call.tenant().map_or(Ok(-1.0), str::parse::<f32>)?;
        Ok(fanin::Tensor::from(vec![tenant; call.input(0)?.len()]))
    });
    let trace = Trace::new(Level::Nodes);
    let sequence = rig.plan.sequence(Request::new().tenant("7").trace(&trace)).await.unwrap();
    assert_eq!(y(sequence.run(x(0.0)).await), 7.0);
    assert!(
        !trace.events().is_empty()
            && trace.events().iter().all(|it| it.tenant.as_deref() == Some("7"))
    );
    for (second, expected) in [(1, 1.0), (2, -1.0)] {
        let both = join_all([rig.plan.run(of(1)), rig.plan.run(of(second))]).await;
        assert_eq!(both.into_iter().map(y).collect::<Vec<_>>(), [expected; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_at_their_limit_keep_their_turns_in_every_plan_and_priority() {
    let builder = Executor::builder().other_tenants(TenantLimits::new().running(1));
    let rig = Rig::with(builder, MockDevice::new(), &chain(&["a"])).await;
    let plans = [rig.plan.clone(), rig.executor.load(&chain(&["a"])).await.unwrap()];
    rig.mock.node("a").delay(MS);
    let runs = (0..600).map(|index: u32| {
        let priority = [fanin::Priority::Low, fanin::Priority::High][index as usize / 300];
        plans[index as usize / 100 % 2].run(of(index % 100).priority(priority))
    });
    let (results, took) = timed(join_all(runs)).await;
    assert_eq!((results.iter().flatten().count(), took), (600, 6));
    assert_at_rest(&rig.executor);
}

//! Limits on running and queued runs.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use fanin::test::{Gate, MockDevice};
use fanin::{CancellationToken, ErrorKind, Executor, IfBusy, Limits, Program, Run};
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::Instant;

use crate::support::*;

/// A rig whose only place is taken by run 0, which stands at the gate.
async fn occupied(queued: usize) -> (Rig, Gate, Run) {
    let rig = Rig::with(limited(1, queued), MockDevice::new(), &chain(&["a"])).await;
    let gate = rig.mock.node("a").gate();
    let first = rig.plan.run(x(0.0));
    gate.reached(1).await;
    (rig, gate, first)
}

#[tokio::test(start_paused = true)]
async fn the_defaults_take_thousands_of_runs_and_bound_the_rest() {
    let rig = Rig::new(&chain(&["a"])).await;
    let gate = rig.mock.node("a").gate();
    let runs: Vec<_> = (0..1024 + 16_384).map(|n| rig.plan.run(x(n as f32))).collect();
    assert_eq!(kind(rig.plan.run(x(0.0)).await), ErrorKind::Overloaded);
    let gauges = rig.executor.gauges();
    assert_eq!((gauges.runs, gauges.queued_runs), (1024, 16_384));

    gate.open();
    for (n, run) in runs.into_iter().enumerate() {
        assert_eq!(y(run.await), n as f32);
    }
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn a_caller_queues_waits_or_is_refused_at_once() {
    let (rig, gate, first) = occupied(1).await;
    let at_once = |request| rig.plan.run(request).now_or_never().unwrap();
    assert_error(
        at_once(x(9.0).if_busy(IfBusy::Refuse)),
        ErrorKind::Overloaded,
        r#"graph "test" has no room for a run, and this one does not wait"#,
    );
    let queued = rig.plan.run(x(1.0));
    assert_error(
        at_once(x(9.0)),
        ErrorKind::Overloaded,
        r#"graph "test" has no room for a run, and the queue is full"#,
    );
    let patient = rig.plan.run(x(2.0).if_busy(IfBusy::Wait));

    gate.open();
    assert_eq!([y(patient.await), y(queued.await), y(first.await)], [2.0, 1.0, 0.0]);
    assert_eq!(served(&rig.mock), [0.0, 1.0, 2.0]);
    assert_eq!(y(rig.plan.run(x(3.0).if_busy(IfBusy::Refuse)).await), 3.0);
}

#[tokio::test(start_paused = true)]
async fn a_bad_request_is_refused_without_queueing() {
    let (rig, _gate, _first) = occupied(1).await;
    let misnamed = rig.plan.run(x(1.0).output("nothing"));
    assert_eq!(kind(misnamed.now_or_never().unwrap()), ErrorKind::InvalidInput);
    assert_eq!(rig.executor.gauges().queued_runs, 0);
}

#[tokio::test(start_paused = true)]
async fn a_queued_run_expires_on_time_and_frees_its_place_unpolled() {
    let (rig, gate, first) = occupied(1).await;
    let start = Instant::now();
    assert_eq!(kind(rig.plan.run(x(1.0).timeout(50 * MS)).await), ErrorKind::DeadlineExceeded);
    assert_eq!(start.elapsed(), 50 * MS);

    let unpolled = rig.plan.run(x(2.0).timeout(50 * MS));
    tokio::time::sleep(51 * MS).await;
    let next = rig.plan.run(x(3.0));
    gate.open();
    assert_eq!([y(first.await), y(next.await)], [0.0, 3.0]);
    assert_eq!(kind(unpolled.await), ErrorKind::DeadlineExceeded);
    assert_eq!(served(&rig.mock), [0.0, 3.0]);
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_run_leaves_the_queue_and_reaches_no_device() {
    let (rig, gate, first) = occupied(1).await;
    drop(rig.plan.run(x(1.0)));
    for fired in 0..3 {
        let tokens = [(); 3].map(|()| CancellationToken::new());
        let run = rig.plan.run(tokens.iter().cloned().fold(x(2.0), fanin::Request::cancel_on));
        tokens[fired].cancel();
        settle().await;
        assert_eq!(rig.executor.gauges().queued_runs, 0);
        assert_eq!(kind(run.await), ErrorKind::Cancelled);
        assert_eq!(tokens.iter().filter(|token| token.is_cancelled()).count(), 1);
    }
    let last = rig.plan.run(x(3.0));
    gate.open();
    assert_eq!([y(first.await), y(last.await)], [0.0, 3.0]);
    assert_eq!(served(&rig.mock), [0.0, 3.0]);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_run_counts_until_its_work_has_ended() {
    let mock = MockDevice::new().uninterruptible();
    let rig = Rig::with(limited(1, 1), mock, &chain(&["a"])).await;
    let gate = rig.mock.node("a").gate();
    assert_eq!(kind(rig.plan.run(x(0.0).timeout(MS)).await), ErrorKind::DeadlineExceeded);
    let next = rig.plan.run(x(1.0));
    settle().await;
    assert_eq!(served(&rig.mock), [0.0]);
    gate.open();
    assert_eq!(y(next.await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn large_intermediates_do_not_pile_up() {
    struct Inflated(#[expect(dead_code, reason = "it is only counted")] Arc<()>);

    let (alive, most) = (Arc::new(()), Arc::new(AtomicUsize::new(0)));
    let graph = from_x_to_y(|graph, x| {
        let (alive, most) = (Arc::downgrade(&alive), most.clone());
        let inflated = graph.task("inflate", x, async move |_, _| {
            most.fetch_max(alive.strong_count(), SeqCst);
            Ok(Inflated(alive.upgrade().unwrap()))
        });
        let slow = mocked(graph, "slow").input(x).after(inflated).output();
        graph.task("use", (slow, inflated.shared()), async |(x, _), _| Ok(x))
    });
    let rig = Rig::with(limited(8, 2000), MockDevice::new().slots(1), &graph).await;
    rig.mock.node("slow").delay(20 * MS);
    let answers = join_all((0..2000).map(|n| rig.plan.run(x(n as f32)))).await;
    assert!(answers.into_iter().map(y).eq((0..2000).map(|n| n as f32)));
    assert_eq!(most.load(SeqCst), 8);
}

#[tokio::test(start_paused = true)]
async fn a_plan_has_limits_of_its_own() {
    let rig = Rig::new(&chain(&["free"])).await;
    let limits = Limits::new().running(2).queued(1);
    let narrow = rig.executor.load_with(&chain(&["narrow"]), limits).await.unwrap();
    let gate = rig.mock.node("narrow").gate();
    let runs = [0.0, 1.0, 2.0].map(|n| narrow.run(x(n)));
    assert_eq!(kind(narrow.run(x(3.0)).await), ErrorKind::Overloaded);
    assert_eq!(y(rig.plan.run(x(9.0).if_busy(IfBusy::Refuse)).await), 9.0);
    assert_eq!(served(&rig.mock), [0.0, 1.0, 9.0]);
    gate.open();
    assert!(join_all(runs).await.into_iter().map(y).eq([0.0, 1.0, 2.0]));
}

#[tokio::test(start_paused = true)]
async fn a_busy_plan_keeps_another_neither_out_of_the_queue_nor_waiting() {
    let (rig, gate, first) = occupied(100).await;
    let quiet = rig.executor.load(&chain(&["b"])).await.unwrap();
    let mut flood: Vec<_> = (1..=100).map(|n| rig.plan.run(x(n as f32))).collect();
    let rare = quiet.run(x(-1.0));
    assert_error(
        flood.pop().unwrap().await,
        ErrorKind::Overloaded,
        "the queue is full, and a run of graph \"test\" lost its place to one of higher priority \
         or of a less busy plan or tenant",
    );
    gate.open();
    assert_eq!([y(first.await), y(rare.await)], [0.0, -1.0]);
    assert!(join_all(flood).await.iter().all(Result::is_ok));
    assert_eq!(served(&rig.mock)[..4], [0.0, 1.0, -1.0, 2.0]);
}

#[tokio::test(start_paused = true)]
async fn plans_take_turns_at_a_device() {
    let rig = Rig::on(MockDevice::new().slots(1), &chain(&["a"])).await;
    let quiet = rig.executor.load(&chain(&["b"])).await.unwrap();
    let gate = rig.mock.node("a").gate();
    let mut runs: Vec<_> = (0..50).map(|n| rig.plan.run(x(n as f32))).collect();
    settle().await;
    runs.extend([-1.0, -2.0].map(|n| quiet.run(x(n))));
    settle().await;
    gate.open();
    join_all(runs).await;
    assert_eq!(served(&rig.mock)[..6], [0.0, 1.0, -1.0, 2.0, -2.0, 3.0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn queued_runs_reach_an_ordered_node_in_order() {
    let graph = from_x_to_y(|graph, x| {
        graph.node("a", Program::new("anything", ()).in_order()).on("mock").input(x).output()
    });
    let rig = Rig::with(limited(4, 1000), MockDevice::new(), &graph).await;
    let runs: Vec<_> = (0..1000).map(|n| rig.plan.run(x(n as f32))).collect();
    assert!(join_all(runs).await.iter().all(Result::is_ok));
    assert!(served(&rig.mock).into_iter().eq((0..1000).map(|n| n as f32)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_that_arrives_as_the_last_one_ends_is_not_stranded() {
    let graph = from_x_to_y(|graph, x| graph.task("a", x, async |x, _| Ok(x)));
    let rig = Rig::with(limited(1, 2), MockDevice::new(), &graph).await;
    for round in 0..100_000 {
        let first = rig.plan.run(x(0.0));
        let abandoned = (round % 2 == 0).then(|| rig.plan.run(x(1.0)));
        (0..round % 500).for_each(|_| std::hint::spin_loop());
        let last = rig.plan.run(x(2.0).if_busy(IfBusy::Wait));
        drop(abandoned);
        assert_eq!([y(last.await), y(first.await)], [2.0, 0.0]);
    }
    rig.executor.shutdown().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_race_get_exactly_the_places_that_there_are() {
    for _ in 0..50 {
        let (rig, gate, first) = occupied(4).await;
        let (start, runtime) = (std::sync::Barrier::new(16), tokio::runtime::Handle::current());
        let call = || {
            let _inside = runtime.enter();
            start.wait();
            rig.plan.run(x(1.0))
        };
        let runs = std::thread::scope(|scope| {
            [(); 16].map(|()| scope.spawn(call)).map(|caller| caller.join().unwrap())
        });
        let gauges = rig.executor.gauges();
        assert_eq!((gauges.runs, gauges.queued_runs), (1, 4));

        gate.open();
        let refusals = join_all(runs).await.into_iter().filter_map(|result| result.err());
        assert!(refusals.map(|error| error.kind()).eq([ErrorKind::Overloaded; 12]));
        assert_eq!(y(first.await), 0.0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_callers_at_a_queue_of_one_get_an_answer_or_a_refusal() {
    let graph = from_x_to_y(|graph, x| {
        let wide: Vec<_> =
            (0..16).map(|n| mocked(graph, &format!("n{n}")).input(x).output()).collect();
        mocked(graph, "join").inputs(wide).output()
    });
    let rig = Rig::with(limited(1, 1), MockDevice::new().slots(1), &graph).await;
    let caller = |n| {
        let plan = rig.plan.clone();
        tokio::spawn(async move { (n, plan.run(x(n as f32)).await) })
    };
    let mut answered = 0;
    for (n, result) in join_all((0..1000).map(caller)).await.into_iter().map(Result::unwrap) {
        match result {
            Err(error) => assert_eq!(error.kind(), ErrorKind::Overloaded),
            outputs => answered += usize::from(y(outputs) == n as f32),
        }
    }
    assert!(answered > 0);
    assert_eq!(rig.mock.calls().len(), answered * 17);
    assert_eq!(y(rig.plan.run(x(1.0)).await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn shutting_down_and_unloading_finish_the_queue() {
    for unloads in [false, true] {
        let (rig, gate, first) = occupied(2).await;
        let queued = rig.plan.run(x(1.0));
        let mut closing = match unloads {
            true => rig.plan.unload().boxed(),
            false => rig.executor.shutdown().boxed(),
        };
        assert!(futures::poll!(&mut closing).is_pending());
        let refusal = if unloads { ErrorKind::Unloaded } else { ErrorKind::ShuttingDown };
        assert_eq!(kind(rig.plan.run(x(2.0)).now_or_never().unwrap()), refusal);
        gate.open();
        closing.await;
        assert_eq!(rig.mock.loaded_kernels(), 0);
        assert_eq!([y(first.await), y(queued.await)], [0.0, 1.0]);
    }
}

#[tokio::test(start_paused = true)]
async fn cancelling_all_runs_empties_the_queue() {
    let (rig, _gate, first) = occupied(2).await;
    let queued = rig.plan.run(x(1.0));
    rig.executor.cancel_runs();
    assert_eq!([kind(queued.await), kind(first.await)], [ErrorKind::Cancelled; 2]);
    rig.executor.shutdown().await;
    assert_eq!(served(&rig.mock), [0.0]);
}

#[test]
fn a_queued_run_fails_when_its_runtime_stops() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let (rig, gate, first) = runtime.block_on(occupied(2));
    let queued = runtime.block_on(async { [rig.plan.run(x(1.0))] });
    drop(runtime);
    for run in queued.into_iter().chain([first]) {
        assert_eq!(kind(run.now_or_never().unwrap()), ErrorKind::RuntimeUnavailable);
    }
    gate.open();
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(rig.assert_healthy());
}

#[tokio::test]
async fn a_limit_of_no_running_runs_is_refused() {
    let message = "the limit on running runs must be at least 1";
    assert_error(limited(0, 1).build(), ErrorKind::InvalidOptions, message);
    let (executor, graph) = (Executor::builder().build().unwrap(), from_x_to_y(|_, x| x));
    let loaded = executor.load_with(&graph, Limits::new().running(0)).await;
    assert_error(loaded, ErrorKind::InvalidOptions, message);
}

#[tokio::test(start_paused = true)]
async fn the_executors_limit_survives_a_narrow_plan() {
    let rig = Rig::with(limited(3, 0), MockDevice::new(), &chain(&["a"])).await;
    rig.mock.node("a").delay(MS);
    let admitted =
        async || join_all((0..5).map(|_| rig.plan.run(x(1.0)))).await.into_iter().flatten().count();
    let narrow = rig.executor.load_with(&chain(&["b"]), Limits::new().running(1)).await.unwrap();
    assert_eq!(admitted().await, 2, "one place is kept for the other plan");
    narrow.unload().await;
    assert_eq!(admitted().await, 3);
}

#[tokio::test(start_paused = true)]
async fn plans_whose_device_hangs_leave_room_for_a_healthy_one() {
    for (builder, hung_plans, runs) in [(limited(8, 100), 1, 20), (Executor::builder(), 5, 1100)] {
        let rig = Rig::with(builder, MockDevice::new(), &chain(&["healthy"])).await;
        let gate = rig.mock.node("hung").gate();
        let mut hung = Vec::new();
        for _ in 0..hung_plans {
            hung.push(rig.executor.load(&chain(&["hung"])).await.unwrap());
        }
        let stuck: Vec<_> =
            hung.iter().flat_map(|plan| (0..runs).map(|_| plan.run(x(0.0)))).collect();
        settle().await;
        for priority in [fanin::Priority::High, fanin::Priority::Low] {
            assert_eq!(y(rig.plan.run(x(1.0).priority(priority).timeout(SECOND)).await), 1.0);
        }
        gate.open();
        assert!(join_all(stuck).await.iter().all(Result::is_ok));
    }
}

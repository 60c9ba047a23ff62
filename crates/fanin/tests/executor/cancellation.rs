//! Dropping, tokens and deadlines.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use fanin::test::{CallState, Gate, MockDevice};
use fanin::{Call, CancellationToken, ErrorKind, Executor, Tensor};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::support::*;

/// A chain on a one-slot device whose work, held at the returned gate, cannot be interrupted.
async fn busy_device() -> (Rig, Gate) {
    let rig = Rig::on(MockDevice::new().slots(1).uninterruptible(), &chain(&["a", "b"])).await;
    let gate = rig.mock.node("a").gate();
    (rig, gate)
}

fn states(rig: &Rig) -> Vec<CallState> {
    rig.mock.calls().iter().map(|call| call.state).collect()
}

#[tokio::test(start_paused = true)]
async fn each_way_of_cancelling_reaches_the_first_node_and_stops_those_queued() {
    for way in ["drop", "token", "executor"] {
        let (rig, gate) = busy_device().await;
        let token = CancellationToken::new();
        let runs: Vec<_> = (0..3).map(|_| rig.plan.run(x(1.0).cancel_on(token.clone()))).collect();
        settle().await;

        if way == "drop" {
            drop(runs);
            assert!(!token.is_cancelled());
        } else {
            if way == "token" {
                token.cancel()
            } else {
                rig.executor.cancel_runs()
            }
            let kinds: Vec<_> = join_all(runs).await.into_iter().map(kind).collect();
            assert_eq!(kinds, [ErrorKind::Cancelled; 3]);
        }
        settle().await;
        let gauges = rig.executor.gauges();
        assert_eq!((gauges.runs, gauges.busy_slots, gauges.queued_calls), (1, 1, 0), "{way}");

        gate.open();
        settle().await;
        assert_eq!(states(&rig), [CallState::Cancelled], "{way}");
        rig.assert_healthy().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_slot_freed_by_a_cancelled_run_does_not_start_one_cancelled_with_it() {
    let rig = Rig::on(MockDevice::new().slots(1), &chain(&["a", "b"])).await;
    let gate = rig.mock.node("a").gate();
    let token = CancellationToken::new();
    let _runs: Vec<_> = (0..3).map(|_| rig.plan.run(x(1.0).cancel_on(token.clone()))).collect();
    settle().await;
    gate.open();
    token.cancel();
    settle().await;
    assert_eq!(rig.mock.called_nodes(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_pending_kernels_future_is_dropped() {
    let rig = Rig::new(&chain(&["a"])).await;
    let gate = rig.mock.node("a").gate();
    let run = rig.plan.run(x(1.0));
    gate.reached(1).await;
    drop(run);
    settle().await;
    assert_eq!(states(&rig), [CallState::Cancelled]);
    assert!(rig.executor.gauges().is_at_rest());
}

#[tokio::test(start_paused = true)]
async fn a_queued_run_expires_on_time_while_the_device_is_busy() {
    let (rig, gate) = busy_device().await;
    let first = rig.plan.run(x(1.0));
    let start = Instant::now();
    let second = rig.plan.run(x(2.0).timeout(50 * MS)).await;
    assert_eq!(start.elapsed(), 50 * MS);
    assert_error(second, ErrorKind::DeadlineExceeded, r#"node "a": the run's deadline passed"#);
    settle().await;
    let gauges = rig.executor.gauges();
    assert_eq!((gauges.runs, gauges.queued_calls), (1, 0));

    gate.open();
    assert_eq!(y(first.await), 1.0);
    assert_eq!(rig.mock.called_nodes(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_holds_though_nobody_polls_the_run() {
    let rig = Rig::new(&chain(&["a", "b"])).await;
    rig.mock.node("a").delay(100 * MS);
    let run =
        rig.plan.run(x(1.0).timeout(10 * MS).timeout(500 * MS).deadline(Instant::now() + 200 * MS));
    sleep(11 * MS).await;
    assert_eq!(states(&rig), [CallState::Cancelled]);
    assert!(rig.executor.gauges().is_at_rest());
    assert_eq!(kind(run.await), ErrorKind::DeadlineExceeded);
}

#[tokio::test(start_paused = true)]
async fn a_result_counts_by_when_it_was_ready_not_when_it_is_read() {
    let rig = Rig::new(&chain(&["a"])).await;
    rig.mock.node("a").delay(10 * MS);
    let [in_time, tied] = [11, 10].map(|limit| rig.plan.run(x(1.0).timeout(limit * MS)));
    sleep(100 * MS).await;
    assert_eq!(y(in_time.await), 1.0);
    assert_eq!(kind(tied.await), ErrorKind::DeadlineExceeded);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_over_before_it_starts_reaches_no_device() {
    let rig = Rig::new(&chain(&["a"])).await;
    let token = CancellationToken::new();
    token.cancel();
    assert_eq!(kind(rig.plan.run(x(1.0).cancel_on(token)).await), ErrorKind::Cancelled);
    assert_eq!(
        kind(rig.plan.run(x(1.0).timeout(Duration::ZERO)).await),
        ErrorKind::DeadlineExceeded
    );
    settle().await;
    assert!(rig.mock.calls().is_empty());
    assert_eq!(y(rig.plan.run(x(1.0).timeout(Duration::MAX)).await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_token_from_one_run_has_no_power_over_the_next() {
    let rig = Rig::new(&chain(&["a"])).await;
    let callers = CancellationToken::new();
    let kept = Arc::new(Mutex::new(Vec::new()));
    rig.mock.node("a").delay(5 * MS).reply({
        let kept = kept.clone();
        move |call| {
            kept.lock().unwrap().push(call.cancellation().clone());
            Ok(call.take_input(0)?)
        }
    });
    rig.plan.run(x(1.0)).await.unwrap();
    rig.plan.run(x(1.0).cancel_on(callers.clone())).await.unwrap();

    let next = rig.plan.run(x(2.0));
    settle().await;
    callers.cancel();
    kept.lock().unwrap().iter().for_each(CancellationToken::cancel);
    assert_eq!(y(next.await), 2.0);
    assert_eq!(rig.executor.gauges().idle_states, 1);
}

#[tokio::test]
async fn a_kernel_can_cancel_its_own_run() {
    let rig = Rig::new(&chain(&["a", "b"])).await;
    rig.mock.node("a").reply(|call| {
        call.cancellation().cancel();
        Ok(call.take_input(0)?)
    });
    assert_eq!(kind(rig.plan.run(x(1.0)).await), ErrorKind::Cancelled);
    assert_eq!(rig.mock.called_nodes(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn work_that_outlives_its_reply_delays_success_but_not_the_deadline() {
    let gate = Gate::new();
    let graph = from_x_to_y(|graph, x| {
        let gate = gate.clone();
        graph.task("early", x, async move |x: Tensor, call: Call| {
            tokio::spawn(async move {
                gate.pass().await;
                drop(call);
            });
            Ok(x)
        })
    });
    let rig = Rig::new(&graph).await;
    let mut patient = rig.plan.run(x(1.0));
    assert_eq!(kind(rig.plan.run(x(2.0).timeout(10 * MS)).await), ErrorKind::DeadlineExceeded);
    assert!(futures::poll!(&mut patient).is_pending());
    gate.open();
    assert_eq!(y(patient.await), 1.0);
}

#[tokio::test]
async fn a_stuck_closure_keeps_its_thread_and_sees_the_cancellation() {
    let (release, released) = mpsc::channel::<()>();
    let (entered, mut events) = tokio::sync::mpsc::unbounded_channel();
    let released = Mutex::new(released);
    let graph = from_x_to_y(|graph, x| {
        graph.blocking("work", x, move |x: Tensor, call| {
            if x.as_slice::<f32>()? == [13.0] {
                entered.send(call.is_cancelled())?;
                _ = released.lock().unwrap().recv();
                entered.send(call.is_cancelled() && call.cancellation().is_cancelled())?;
            }
            Ok(x)
        })
    });
    let rig = Rig::with(Executor::builder().threads(2), MockDevice::new(), &graph).await;
    let token = CancellationToken::new();
    let stuck = rig.plan.run(x(13.0).id(13).cancel_on(token.clone()));
    assert_eq!(events.recv().await, Some(false));
    token.cancel();
    assert_eq!(kind(stuck.await), ErrorKind::Cancelled);

    assert_eq!(y(rig.plan.run(x(1.0)).await), 1.0);
    assert_eq!(rig.executor.gauges().busy_slots, 1);
    let report = rig.executor.shutdown_timeout(Duration::ZERO).await.unwrap_err();
    assert_eq!(
        report.to_string(),
        r#"shutdown gave up after 0ns: run 13 of graph "test" is in "work""#
    );

    drop(release);
    rig.executor.shutdown().await;
    assert_eq!(events.try_recv(), Ok(true));
}

#[tokio::test(start_paused = true)]
async fn work_that_outlives_its_reply_hears_of_the_deadline_and_can_cancel() {
    let graph = from_x_to_y(|graph, x| {
        graph.task("early", x, async |x: Tensor, call: Call| {
            tokio::spawn(async move {
                if call.deadline().is_some() {
                    return call.cancellation().cancelled().await;
                }
                sleep(MS).await;
                call.cancellation().cancel();
                sleep(100 * MS).await;
            });
            Ok(x)
        })
    });
    let rig = Rig::new(&graph).await;
    let unpolled = rig.plan.run(x(1.0).timeout(10 * MS));
    sleep(11 * MS).await;
    assert!(rig.executor.gauges().is_at_rest());
    assert_eq!(kind(unpolled.await), ErrorKind::DeadlineExceeded);

    let start = Instant::now();
    assert_eq!((kind(rig.plan.run(x(1.0)).await), start.elapsed()), (ErrorKind::Cancelled, MS));
    rig.executor.shutdown().await;
}

#[tokio::test(start_paused = true)]
async fn a_kernel_that_uses_up_its_budget_on_every_poll_still_expires() {
    let graph = from_x_to_y(|graph, x| {
        graph.task("busy", x, async |x: Tensor, _| {
            for _ in 0..100_000 {
                tokio::task::coop::consume_budget().await;
            }
            Ok(x)
        })
    });
    let rig = Rig::new(&graph).await;
    let _unpolled = rig.plan.run(x(1.0).timeout(10 * MS));
    tokio::task::yield_now().await;
    tokio::time::advance(11 * MS).await;
    for _ in 0..10 {
        tokio::task::yield_now().await;
    }
    assert!(rig.executor.gauges().is_at_rest());
}

#[tokio::test]
async fn a_stuck_closure_does_not_delay_its_deadline_and_keeps_its_thread() {
    let (release, released) = mpsc::channel::<()>();
    let (entered, mut entries) = tokio::sync::mpsc::unbounded_channel();
    let released = Mutex::new(released);
    let graph = from_x_to_y(|graph, x| {
        graph.blocking("work", x, move |x: Tensor, _| {
            entered.send(())?;
            _ = released.lock().unwrap().recv();
            Ok(x)
        })
    });
    let rig = Rig::new(&graph).await;
    let stuck = rig.plan.run(x(1.0).timeout(3600 * SECOND));
    entries.recv().await;
    tokio::time::pause();
    assert_error(
        stuck.await,
        ErrorKind::DeadlineExceeded,
        r#"node "work": the run's deadline passed"#,
    );
    assert_eq!(rig.executor.gauges().busy_slots, 1);

    drop(release);
    rig.executor.shutdown().await;
    assert!(rig.executor.gauges().is_at_rest());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_closure_that_sees_the_deadline_first_is_named_in_the_error() {
    let graph = from_x_to_y(|graph, x| {
        graph.blocking("loop", x, |x: fanin::Tensor, call| {
            while !call.is_cancelled() {
                std::hint::spin_loop();
            }
            Ok(x)
        })
    });
    let rig = Rig::new(&graph).await;
    let error = rig.plan.run(x(1.0).timeout(SECOND)).await.unwrap_err();
    assert_eq!((error.kind(), error.node()), (ErrorKind::DeadlineExceeded, Some("loop")));
}

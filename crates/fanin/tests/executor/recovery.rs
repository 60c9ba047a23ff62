//! Attempt time-outs, retries and failover.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fanin::test::{CallState, MockDevice};
use fanin::{Batching, DType, ErrorKind, Executor, Graph, Inputs, Retry, Tensor};
use futures::future::join_all;
use tokio::time::Instant;

use crate::batching::behind;
use fanin::Request;

use crate::support::*;

/// Makes node `a` unavailable for its next calls. Returns when each call came, in milliseconds.
fn flaky(mock: &MockDevice, failures: usize) -> Arc<Mutex<Vec<u128>>> {
    let (start, times) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let seen = times.clone();
    mock.node("a").reply(move |call| {
        let mut seen = seen.lock().unwrap();
        seen.push(start.elapsed().as_millis());
        let input = call.take_input(0)?;
        if seen.len() <= failures { Err(unavailable()) } else { Ok(input) }
    });
    times
}

/// A rig with one more device, `spare`.
async fn with_spare(mock: MockDevice, graph: &Graph) -> (Rig, MockDevice) {
    let spare = MockDevice::new();
    (Rig::with(Executor::builder().device("spare", spare.clone()), mock, graph).await, spare)
}

#[tokio::test(start_paused = true)]
async fn pauses_double_up_to_the_longest() {
    let retry = Retry::new(6).backoff(100 * MS, 400 * MS);
    let rig = Rig::new(&single(|node| node.retry(retry))).await;
    let times = flaky(&rig.mock, 5);
    assert_eq!(y(rig.plan.run(x(1.0)).await), 1.0);
    let times = times.lock().unwrap();
    let pauses: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert_eq!(pauses.len(), 5);
    for (pause, full) in pauses.iter().zip([100, 200, 400, 400, 400]) {
        assert!((full / 2..=full).contains(pause), "{pauses:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_run_gets_the_last_attempts_error() {
    let rig = Rig::new(&single(|node| node.retry(Retry::new(3)))).await;
    flaky(&rig.mock, 3);
    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::Unavailable, r#"node "a": try later"#);
    assert_eq!(rig.mock.calls().len(), 3);
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn only_errors_that_are_safe_are_repeated() {
    let rig = Rig::new(&single(|node| node.retry(Retry::new(3)))).await;
    rig.mock.node("a").fail_next("bad input").panic_next("a bug");
    assert_eq!(kind(rig.plan.run(x(1.0)).await), ErrorKind::KernelFailed);
    assert_eq!(kind(rig.plan.run(x(2.0)).await), ErrorKind::Panicked);
    assert_eq!(served(&rig.mock), [1.0, 2.0]);

    let retry = Retry::new(3).only_if(|error| error.to_string().contains("busy"));
    let rig = Rig::new(&single(|node| node.retry(retry))).await;
    rig.mock.node("a").fail_next("busy").fail_next("broken");
    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::KernelFailed, r#"node "a": broken"#);
}

#[tokio::test(start_paused = true)]
async fn retries_end_with_the_deadline_and_with_the_caller() {
    let retry = Retry::new(100).backoff(80 * MS, 80 * MS);
    let rig = Rig::new(&single(|node| node.retry(retry))).await;
    flaky(&rig.mock, 1000);
    let start = Instant::now();
    assert_eq!(kind(rig.plan.run(x(1.0).timeout(30 * MS)).await), ErrorKind::Unavailable);
    assert_eq!(start.elapsed(), Duration::ZERO);

    let abandoned = rig.plan.run(x(2.0));
    settle().await;
    drop(abandoned);
    tokio::time::sleep(1000 * MS).await;
    assert_eq!(served(&rig.mock), [1.0, 2.0]);
    assert!(rig.executor.gauges().is_at_rest());
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_no_slot() {
    let graph = single(|node| node.retry(Retry::new(2)));
    let rig = Rig::on(MockDevice::new().slots(1), &graph).await;
    flaky(&rig.mock, 1);
    join_all([1.0, 2.0].map(|n| rig.plan.run(x(n)))).await;
    assert_eq!(served(&rig.mock), [1.0, 2.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_hung_attempt_is_given_up_and_its_device_hears_of_it() {
    let rig = Rig::new(&single(|node| node.attempt_timeout(20 * MS))).await;
    let (_gate, start) = (rig.mock.node("a").gate(), Instant::now());
    let message = r#"node "a": an attempt did not fit in 20ms"#;
    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::AttemptTimedOut, message);
    assert_eq!((start.elapsed(), rig.mock.calls()[0].state), (20 * MS, CallState::Cancelled));
    assert_eq!(kind(rig.plan.run(x(1.0).timeout(9 * MS)).await), ErrorKind::DeadlineExceeded);
}

#[tokio::test(start_paused = true)]
async fn a_run_answers_from_another_replica_while_its_first_attempt_is_stuck() {
    let graph =
        single(|node| node.on_any(["mock", "spare"]).attempt_timeout(20 * MS).retry(Retry::new(2)));
    let (rig, spare) = with_spare(MockDevice::new().slots(1).uninterruptible(), &graph).await;
    let gate = rig.mock.node("a").gate();
    rig.mock.node("a").reply(|call| {
        let mut late = call.alloc_output(0, DType::F32, [1])?;
        late.as_mut_slice()?[0] = -1.0_f32;
        Ok(late)
    });
    let start = Instant::now();
    let outputs = rig.plan.run(x(1.0).output_into("y", vec![0.0_f32])).await.unwrap();
    assert_eq!((start.elapsed(), served(&spare)), (20 * MS, vec![1.0]));
    assert_eq!(rig.executor.gauges().busy_slots, 1);
    assert!(rig.executor.shutdown_timeout(MS).await.is_err());

    gate.open();
    rig.executor.shutdown().await;
    assert_eq!(number(&outputs, "y"), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_fallback_gets_only_what_the_nodes_own_device_cannot_do() {
    let (rig, spare) = with_spare(MockDevice::new(), &single(|node| node.fallback("spare"))).await;
    let start = Instant::now();
    flaky(&rig.mock, 1);
    assert_eq!([y(rig.plan.run(x(1.0)).await), y(rig.plan.run(x(2.0)).await)], [1.0, 2.0]);

    let gate = rig.mock.node("a").gate();
    let caught = rig.plan.run(x(3.0));
    gate.reached(1).await;
    rig.mock.fail("fell off the bus");
    assert_eq!([y(caught.await), y(rig.plan.run(x(4.0)).await)], [3.0, 4.0]);
    rig.plan.check_ready().unwrap();

    rig.mock.recover();
    gate.open();
    assert_eq!(y(rig.plan.run(x(5.0)).await), 5.0);
    assert_eq!(served(&rig.mock), [1.0, 2.0, 3.0, 5.0]);
    assert_eq!((served(&spare), start.elapsed()), (vec![1.0, 3.0, 4.0], Duration::ZERO));

    flaky(&rig.mock, 9);
    flaky(&spare, 9);
    assert_eq!(kind(rig.plan.run(x(6.0)).await), ErrorKind::Unavailable);
    assert_eq!((rig.mock.calls().len(), spare.calls().len()), (5, 4));
}

#[tokio::test(start_paused = true)]
async fn the_members_of_a_batch_fail_over() {
    let graph = single(|node| node.batch(Batching::new(8)).fallback("spare"));
    let (rig, spare) = with_spare(MockDevice::new().slots(1), &graph).await;
    let (gate, runs) = behind(&rig, x(0.0), vec![x(1.0), x(2.0)]).await;
    gate.reached(2).await;
    rig.mock.fail("fell off the bus");
    assert!(join_all(runs).await.into_iter().map(y).eq([1.0, 2.0]));
    assert_eq!(batches(&spare).concat().iter().sum::<f32>(), 3.0);
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_works_in_place_gets_fresh_inputs_on_each_attempt() {
    let attempts = Arc::new(AtomicUsize::new(0));
    let graph = from_x_to_y(|graph, x| {
        let inputs = x.with(|node| node.retry(Retry::new(3)));
        graph.task("a", inputs, async move |x: Tensor, _| {
            let mut x = x.into_mut()?;
            x.as_mut_slice::<f32>()?[0] += 1.0;
            if attempts.fetch_add(1, SeqCst) < 2 { Err(unavailable()) } else { Ok(x.freeze()) }
        })
    });
    assert_eq!(y(Rig::new(&graph).await.plan.run(x(1.0)).await), 2.0);
}

#[tokio::test]
async fn senseless_options_are_refused() {
    let rig = Rig::new(&chain(&["a"])).await;
    let load = async |graph: Graph| rig.executor.load(&graph).await;
    let none = load(single(|node| node.retry(Retry::new(0)))).await;
    assert_error(none, ErrorKind::InvalidGraph, r#"node "a": a retry needs at least 1 attempt"#);
    let shrinking = load(single(|node| node.retry(Retry::new(2).backoff(2 * MS, MS)))).await;
    let message = r#"node "a": its first pause, 2ms, is over its longest, 1ms"#;
    assert_error(shrinking, ErrorKind::InvalidGraph, message);
    assert_eq!(kind(load(single(|node| node.fallback("nowhere"))).await), ErrorKind::UnknownDevice);

    let endless = Retry::new(u32::MAX).backoff(Duration::MAX, Duration::MAX);
    let plan = load(single(|node| node.retry(endless).attempt_timeout(Duration::MAX))).await;
    flaky(&rig.mock, 1);
    let run = plan.unwrap().run(x(1.0).timeout(Duration::from_secs(60)));
    assert_eq!(kind(run.await), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn a_split_request_fails_over_to_the_healthy_replica() {
    for rows in [2, 4, 8] {
        let graph = single(|node| {
            node.on_any(["mock", "good"]).batch(Batching::new(2)).retry(Retry::new(2))
        });
        let good = MockDevice::new();
        let builder = Executor::builder().device("good", good.clone());
        let rig = Rig::with(builder, MockDevice::new(), &graph).await;
        good.node("a").delay(MS);
        rig.mock.node("a").delay(MS).reply(|_| Err::<Tensor, _>(unavailable()));
        let mut failed = 0;
        for _ in 0..10 {
            let run = rig.plan.run(Request::new().input("x", vec![1.0_f32; rows]));
            failed += usize::from(run.await.is_err());
        }
        assert_eq!(failed, 0, "{rows} rows");
    }
}

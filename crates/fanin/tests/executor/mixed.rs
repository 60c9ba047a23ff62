//! Seeded traffic through batching, retries, replicas, nesting, sequences, swaps and shutdown at once.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use fanin::test::MockDevice;
use fanin::{Batching, ErrorKind, Outputs, Priority, Program, Request, Retry};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{sleep, timeout};

use crate::support::*;

/// Returns how many callers got their answers.
async fn stress(seed: u64) -> usize {
    let mut random = StdRng::seed_from_u64(seed);
    let mocks = [(); 3].map(|()| {
        let mock = MockDevice::new().slots(random.random_range(1..3));
        if random.random_bool(0.5) { mock.uninterruptible() } else { mock }
    });
    for (index, mock) in mocks.iter().enumerate() {
        for name in ["a", "b"] {
            let count = AtomicUsize::new(index);
            mock.node(name).delay(random.random_range(0..4) * MS).reply(move |call| {
                let input = call.take_input(0)?;
                anyhow::ensure!(numbers(&input).iter().all(|&n| n >= 0.0), "bad row");
                if count.fetch_add(1, SeqCst).is_multiple_of(7) {
                    Err(unavailable())
                } else {
                    Ok(input)
                }
            });
        }
    }
    let mut make = || {
        let mut options = |node: fanin::graph::NodeBuilder<'_>, x| {
            let wait = random.random_range(0..2) * MS;
            let mut node = node.batch(Batching::new(random.random_range(1..6)).wait(wait));
            if random.random_bool(0.6) {
                node = node.retry(Retry::new(3).backoff(MS, 2 * MS))
            }
            if random.random_bool(0.5) {
                node = node.attempt_timeout(random.random_range(2..20) * MS)
            }
            node.input(x).output()
        };
        let inner = from_x_to_y(|graph, x| options(mocked(graph, "b").fallback("spare"), x));
        from_x_to_y(|graph, x| {
            let a = options(mocked(graph, "a").on_any(["mock", "two"]).fallback("spare"), x);
            let b = options(graph.node("inner", Program::graph(&inner)), a);
            if seed.is_multiple_of(3) { ordered(graph, "c", b) } else { b }
        })
    };
    let graphs = [make(), make()];
    let builder = limited(random.random_range(1..20), 20).refuse_early(random.random_bool(0.5));
    let builder = builder.device("two", mocks[1].clone()).device("spare", mocks[2].clone());
    let rig = Rig::with(builder, mocks[0].clone(), &graphs[0]).await;
    let mut tasks = Vec::new();
    for n in 0..80 {
        let is_bad = random.random_bool(0.05);
        let rows: Vec<f32> = (0..random.random_range(1..8))
            .map(|row| if is_bad { -1.0 } else { (n * 10 + row) as f32 })
            .collect();
        let priority = [Priority::Low, Priority::Normal, Priority::High][random.random_range(0..3)];
        let mut terms = Request::new().priority(priority);
        if random.random_bool(0.4) {
            terms = terms.timeout(random.random_range(1..60) * MS)
        }
        let patience =
            if random.random_bool(0.2) { random.random_range(0..20) * MS } else { 9999 * SECOND };
        let (plan, is_sequence) = (rig.plan.clone(), random.random_bool(0.15));
        tasks.push(tokio::spawn(timeout(patience, async move {
            let check = |outputs: Outputs| {
                assert_eq!(numbers(outputs.tensor("y").unwrap()), rows, "seed {seed}");
                outputs.version()
            };
            let result = async {
                if !is_sequence {
                    return plan.run(terms.input("x", rows.clone())).await.map(check).map(drop);
                }
                let (sequence, mut versions) = (plan.sequence(terms).await?, Vec::new());
                for _ in 0..3 {
                    let step = sequence.run(Request::new().input("x", rows.clone())).await;
                    let refusals = [ErrorKind::ShuttingDown, ErrorKind::Overloaded];
                    assert!(
                        !step.as_ref().is_err_and(|it| refusals.contains(&it.kind())),
                        "seed {seed}: {step:?}"
                    );
                    versions.push(check(step?));
                }
                assert!(versions.iter().all(|&it| it == versions[0]));
                Ok(())
            }
            .await;
            if let Err(error) = &result {
                assert!(is_bad || error.kind() != ErrorKind::KernelFailed, "seed {seed}: {error}");
                assert!(error.kind() != ErrorKind::Cancelled, "seed {seed}: {error}");
            }
            result.map_err(|error| error.kind())
        })));
        match random.random_range(0..40) {
            0 => drop(rig.plan.replace(&graphs[n % 2]).await),
            1 => mocks[n % 2].fail("lost"),
            2 | 3 => mocks.iter().for_each(MockDevice::recover),
            4..20 => sleep(MS).await,
            _ => {}
        }
    }
    rig.executor.shutdown().await;
    let outcomes = futures::future::try_join_all(tasks).await.unwrap();
    assert!(rig.executor.gauges().is_at_rest(), "seed {seed}");
    assert!(mocks.iter().all(|mock| mock.loaded_kernels() == 0), "seed {seed}");
    outcomes.iter().filter(|outcome| matches!(outcome, Ok(Ok(())))).count()
}

#[tokio::test(start_paused = true)]
async fn under_a_paused_clock() {
    let mut answered = 0;
    for seed in 0..100 {
        answered += stress(seed).await;
    }
    assert!(answered > 1000, "{answered}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn on_several_threads() {
    let answered = join_all((1000..1010).map(stress)).await;
    assert!(answered.iter().any(|&count| count > 0));
}

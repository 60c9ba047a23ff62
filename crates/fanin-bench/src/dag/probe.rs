//! Proves, before timing, that a contender runs every node once and after its parents.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::Shape;

/// What every contender's nodes call. While timing it is `None`, and does nothing.
#[derive(Clone, Copy, Default)]
pub struct Probe(Option<&'static Visits>);

struct Visits {
    parents: Vec<Vec<usize>>,
    finished: Vec<AtomicUsize>,
    too_early: AtomicUsize,
}

impl Probe {
    /// Leaks its counters, so that carrying a probe costs the timed nodes no reference counting.
    pub fn watching(shape: &Shape) -> Self {
        let finished = shape.parents.iter().map(|_| AtomicUsize::new(0)).collect();
        Self(Some(Box::leak(Box::new(Visits {
            parents: shape.parents.clone(),
            finished,
            too_early: 0.into(),
        }))))
    }

    pub async fn visit(self, node: usize) {
        if let Some(visits) = self.0 {
            Box::pin(visits.record(node)).await;
        }
    }

    pub fn verify(self, runs: usize) -> anyhow::Result<()> {
        let Some(visits) = self.0 else { anyhow::bail!("the probe watched nothing") };
        anyhow::ensure!(visits.too_early.load(SeqCst) == 0, "a node ran before its parent");
        let each_once = visits.finished.iter().all(|finished| finished.load(SeqCst) == runs);
        anyhow::ensure!(each_once, "a node did not run exactly once in each run");
        Ok(())
    }
}

impl Visits {
    async fn record(&self, node: usize) {
        let run = self.finished[node].load(SeqCst);
        if self.parents[node].iter().any(|&parent| self.finished[parent].load(SeqCst) != run + 1) {
            self.too_early.fetch_add(1, SeqCst);
        }
        // Gives a child that does not wait the chance to show it.
        tokio::task::yield_now().await;
        self.finished[node].fetch_add(1, SeqCst);
    }
}

#[tokio::test]
async fn a_contender_that_does_not_wait_or_skips_a_node_is_caught() {
    let probe = Probe::watching(&Shape::chain(2));
    tokio::join!(biased; probe.visit(0), probe.visit(1));
    assert_eq!(probe.verify(1).unwrap_err().to_string(), "a node ran before its parent");

    let probe = Probe::watching(&Shape::chain(2));
    probe.visit(0).await;
    assert!(probe.verify(1).is_err());
    probe.visit(1).await;
    probe.verify(1).unwrap();
}

//! What callers do, and whether what they hear is true.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fanin::queue::{Queue, QueueOptions};
use fanin::{
    CancellationToken, DType, ErrorKind, IfBusy, Outputs, Plan, Priority, Request, Spec, Tensor,
};
use futures::{FutureExt, StreamExt};
use rand::RngExt;
use rand::rngs::StdRng;

use crate::formula::{Formula, POISON};
use crate::tally::{ANSWERED, Tally};

/// What has been done to the executor so far. Each is raised just before.
#[derive(Default)]
pub struct Deeds {
    pub lost_a_device: AtomicBool,
    pub cancelled_all: AtomicBool,
    pub closed: AtomicBool,
    pub dropped_the_runtime: AtomicBool,
}

pub struct Stage {
    pub seed: u64,
    pub plan: Plan,
    /// Versions of the plan take turns between them.
    pub formulas: [Formula; 2],
    pub deeds: Deeds,
    pub refuses_early: bool,
}

pub struct Caller<'a> {
    pub stage: &'a Stage,
    pub random: StdRng,
    pub tally: Tally,
}

#[derive(Default)]
struct Terms {
    deadline: Option<Instant>,
    token: CancellationToken,
}

impl Caller<'_> {
    pub async fn call(&mut self) {
        match self.random.random_range(0..40) {
            0 => self.stream_a_queue().await,
            1 | 2 => self.run_a_sequence().await,
            3..7 => self.read_items().await,
            _ => self.run_once().await,
        }
    }

    fn rows(&mut self) -> Vec<u64> {
        // Some come again and again, for the caches.
        if self.random.random_bool(0.3) {
            return vec![self.random.random_range(0..4)];
        }
        (0..self.random.random_range(1..4)).map(|_| self.random.random()).collect()
    }

    fn terms(&mut self) -> (Request, Terms) {
        let (random, mut terms) = (&mut self.random, Terms::default());
        let mut request = Request::new()
            .priority([Priority::Low, Priority::Normal, Priority::High][random.random_range(0..3)])
            .if_busy(if random.random_bool(0.05) { IfBusy::Refuse } else { IfBusy::Queue });
        if random.random_bool(0.2) {
            let deadline = Instant::now() + Duration::from_micros(random.random_range(0..5000));
            request = request.deadline(*terms.deadline.insert(deadline));
        }
        if random.random_bool(0.2) {
            request = request.cancel_on(terms.token.clone());
        }
        if random.random_bool(0.5) {
            request = request.tenant(random.random_range(0..6).to_string());
        }
        (request, terms)
    }

    /// The items are the first elements of `y`, each once, however the run ends.
    async fn read_items(&mut self) {
        let (rows, (request, terms)) = (self.rows(), self.terms());
        let mut stream =
            self.stage.plan.run_streaming::<u64>(request.input("x", rows.clone()), "items");
        let early =
            if self.random.random() { stream.output::<Tensor>("y").await.ok() } else { None };
        let mut items = Vec::new();
        while let Some(Ok(item)) = stream.next().await {
            items.push(item);
            if self.random.random_bool(0.1) {
                return self.tally.count("Dropped");
            }
        }
        let result = stream.finish().await;
        let is_start_of = |formula: &Formula| {
            let expected = rows.iter().map(|&x| formula.evaluate(x, &mut Vec::new()));
            expected.take(items.len()).eq(items.iter().copied().map(Some))
        };
        assert!(self.stage.formulas.iter().any(is_start_of), "seed {}", self.stage.seed);
        for y in early.iter().chain(result.iter().map(|outputs| outputs.tensor("y").unwrap())) {
            assert_eq!(y.as_slice::<u64>().unwrap(), items, "seed {}", self.stage.seed);
        }
        self.judge(&rows, &terms, result);
    }

    async fn run_once(&mut self) {
        let (rows, (request, terms)) = (self.rows(), self.terms());
        let mut run = self.stage.plan.run(request.input("x", rows.clone()));
        if self.random.random_bool(0.2) {
            for _ in 0..self.random.random_range(0..4) {
                tokio::task::yield_now().await;
            }
            if self.random.random_bool(0.5) {
                return match (&mut run).now_or_never() {
                    Some(result) => _ = self.judge(&rows, &terms, result),
                    None => self.tally.count("Dropped"),
                };
            }
            terms.token.cancel();
        }
        self.judge(&rows, &terms, run.await);
    }

    async fn run_a_sequence(&mut self) {
        let (request, terms) = self.terms();
        let sequence = match self.stage.plan.sequence(request).await {
            Ok(sequence) => sequence,
            Err(error) => {
                self.judge(&[], &terms, Err(error));
                return;
            }
        };
        let mut versions = Vec::new();
        for _ in 0..3 {
            let rows = self.rows();
            let result = sequence.run(Request::new().input("x", rows.clone())).await;
            let refusals = [ErrorKind::Overloaded, ErrorKind::ShuttingDown, ErrorKind::Unloaded];
            assert!(!result.as_ref().is_err_and(|it| refusals.contains(&it.kind())), "{result:?}");
            versions.extend(self.judge(&rows, &terms, result));
        }
        assert!(versions.iter().all(|&version| version == versions[0]), "seed {}", self.stage.seed);
    }

    async fn stream_a_queue(&mut self) {
        let batches: Vec<_> = (0..5).map(|_| self.rows()).collect();
        let queue =
            Queue::new("rows", QueueOptions::new().tensor("x", Spec::of(DType::U64))).unwrap();
        let (producer, pushed) = (queue.producer("caller").unwrap(), batches.clone());
        let pushing = async move {
            for rows in pushed {
                producer.push(Tensor::from(rows)).await.unwrap();
            }
        };
        let results =
            self.stage.plan.stream(queue.consumer().into_requests(), 3).collect::<Vec<_>>();
        let ((), results) = tokio::join!(pushing, results);
        assert_eq!(results.len(), batches.len(), "seed {}", self.stage.seed);
        for (rows, result) in batches.iter().zip(results) {
            self.judge(rows, &Terms::default(), result);
        }
    }

    /// Returns the version that answered.
    fn judge(
        &mut self,
        rows: &[u64],
        terms: &Terms,
        result: fanin::Result<Outputs>,
    ) -> Option<u64> {
        let (Stage { seed, formulas, deeds, refuses_early, .. }, mut poisons) =
            (self.stage, Vec::new());
        let mut evaluate = |formula: &Formula| -> Vec<_> {
            rows.iter().map(|&x| formula.evaluate(x, &mut poisons)).collect()
        };
        let expected = formulas.each_ref().map(&mut evaluate);
        let error = match result {
            Ok(outputs) => {
                let got = outputs
                    .tensor("y")
                    .unwrap()
                    .as_slice::<u64>()
                    .unwrap()
                    .iter()
                    .copied()
                    .map(Some);
                assert!(
                    got.eq(expected[(outputs.version() as usize - 1) % 2].clone()),
                    "seed {seed}"
                );
                self.tally.count(ANSWERED);
                return Some(outputs.version());
            }
            Err(error) => error,
        };
        let is_true = match error.kind() {
            ErrorKind::KernelFailed | ErrorKind::Panicked => {
                poisons.iter().any(|own| error.to_string().contains(&format!("{POISON} {own}")))
            }
            ErrorKind::DeadlineExceeded => {
                terms.deadline.is_some_and(|it| *refuses_early || it <= Instant::now())
            }
            ErrorKind::Cancelled => terms.token.is_cancelled() || deeds.cancelled_all.load(SeqCst),
            ErrorKind::DeviceLost => deeds.lost_a_device.load(SeqCst),
            ErrorKind::ShuttingDown | ErrorKind::Unloaded => deeds.closed.load(SeqCst),
            ErrorKind::RuntimeUnavailable => deeds.dropped_the_runtime.load(SeqCst),
            // These depend on the load and on chance.
            ErrorKind::Overloaded | ErrorKind::Unavailable | ErrorKind::AttemptTimedOut => true,
            _ => false,
        };
        assert!(is_true, "seed {seed}: {error:?}");
        self.tally.count(format!("{:?}", error.kind()));
        None
    }
}

//! What an expert writes: a bounded queue, expired work dropped, and batches grouped by length.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use fanin::async_trait;
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Engine, Service};

/// The defaults are the best of a sweep on two cores.
#[derive(clap::Args, Clone, Copy)]
pub(super) struct Tuning {
    /// The length of hand-tuned's queue.
    #[arg(long, default_value = "48")]
    queue: NonZeroUsize,
    /// The most tokens in one of its batches.
    #[arg(long, default_value = "128")]
    batch_tokens: usize,
    /// How many lengths share one of its groups.
    #[arg(long, default_value = "8")]
    group_width: NonZeroUsize,
    /// Its threads that call the engine. The default is `--threads`.
    #[arg(long)]
    workers: Option<NonZeroUsize>,
}

struct Job {
    tokens: Vec<i32>,
    deadline: Instant,
    answer: oneshot::Sender<Vec<f32>>,
    _pending: TaskTrackerToken,
}

struct Queue {
    jobs: Mutex<VecDeque<Job>>,
    has_jobs: Condvar,
    tuning: Tuning,
}

pub(super) struct HandTuned {
    engine: Arc<Engine>,
    queue: Arc<Queue>,
    pending: TaskTracker,
}

impl HandTuned {
    /// Its threads last as long as the process.
    pub(super) fn start(engine: &Arc<Engine>, tuning: Tuning, threads: usize) -> Self {
        let queue = Arc::new(Queue { jobs: Mutex::default(), has_jobs: Condvar::new(), tuning });
        for _ in 0..tuning.workers.map_or(threads, NonZeroUsize::get) {
            let (engine, queue) = (engine.clone(), queue.clone());
            std::thread::spawn(move || queue.serve(&engine));
        }
        let pending = TaskTracker::new();
        pending.close();
        Self { engine: engine.clone(), queue, pending }
    }
}

impl Queue {
    fn serve(&self, engine: &Engine) {
        loop {
            let batch = self.next_batch();
            let rows: Vec<_> = batch.iter().map(|job| &job.tokens[..]).collect();
            let embeddings = engine.encode(&rows).expect("the engine has run such rows before");
            batch.into_iter().zip(embeddings).for_each(|(job, it)| _ = job.answer.send(it));
        }
    }

    /// The oldest job, and others of its group.
    fn next_batch(&self) -> Vec<Job> {
        let is_idle = |jobs: &mut VecDeque<Job>| {
            let now = Instant::now();
            jobs.retain(|job| job.deadline > now);
            jobs.is_empty()
        };
        let mut jobs = self.has_jobs.wait_while(self.jobs.lock().unwrap(), is_idle).unwrap();
        let group = |job: &Job| job.tokens.len().div_ceil(self.tuning.group_width.get());
        let (own, most) = (group(&jobs[0]), self.tuning.batch_tokens / jobs[0].tokens.len());
        let mut batch = Vec::new();
        while batch.len() < most.max(1)
            && let Some(next) = jobs.iter().position(|job| group(job) == own)
        {
            batch.extend(jobs.remove(next));
        }
        batch
    }
}

#[async_trait]
impl Service for HandTuned {
    async fn embed(&self, text: Arc<str>, deadline: Instant) -> anyhow::Result<Option<Vec<f32>>> {
        let is_full = || self.queue.jobs.lock().unwrap().len() >= self.queue.tuning.queue.get();
        if is_full() {
            return Ok(None);
        }
        let (tokens, (answer, answered)) = (self.engine.tokenize(&text)?, oneshot::channel());
        let job = Job { tokens, deadline, answer, _pending: self.pending.token() };
        self.queue.jobs.lock().unwrap().push_back(job);
        self.queue.has_jobs.notify_one();
        Ok(tokio::time::timeout_at(deadline.into(), answered).await.ok().and_then(Result::ok))
    }

    async fn drain(&self) {
        self.pending.wait().await;
    }
}

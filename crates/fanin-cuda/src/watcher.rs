//! The device's own thread: it watches events, ends jobs, and does whatever waits for the GPU.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use fanin::{Error, ErrorKind, Health};
use parking_lot::Mutex;

use crate::driver::Driver;
use crate::memory::Pool;
use crate::stream::{Job, Mark, Stream};

/// How long it spins after a job has come or gone. Waking it takes longer than a small kernel.
const SPIN: Duration = Duration::from_micros(200);
/// How long it then sleeps between looks at work that is in flight.
const NAP: Duration = Duration::from_micros(50);
/// Chores wait for the GPU to be idle, but no longer than this.
const CHORES_DUE: Duration = Duration::from_secs(1);

/// What the watcher shares with those who submit.
pub(crate) struct Watched {
    pub(crate) driver: Arc<dyn Driver>,
    /// Those for calls, and last the one for queues.
    pub(crate) streams: Vec<Arc<Stream>>,
    pub(crate) device_memory: Arc<Pool>,
    pub(crate) pinned_memory: Arc<Pool>,
    pub(crate) fault: OnceLock<Error>,
    /// One for each live kernel.
    pub(crate) health: Mutex<Vec<Weak<Health>>>,
    /// What may wait for the GPU when it is dropped.
    pub(crate) garbage: Mutex<Vec<Box<dyn Any + Send>>>,
    /// Set once nobody can submit any more.
    pub(crate) is_closed: AtomicBool,
}

impl Watched {
    pub(crate) fn watch(self: &Arc<Self>) {
        let mut helper = None::<thread::JoinHandle<()>>;
        let mut marks = vec![None; self.streams.len()];
        let (mut ended, mut last_news, mut last_chores) =
            (Vec::new(), Instant::now(), Instant::now());
        loop {
            // Before looking, so that no job can come between the two.
            let is_closed = self.is_closed.load(Acquire);
            let has_news = self.look(&mut marks, &mut ended);
            let (is_idle, now) = (!self.streams.iter().any(|it| it.has_jobs()), Instant::now());
            if has_news {
                last_news = now;
            }
            let is_spinning = now - last_news < SPIN;
            if is_idle && !is_spinning {
                self.do_chores();
                last_chores = now;
            } else if now - last_chores > CHORES_DUE
                && helper.as_ref().is_none_or(|it| it.is_finished())
            {
                // They wait for the GPU's longest kernel, and calls that have ended must not.
                let watched = self.clone();
                (helper, last_chores) =
                    (thread::Builder::new().spawn(move || watched.do_chores()).ok(), now);
            }
            match (is_idle, is_spinning) {
                (true, _) if is_closed => return,
                (_, true) => std::hint::spin_loop(),
                (false, false) => thread::park_timeout(NAP),
                (true, false) => thread::park(),
            }
        }
    }

    /// Ends the jobs that have ended. Returns whether any has come or gone.
    fn look(&self, marks: &mut [Option<Mark>], ended: &mut Vec<Job>) -> bool {
        let mut has_news = false;
        for (stream, mark) in self.streams.iter().zip(marks).filter(|(it, _)| it.has_jobs()) {
            has_news |= mark.is_none();
            let outcome = match self.fault.get() {
                Some(fault) => Err(fault.clone()),
                None => self.advance(stream, mark, ended).map_err(|cause| self.fail(&cause)),
            };
            if outcome.is_err() {
                stream.abandon(ended);
                self.driver.quiesce();
            }
            has_news |= !ended.is_empty();
            for job in ended.drain(..) {
                // It drops users' values, whose panic must not strand every other job.
                _ = catch_unwind(AssertUnwindSafe(|| job(outcome.clone())));
            }
        }
        has_news
    }

    fn advance(
        &self,
        stream: &Stream,
        watched: &mut Option<Mark>,
        ended: &mut Vec<Job>,
    ) -> anyhow::Result<()> {
        let mark = watched.take().map_or_else(|| stream.next_mark(), Ok)?;
        match self.driver.is_reached(mark.event)? {
            true => stream.pass_mark(ended),
            false => *watched = Some(mark),
        }
        Ok(())
    }

    fn fail(&self, cause: &anyhow::Error) -> Error {
        let message = format!("GPU {} has failed: {cause}", self.driver.info().ordinal);
        let fault = self.fault.get_or_init(|| Error::new(ErrorKind::DeviceLost, message));
        let executors: Vec<_> = self.health.lock().iter().filter_map(Weak::upgrade).collect();
        executors.iter().for_each(|health| _ = health.fail(fault.clone()));
        fault.clone()
    }

    fn do_chores(&self) {
        let garbage = std::mem::take(&mut *self.garbage.lock());
        drop(garbage);
        self.device_memory.trim();
        self.pinned_memory.trim();
    }
}

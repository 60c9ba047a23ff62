//! The life of one thread.

use std::cell::{Cell, OnceCell};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crossbeam_deque::{Steal, Stealer, Worker};

use crate::JobError;
use crate::denormals::Mode;
use crate::fork::Seat;
use crate::job::{Work, contain};
use crate::pool::Shared;

/// Once in this many jobs a worker looks outside first, and once at another worker's queue, so that
/// jobs which spawn jobs starve nobody.
const FAIRNESS: usize = 32;

/// Help that is over sooner than this cost its launch more in shared cache lines than it saved.
const WORTHWHILE_HELP: Duration = Duration::from_micros(2);
/// After such help a worker ignores launches for twice as long as last time, up to this.
const LONGEST_RELUCTANCE: Duration = Duration::from_micros(16);

type Hook = Arc<dyn Fn(usize) + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Setup {
    pub(crate) on_start: Option<Hook>,
    pub(crate) on_stop: Option<Hook>,
    pub(crate) low_priority: bool,
}

pub(crate) struct Local {
    shared: Arc<Shared>,
    pub(crate) index: usize,
    pub(crate) queue: Worker<Work>,
    /// Cleared after the last job, when nothing would take work from `queue` any more.
    is_serving: Cell<bool>,
}

thread_local!(static CURRENT: OnceCell<Local> = const { OnceCell::new() });

/// Calls `action` with this thread's worker, if it serves that pool.
#[inline]
pub(crate) fn with_current<R>(shared: &Shared, action: impl FnOnce(&Local) -> R) -> Option<R> {
    let serves = |local: &&Local| std::ptr::eq(&*local.shared, shared) && local.is_serving.get();
    CURRENT.try_with(|current| current.get().filter(serves).map(action)).ok()?
}

pub(crate) fn live(
    shared: Arc<Shared>,
    index: usize,
    queue: Worker<Work>,
    setup: &Setup,
    report: mpsc::Sender<io::Result<()>>,
) {
    // Either way, as a thread inherits the mode of the one that started it.
    let _mode = Mode::set(shared.flushes_denormals);
    CURRENT.with(|current| {
        let local = current.get_or_init(|| Local { shared, index, queue, is_serving: true.into() });
        let started = local.start(setup);
        let has_started = started.is_ok();
        _ = report.send(started);
        drop(report);

        if has_started {
            local.serve();
            local.is_serving.set(false);
            setup.on_stop.iter().for_each(|hook| contain(|| hook(index)));
        }
        local.shared.placer.depart(index);
        local.shared.worker_exited();
    });
}

enum Found {
    Job(Work),
    Launch(Seat),
}

impl Local {
    fn start(&self, setup: &Setup) -> io::Result<()> {
        self.shared.placer.arrive(self.index)?;
        if setup.low_priority {
            crate::priority::lower().map_err(|cause| {
                io::Error::other(format!("cannot lower a thread's priority: {cause}"))
            })?;
        }
        catch_unwind(AssertUnwindSafe(|| setup.on_start.iter().for_each(|hook| hook(self.index))))
            .map_err(|payload| {
                io::Error::other(format!("a start hook {}", JobError::from_panic(&*payload)))
            })
    }

    fn serve(&self) {
        let sleep = &self.shared.sleep;
        let mut reluctance = Duration::ZERO;
        for turn in (0..FAIRNESS * self.shared.stealers.len()).cycle() {
            let mut found = self.find(turn);
            if found.is_none() {
                sleep.start_searching();
                found = self.search(Duration::ZERO);
            }
            while let Some(Found::Launch(mut seat)) = found {
                let start = Instant::now();
                contain(|| seat.help(self.index));
                // Before the launch can return, or its caller's next would wake another worker.
                sleep.start_searching();
                drop(seat);
                reluctance = match start.elapsed() {
                    help if help < WORTHWHILE_HELP => {
                        (reluctance * 2).clamp(WORTHWHILE_HELP, LONGEST_RELUCTANCE)
                    }
                    _ => Duration::ZERO,
                };
                found = self.search(reluctance);
            }
            let Some(Found::Job(work)) = found else { return };
            contain(work);
        }
    }

    /// From searching to busy: spins, then sleeps, until there is work. `None` when the pool has ended.
    fn search(&self, reluctance: Duration) -> Option<Found> {
        let (sleep, has_work) = (&self.shared.sleep, || self.shared.has_work());
        let mut spin = self.shared.spinner();
        // A job first, or one launch after another would starve them all.
        let mut found = self.find_job(0).map(Found::Job);
        if !reluctance.is_zero() {
            let start = Instant::now();
            while found.is_none() && start.elapsed() < reluctance && spin() {
                found = self.find_job(0).map(Found::Job);
            }
        }
        loop {
            if let Some(found) = found.or_else(|| self.find(0)) {
                sleep.found_work(has_work);
                return Some(found);
            }
            found = None;
            if !spin() {
                sleep.sleep(has_work).then_some(())?;
                spin = self.shared.spinner();
            }
        }
    }

    /// May miss work that another thread is taking too; the check before sleeping does not.
    #[inline]
    fn find(&self, turn: usize) -> Option<Found> {
        // A launch comes first, because its caller is a thread that waits.
        let seat = self.shared.board.take_seat().map(Found::Launch);
        seat.or_else(|| self.find_job(turn).map(Found::Job))
    }

    #[inline]
    fn find_job(&self, turn: usize) -> Option<Work> {
        // One at a time: a batch would wait behind whichever of its jobs is long.
        let outside = || self.shared.injector.steal().success();
        let stolen = || self.steal(turn / FAIRNESS);
        let fair = match turn % FAIRNESS {
            0 => outside(),
            1 => stolen(),
            _ => None,
        };
        fair.or_else(|| self.queue.pop()).or_else(outside).or_else(stolen)
    }

    fn steal(&self, skip: usize) -> Option<Work> {
        let stealers = &self.shared.stealers;
        let (before, after) = stealers.split_at((self.index + skip) % stealers.len());
        let victims = after.iter().chain(before).filter(|victim| !victim.is_empty());
        victims.map(Stealer::steal).find_map(Steal::success)
    }
}

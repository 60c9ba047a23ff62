//! Checks the source of admission under every interleaving and memory ordering that loom can reach.
//! A waiter that is stranded shows as a deadlock.

#![expect(dead_code, reason = "the executor uses more of these files than the protocol does")]

#[path = "../src/admission/line.rs"]
mod line;
#[path = "../src/admission/options.rs"]
mod options;
#[path = "../src/admission/ticket.rs"]
mod ticket;
#[path = "../src/admission/turnstile.rs"]
mod turnstile;

mod sync {
    pub(crate) use loom::sync::atomic;

    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

use std::sync::Arc;

use line::{Bounds, Lane};
use loom::cell::UnsafeCell;
use loom::future::block_on;
use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread::{self, JoinHandle};
use options::{IfBusy, Priority};
use ticket::{Status, Ticket};
use turnstile::{OnGrant, Pass, Refusal, Turnstile};

const ONE: Bounds = Bounds { running: 1, queued: 9 };
const MANY: Bounds = Bounds { running: 9, queued: 9 };

/// A turnstile and a lane that together let one in at a time.
struct Door {
    turnstile: Turnstile,
    lane: Arc<Lane>,
    /// Loom fails the model if two touch it without an ordering between them.
    visits: UnsafeCell<()>,
}

/// Runs `scenario` with the limit in the turnstile, and again with the limit in the lane.
fn model(queued: usize, scenario: fn(&Arc<Door>)) {
    for (turnstile, lane) in [(ONE, MANY), (MANY, ONE)] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(2);
        model.check(move || {
            #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads share one of the OS")]
            let door = Arc::new(Door {
                turnstile: Turnstile::new(Bounds { queued, ..turnstile }),
                lane: Arc::new(Lane::new(lane)),
                visits: UnsafeCell::new(()),
            });
            scenario(&door);
            assert_eq!(door.turnstile.running(), 0);
            assert!(door.turnstile.is_closed() || door.turnstile.try_enter(&door.lane).is_some());
        });
    }
}

impl Door {
    fn arrive(&self, priority: Priority, if_busy: IfBusy) -> Result<Pass, Refusal> {
        let join = || self.turnstile.join(&self.lane, priority, if_busy, None).map(Pass::Ticket);
        self.turnstile.try_enter(&self.lane).map_or_else(join, Ok)
    }

    fn queue(&self) -> Pass {
        self.arrive(Priority::Normal, IfBusy::Queue).unwrap()
    }

    /// Waits for the pass's turn, and leaves. Returns whether it got in.
    fn visit(&self, pass: Pass) -> bool {
        let is_admitted = match &pass {
            Pass::Direct => true,
            Pass::Ticket(ticket) => block_on(ticket.decided()) == Status::Admitted,
        };
        if is_admitted {
            self.visits.with_mut(|_| {});
        }
        self.turnstile.leave(&self.lane, pass);
        is_admitted
    }

    fn spawn<R: 'static>(
        self: &Arc<Self>,
        act: impl FnOnce(&Self) -> R + 'static,
    ) -> JoinHandle<R> {
        let door = self.clone();
        thread::spawn(move || act(&door))
    }
}

#[test]
fn newcomers_who_race_a_leaver_all_get_in_one_at_a_time() {
    model(9, |door| {
        let inside = door.queue();
        let newcomers = [(); 2].map(|()| door.spawn(|door| door.visit(door.queue())));
        assert!(door.visit(inside));
        assert!(newcomers.into_iter().all(|newcomer| newcomer.join().unwrap()));
    });
}

#[test]
fn a_waiter_who_gives_up_as_it_is_admitted_passes_its_place_on() {
    model(9, |door| {
        let [inside, quitter, last] = [(); 3].map(|()| door.queue());
        let quitting = door.spawn(|door| door.turnstile.leave(&door.lane, quitter));
        let waiting = door.spawn(|door| door.visit(last));
        door.visit(inside);
        quitting.join().unwrap();
        assert!(waiting.join().unwrap());
    });
}

#[test]
fn one_who_will_not_wait_strands_nobody() {
    model(9, |door| {
        let inside = door.queue();
        let hurried = door.spawn(|door| {
            door.arrive(Priority::High, IfBusy::Refuse).map(|pass| assert!(door.visit(pass)))
        });
        let patient = door.spawn(|door| door.visit(door.queue()));
        door.visit(inside);
        assert!(matches!(hurried.join().unwrap(), Ok(()) | Err(Refusal::Busy)));
        assert!(patient.join().unwrap());
    });
}

#[test]
fn a_waiter_is_admitted_or_displaced_but_never_both() {
    model(1, |door| {
        let [inside, waiter] = [(); 2].map(|()| door.queue());
        let waiting = door.spawn(|door| door.visit(waiter));
        let urgent =
            door.spawn(|door| door.visit(door.arrive(Priority::High, IfBusy::Queue).unwrap()));
        door.visit(inside);
        waiting.join().unwrap();
        assert!(urgent.join().unwrap());
    });
}

#[test]
fn closing_reports_once_and_after_everybody_who_was_accepted() {
    model(9, |door| {
        let inside = door.queue();
        let newcomer = door.spawn(|door| {
            door.arrive(Priority::Normal, IfBusy::Queue).map(|pass| assert!(door.visit(pass)))
        });
        let reports = Arc::new(AtomicUsize::new(0));
        let counted = reports.clone();
        let closing = door.spawn(|door| {
            let (reported, wait) = loom::sync::mpsc::channel();
            door.turnstile.close(move || {
                counted.fetch_add(1, Relaxed);
                reported.send(()).unwrap();
            });
            wait.recv().unwrap();
            door.visits.with_mut(|_| {});
        });
        door.visit(inside);
        assert!(matches!(newcomer.join().unwrap(), Ok(()) | Err(Refusal::Closed)));
        closing.join().unwrap();
        assert_eq!(reports.load(Relaxed), 1);
    });
}

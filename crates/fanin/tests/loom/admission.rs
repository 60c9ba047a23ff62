//! Admission. A waiter that is stranded shows as a deadlock.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::future::block_on;
use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread::{self, JoinHandle};

use crate::limiter::{Limiter, Permit, Refusal};
use crate::{Applicant, Bounds, Footprints, IfBusy, Priority, Quota, Share, Status, Tenant};

const ONE: Bounds = Bounds { running: 1, ..MANY };
const MANY: Bounds = Bounds { running: 9, queued: 9, bytes: u64::MAX };

/// A limiter, a quota and perhaps a tenant that together let one in at a time.
struct Model {
    limiter: Limiter,
    quota: Arc<Quota>,
    tenant: Option<Arc<Tenant>>,
    /// Loom fails the model if two touch it without an ordering between them.
    visits: UnsafeCell<()>,
}

/// Runs `scenario` with the limit in the limiter, and again with the limit in the quota.
fn check(queued: usize, scenario: fn(&Arc<Model>)) {
    for (limiter, quota) in [(ONE, MANY), (MANY, ONE)] {
        crate::model(move || {
            let model = Model::new(Bounds { queued, ..limiter }, quota, None);
            scenario(&model);
            assert_eq!((model.limiter.running(), model.limiter.bytes()), (0, 0));
            let newcomer = model.applicant(Priority::Normal);
            assert!(model.limiter.is_closed() || model.limiter.try_acquire(&newcomer).is_some());
        });
    }
}

impl Model {
    #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads share one of the OS")]
    fn new(limiter: Bounds, quota: Bounds, tenant: Option<Tenant>) -> Arc<Self> {
        Arc::new(Self {
            limiter: Limiter::new(limiter),
            quota: Arc::new(Quota::new(quota, Some(Footprints::new(quota, limiter, None)))),
            tenant: tenant.map(Arc::new),
            visits: UnsafeCell::new(()),
        })
    }

    fn applicant(&self, priority: Priority) -> Applicant<'_> {
        let tenant = self.tenant.as_ref();
        Applicant {
            quota: &self.quota,
            tenant,
            share: Share::of(tenant),
            priority,
            input_bytes: Some(0),
        }
    }

    fn arrive(&self, priority: Priority, if_busy: IfBusy) -> Result<Permit, Refusal> {
        let applicant = self.applicant(priority);
        let join = || self.limiter.enqueue(&applicant, if_busy, 0, None).map(Permit::Queued);
        self.limiter.try_acquire(&applicant).map_or_else(join, Ok)
    }

    fn leave(&self, permit: Permit) {
        self.limiter.release(&self.quota, self.tenant.as_deref(), permit);
    }

    fn queue(&self) -> Permit {
        self.arrive(Priority::Normal, IfBusy::Queue).unwrap()
    }

    /// Waits for the permit's turn, and leaves. Returns whether it got in.
    fn visit(&self, permit: Permit) -> bool {
        let is_admitted = match &permit {
            Permit::Granted(_) => true,
            Permit::Queued(ticket) => matches!(block_on(ticket.decided()), Status::Admitted(_)),
        };
        if is_admitted {
            self.visits.with_mut(|_| {});
        }
        self.leave(permit);
        is_admitted
    }

    fn spawn<R: 'static>(
        self: &Arc<Self>,
        act: impl FnOnce(&Self) -> R + 'static,
    ) -> JoinHandle<R> {
        let model = self.clone();
        thread::spawn(move || act(&model))
    }
}

#[test]
fn newcomers_who_race_a_leaver_all_get_in_one_at_a_time() {
    check(9, |model| {
        let inside = model.queue();
        let newcomers = [(); 2].map(|()| model.spawn(|model| model.visit(model.queue())));
        assert!(model.visit(inside));
        assert!(newcomers.into_iter().all(|newcomer| newcomer.join().unwrap()));
    });
}

#[test]
fn a_newcomer_who_waits_for_bytes_gets_in_when_they_are_refunded() {
    crate::model(|| {
        let model = Model::new(Bounds { bytes: 1000, ..MANY }, MANY, None);
        let inside = model.queue();
        assert_eq!(inside.bytes(), Some(1000));
        let newcomer = model.spawn(|model| model.visit(model.queue()));
        assert!(model.visit(inside) && newcomer.join().unwrap());
        assert_eq!(model.limiter.bytes(), 0);
    });
}

#[test]
fn a_newcomer_who_waits_for_its_tenant_gets_in_when_that_has_room() {
    crate::model(|| {
        let model = Model::new(MANY, MANY, Some(Tenant::new("a".into(), 1, 1, ONE, Box::new(()))));
        let inside = model.queue();
        let newcomer = model.spawn(|model| model.visit(model.queue()));
        assert!(model.visit(inside) && newcomer.join().unwrap());
        assert_eq!(model.limiter.running(), 0);
    });
}

#[test]
fn a_waiter_who_gives_up_as_it_is_admitted_passes_its_place_on() {
    check(9, |model| {
        let [inside, quitter, last] = [(); 3].map(|()| model.queue());
        let quitting = model.spawn(|model| model.leave(quitter));
        let waiting = model.spawn(|model| model.visit(last));
        model.visit(inside);
        quitting.join().unwrap();
        assert!(waiting.join().unwrap());
    });
}

#[test]
fn one_who_will_not_wait_strands_nobody() {
    check(9, |model| {
        let inside = model.queue();
        let hurried = model.spawn(|model| {
            model.arrive(Priority::High, IfBusy::Refuse).map(|permit| assert!(model.visit(permit)))
        });
        let patient = model.spawn(|model| model.visit(model.queue()));
        model.visit(inside);
        assert!(matches!(hurried.join().unwrap(), Ok(()) | Err(Refusal::Busy)));
        assert!(patient.join().unwrap());
    });
}

#[test]
fn a_waiter_is_admitted_or_displaced_but_never_both() {
    check(1, |model| {
        let [inside, waiter] = [(); 2].map(|()| model.queue());
        let waiting = model.spawn(|model| model.visit(waiter));
        let urgent =
            model.spawn(|model| model.visit(model.arrive(Priority::High, IfBusy::Queue).unwrap()));
        model.visit(inside);
        waiting.join().unwrap();
        assert!(urgent.join().unwrap());
    });
}

#[test]
fn closing_reports_once_and_after_everybody_who_was_accepted() {
    check(9, |model| {
        let inside = model.queue();
        let newcomer = model.spawn(|model| {
            model.arrive(Priority::Normal, IfBusy::Queue).map(|permit| assert!(model.visit(permit)))
        });
        let reports = Arc::new(AtomicUsize::new(0));
        let counted = reports.clone();
        let closing = model.spawn(|model| {
            let (reported, wait) = loom::sync::mpsc::channel();
            model.limiter.close(move || {
                counted.fetch_add(1, Relaxed);
                reported.send(()).unwrap();
            });
            wait.recv().unwrap();
            model.visits.with_mut(|_| {});
        });
        model.visit(inside);
        assert!(matches!(newcomer.join().unwrap(), Ok(()) | Err(Refusal::Closed)));
        closing.join().unwrap();
        assert_eq!(reports.load(Relaxed), 1);
    });
}

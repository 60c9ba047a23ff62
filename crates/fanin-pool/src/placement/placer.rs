//! Keeps a pool's threads on their cores.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;

use super::Placement;
use super::os::{self, ThreadId};
use super::topology::{Core, SYSFS, Topology};

/// The speed of a pool's average thread, and of any thread that is not pinned.
pub(crate) const AVERAGE_SPEED: u32 = 1024;

pub(crate) struct Placer {
    /// The mask that the threads inherited. `None` if the OS does not say.
    allowed: Option<Vec<usize>>,
    /// A thread clears its id under this lock before it exits, so an id here is never reused.
    threads: Mutex<Vec<Spot>>,
    /// Only hints, for sizing shards and for spinning, so they need no ordering.
    speeds: Box<[AtomicU32]>,
    shares_cores: AtomicBool,
}

#[derive(Clone, Default)]
struct Spot {
    thread: Option<ThreadId>,
    core: Option<usize>,
}

impl Placer {
    pub(crate) fn new(threads: usize, placement: &Placement) -> io::Result<Self> {
        let placer = Self {
            allowed: os::allowed_cores().ok(),
            threads: vec![Spot::default(); threads].into(),
            speeds: (0..threads).map(|_| AVERAGE_SPEED.into()).collect(),
            shares_cores: false.into(),
        };
        placer.place(placement).map(|()| placer)
    }

    pub(crate) fn place(&self, placement: &Placement) -> io::Result<()> {
        // Without a mask, asking again gives the reason.
        let allowed = || self.allowed.clone().map_or_else(os::allowed_cores, Ok);
        let cores: Vec<Option<Core>> = match placement {
            Placement::Anywhere => vec![None; self.speeds.len()],
            pinned => {
                let order = Topology::read(SYSFS.as_ref(), &allowed()?).order(pinned)?;
                order.into_iter().cycle().take(self.speeds.len()).map(Some).collect()
            }
        };

        let mut threads = self.threads.lock();
        for (spot, core) in threads.iter_mut().zip(&cores) {
            let core = core.map(|core| core.id);
            if let Some(thread) = spot.thread.filter(|_| core.or(spot.core).is_some()) {
                os::pin(thread, &core.map_or_else(allowed, |core| Ok(vec![core]))?)?;
            }
            spot.core = core;
        }
        self.speeds
            .iter()
            .zip(speeds(&cores))
            .for_each(|(known, speed)| known.store(speed, Relaxed));
        let mut taken = HashSet::new();
        self.shares_cores.store(!cores.iter().flatten().all(|core| taken.insert(core.id)), Relaxed);
        Ok(())
    }

    /// Whether two threads are pinned to one core.
    pub(crate) fn shares_cores(&self) -> bool {
        self.shares_cores.load(Relaxed)
    }

    /// Called by each thread as it starts.
    pub(crate) fn arrive(&self, index: usize) -> io::Result<()> {
        let spot = &mut self.threads.lock()[index];
        let thread = *spot.thread.insert(os::current_thread());
        spot.core.map_or(Ok(()), |core| os::pin(thread, &[core]))
    }

    pub(crate) fn depart(&self, index: usize) {
        self.threads.lock()[index].thread = None;
    }

    /// The lane past the last worker's is a caller from outside.
    #[inline]
    pub(crate) fn speed(&self, lane: usize) -> u32 {
        self.speeds.get(lane).map_or(AVERAGE_SPEED, |speed| speed.load(Relaxed))
    }
}

fn speeds(cores: &[Option<Core>]) -> impl Iterator<Item = u32> {
    let frequencies = cores.iter().map(|core| core.map_or(1.0, |core| core.frequency as f64));
    let mean = frequencies.clone().sum::<f64>() / cores.len() as f64;
    frequencies.map(move |frequency| (frequency / mean * f64::from(AVERAGE_SPEED)).round() as u32)
}

#[test]
fn speeds_are_relative_to_the_pools_average() {
    let core = |frequency| Some(Core { id: 0, frequency });
    assert_eq!(Vec::from_iter(speeds(&[core(3_000_000), core(1_000_000)])), [1536, 512]);
    assert_eq!(Vec::from_iter(speeds(&[None, None])), [AVERAGE_SPEED; 2]);
}

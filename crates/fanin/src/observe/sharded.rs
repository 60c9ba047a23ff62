//! Figures that each thread adds to apart, so that no cache line moves between cores for each call.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};

/// More threads than this share them.
const SHARDS: usize = 16;

#[derive(Default)]
pub(super) struct Sharded<T>([OnceLock<Box<Shard<T>>>; SHARDS]);

#[derive(Default)]
#[repr(align(128))]
struct Shard<T>(Mutex<T>);

impl<T: Default> Sharded<T> {
    #[inline]
    pub(super) fn local(&self) -> MutexGuard<'_, T> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        self.0[INDEX.try_with(|index| *index).unwrap_or(0)].get_or_init(Box::default).0.lock()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().filter_map(OnceLock::get).map(|shard| shard.0.lock())
    }
}

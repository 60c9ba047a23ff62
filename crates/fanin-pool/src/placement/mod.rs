//! Which cores threads run on.

mod os;
mod placer;
mod topology;

use std::io;
use std::marker::PhantomData;

pub(crate) use placer::{AVERAGE_SPEED, Placer};
use topology::{SYSFS, Topology, leading_class};

/// Which cores a pool's threads run on. Each thread takes the next core in order, starting again
/// when they run out.
///
/// Only Linux and Android can pin; elsewhere anything but `Anywhere` is an error. Where the OS gives
/// no frequencies, all cores count as equally fast.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// Not pinned: wherever the affinity mask allows.
    #[default]
    Anywhere,
    /// These cores, which must be in the affinity mask.
    Cores(Vec<usize>),
    /// The allowed cores by their highest frequency, fastest first.
    Fastest,
    /// The same, but with the fastest class of cores last, which leaves it to other threads.
    Middle,
}

/// Confines the calling thread to the listed cores, or to the class of cores that `placement` takes
/// first. Threads that it starts meanwhile, a new pool's included, inherit that.
///
/// # Errors
/// If a core is outside the thread's present affinity mask, or the platform cannot pin.
pub fn pin_current_thread(placement: &Placement) -> io::Result<Pinned> {
    let before = os::allowed_cores()?;
    let order = Topology::read(SYSFS.as_ref(), &before).order(placement)?;
    let cores = match placement {
        Placement::Anywhere | Placement::Cores(_) => &order,
        Placement::Fastest | Placement::Middle => leading_class(&order),
    };
    os::pin(os::current_thread(), &cores.iter().map(|core| core.id).collect::<Vec<_>>())?;
    Ok(Pinned { before, stays_on_its_thread: PhantomData })
}

/// Restores a thread's affinity when dropped. Made by [`pin_current_thread`].
#[derive(Debug)]
#[must_use = "the thread is unpinned when this is dropped"]
pub struct Pinned {
    before: Vec<usize>,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Pinned {
    /// Leaves the thread pinned for good.
    pub fn keep(mut self) {
        self.before.clear();
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if !self.before.is_empty() {
            // It fails only if those cores have gone, and then the OS has moved the thread itself.
            _ = os::pin(os::current_thread(), &self.before);
        }
    }
}

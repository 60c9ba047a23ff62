//! The OS's affinity calls.

pub(super) use platform::{ThreadId, allowed_cores, current_thread, pin};

#[cfg(any(target_os = "linux", target_os = "android"))]
mod platform {
    use std::io;

    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    pub(crate) use rustix::thread::{Pid as ThreadId, gettid as current_thread};

    /// The calling thread's affinity mask.
    pub(crate) fn allowed_cores() -> io::Result<Vec<usize>> {
        let mask = sched_getaffinity(None)?;
        Ok((0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect())
    }

    /// `cores` must come from `allowed_cores`.
    pub(crate) fn pin(thread: ThreadId, cores: &[usize]) -> io::Result<()> {
        let mut mask = CpuSet::new();
        cores.iter().for_each(|&core| mask.set(core));
        sched_setaffinity(Some(thread), &mask).map_err(|cause| {
            io::Error::new(cause.kind(), format!("cannot pin a thread to cores {cores:?}: {cause}"))
        })
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod platform {
    use std::io;

    #[derive(Clone, Copy, Debug)]
    pub(crate) struct ThreadId;

    pub(crate) fn current_thread() -> ThreadId {
        ThreadId
    }

    pub(crate) fn allowed_cores() -> io::Result<Vec<usize>> {
        Err(unsupported())
    }

    pub(crate) fn pin(_: ThreadId, _: &[usize]) -> io::Result<()> {
        Err(unsupported())
    }

    fn unsupported() -> io::Error {
        let message =
            format!("pinning threads to cores is not supported on {}", std::env::consts::OS);
        io::Error::new(io::ErrorKind::Unsupported, message)
    }
}

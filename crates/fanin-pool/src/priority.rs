//! Gives the calling thread the OS's lowest ordinary priority.

#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) fn lower() -> std::io::Result<()> {
    const NICEST: i32 = 19;
    // Linux keeps a nice value for each thread.
    Ok(rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICEST)?)
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(crate) fn lower() -> std::io::Result<()> {
    thread_priority::ThreadPriority::Min.set_for_current().map_err(std::io::Error::other)
}

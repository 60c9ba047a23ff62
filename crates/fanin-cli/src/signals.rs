//! What signals do to the command.

pub use imp::{hangups, remove_drafts_when_stopped, stop};

/// For a process that is about to end.
fn remove_drafts() {
    if fanin_pipeline::Draft::abandon_all() > 0 {
        crate::output::error("interrupted, so nothing is saved");
    }
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "only libc reads and restores what a signal does")]
mod imp {
    use std::ffi::c_int;
    use std::io;

    use futures::stream::{self, Stream, StreamExt, select_all};
    use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

    /// These no longer end the process.
    fn listen(
        numbers: impl IntoIterator<Item = c_int>,
    ) -> io::Result<impl Stream<Item = c_int> + Unpin> {
        let listen = |number: c_int| {
            let mut signal = tokio::signal::unix::signal(number.into())?;
            Ok(stream::poll_fn(move |cx| signal.poll_recv(cx)).map(move |()| number))
        };
        Ok(select_all(numbers.into_iter().map(listen).collect::<io::Result<Vec<_>>>()?))
    }

    /// Resolves at SIGTERM or Ctrl-C.
    pub fn stop() -> io::Result<impl Future<Output = ()>> {
        let mut signals = listen([SIGTERM, SIGINT])?;
        Ok(async move { _ = signals.next().await })
    }

    pub fn hangups() -> io::Result<impl Stream<Item = ()> + Unpin> {
        Ok(listen([SIGHUP])?.map(drop))
    }

    /// A signal still ends the process, and one that it was started to ignore, as by `nohup`, is still ignored.
    pub fn remove_drafts_when_stopped() -> io::Result<()> {
        let mut signals =
            listen([SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|&it| !is_ignored(it)))?;
        tokio::spawn(async move {
            let Some(number) = signals.next().await else { return };
            super::remove_drafts();
            // SAFETY: neither call touches memory, and the default action ends the process.
            unsafe {
                libc::signal(number, libc::SIG_DFL);
                libc::raise(number);
                // The first process of a container has no default action.
                libc::_exit(128 + number);
            }
        });
        Ok(())
    }

    fn is_ignored(number: c_int) -> bool {
        // SAFETY: zeros are a valid action, and without a new one the call only writes the current one there.
        unsafe {
            let mut current: libc::sigaction = std::mem::zeroed();
            libc::sigaction(number, std::ptr::null(), &mut current);
            current.sa_sigaction == libc::SIG_IGN
        }
    }
}

#[cfg(not(unix))]
mod imp {
    use std::io;

    use futures::Stream;

    /// Resolves at Ctrl-C.
    pub fn stop() -> io::Result<impl Future<Output = ()>> {
        let mut interrupts = tokio::signal::windows::ctrl_c()?;
        Ok(async move { _ = interrupts.recv().await })
    }

    pub fn hangups() -> io::Result<impl Stream<Item = ()> + Unpin> {
        Ok(futures::stream::pending())
    }

    pub fn remove_drafts_when_stopped() -> io::Result<()> {
        let stop = stop()?;
        tokio::spawn(async move {
            stop.await;
            super::remove_drafts();
            std::process::exit(1);
        });
        Ok(())
    }
}

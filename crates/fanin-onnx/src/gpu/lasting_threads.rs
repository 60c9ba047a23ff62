//! Threads that never end.
//!
//! tract keeps a stream and the handles of cuBLAS and cuDNN in each thread that has used the GPU. Their destructors
//! panic once the GPU is lost, and a panic while a thread ends aborts the process.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::{io, thread};

use parking_lot::Mutex;

type Job = Box<dyn FnOnce() + Send>;

/// There are as many threads as have ever been needed at once.
static IDLE: Mutex<Vec<mpsc::Sender<Job>>> = Mutex::new(Vec::new());

/// Blocks until `work` has returned or panicked.
pub(crate) fn on_lasting_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<thread::Result<T>> {
    let idle = IDLE.lock().pop();
    let (jobs, (sender, result)) = (idle.map_or_else(spawn, Ok)?, mpsc::channel());
    _ = jobs.send(Box::new(move || _ = sender.send(catch_unwind(AssertUnwindSafe(work)))));
    let result = result.recv().expect("the thread never ends");
    IDLE.lock().push(jobs);
    Ok(result)
}

fn spawn() -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    thread::Builder::new()
        .name("fanin-tract".into())
        .spawn(|| jobs.into_iter().for_each(|job| job()))?;
    Ok(sender)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_outlasts_a_panic_and_its_caller() {
        let id = || on_lasting_thread(|| thread::current().id()).unwrap().unwrap();
        let first = thread::spawn(id).join().unwrap();
        assert!(on_lasting_thread(|| panic!("no memory")).unwrap().is_err());
        assert_eq!(id(), first);
    }
}

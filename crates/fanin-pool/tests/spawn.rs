//! Jobs run on the pool's threads, fail alone, and are finished by shutdown.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use fanin_pool::Pool;

fn one_thread() -> Pool {
    Pool::builder().name("test").threads(NonZeroUsize::MIN).build().unwrap()
}

#[tokio::test]
async fn a_job_runs_on_a_pool_thread() {
    let name = one_thread().spawn(|| std::thread::current().name().map(str::to_owned)).await;
    assert_eq!(name.unwrap().as_deref(), Some("test-0"));
}

#[tokio::test]
async fn a_panic_is_that_jobs_error_and_the_thread_lives_on() {
    let pool = one_thread();
    let error = pool.spawn::<()>(|| panic!("boom {}", 1)).await.unwrap_err();
    assert_eq!(error.to_string(), "panicked: boom 1");
    assert!(pool.spawn::<()>(|| std::panic::panic_any(7)).await.unwrap_err().is_panic());
    assert_eq!(pool.spawn(|| 1).await, Ok(1));
}

#[tokio::test]
async fn shutdown_finishes_accepted_jobs_except_dropped_ones() {
    let pool = one_thread();
    let (open, gate) = mpsc::channel::<()>();
    let ran = Arc::new(AtomicUsize::new(0));
    let add = |amount| {
        let ran = ran.clone();
        pool.spawn(move || ran.fetch_add(amount, SeqCst))
    };
    let _blocker = pool.spawn(move || gate.recv());
    let _kept = add(1);
    drop(add(10));

    tokio::join!(pool.shutdown(), async { drop(open) });
    assert_eq!(ran.load(SeqCst), 1);
    assert!(!add(100).await.unwrap_err().is_panic());
}

//! The caller's span follows its work, even when only the caller has a subscriber.

use std::sync::{Barrier, mpsc};

use tracing::Span;

use crate::{SIZES, pool};

#[test]
fn jobs_and_shards_run_in_the_callers_span() {
    let _scoped = tracing::subscriber::set_default(tracing_subscriber::registry());
    let caller = tracing::info_span!("caller").entered();
    assert!(caller.id().is_some());
    for threads in SIZES {
        let (pool, (seen, spans)) = (pool(threads), mpsc::channel());
        let report = move || seen.send(Span::current().id()).unwrap();
        let barrier = Barrier::new(threads);
        pool.launch(threads, |_| {
            barrier.wait();
            report();
        });
        let _job = pool.spawn(report.clone());
        pool.spawn_detached(report).unwrap();
        assert_eq!(Vec::from_iter(spans), vec![caller.id(); threads + 2]);
    }
}

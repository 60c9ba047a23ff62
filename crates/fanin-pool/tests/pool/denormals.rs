//! Flushing applies to all of a pool's work, and to nothing else.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

use std::hint::black_box;
use std::sync::Barrier;

use fanin_pool::Pool;

use crate::pool;

/// Compares bits, which the mode cannot change.
fn flushes() -> bool {
    black_box(black_box(f32::MIN_POSITIVE) / black_box(2.0)).to_bits() == 0
}

#[tokio::test]
async fn flushing_covers_workers_and_a_helping_caller_and_is_off_by_default() {
    // SAFETY: the only arithmetic on this pool is in `flushes`, hidden from the compiler.
    #[expect(unsafe_code)]
    let flushing = unsafe { Pool::builder().threads(2).flush_denormals() }.build().unwrap();
    assert_eq!(flushing.spawn(flushes).await, Ok(true));

    let barrier = Barrier::new(2);
    flushing.launch(1, |_| assert!(flushes()));
    flushing.launch(2, |_| {
        barrier.wait();
        assert!(flushes());
    });
    assert!(!flushes());
    let started_inside = flushing.spawn(|| pool(1)).await.unwrap();
    assert_eq!(started_inside.spawn(flushes).await, Ok(false));
    assert_eq!(pool(1).spawn(flushes).await, Ok(false));
}

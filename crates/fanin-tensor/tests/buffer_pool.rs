//! The pool recycles buffers within its cap and never shows their old contents.

use fanin_tensor::{BufferPool, DType};

#[test]
fn a_recycled_buffer_shows_nothing_of_its_last_use() {
    let pool = BufferPool::new(1 << 20);
    let mut secret = pool.zeros(DType::U8, [4096]).unwrap();
    secret.as_mut_slice::<u8>().unwrap().fill(7);
    let start = secret.as_slice::<u8>().unwrap().as_ptr();
    drop(secret);

    let next = pool.zeros(DType::U8, [3000]).unwrap();
    assert_eq!(next.as_slice::<u8>().unwrap().as_ptr(), start);
    assert_eq!(next.as_slice::<u8>().unwrap(), [0; 3000]);
    assert_eq!(next.capacity(), 3000, "the tail is out of reach");
    assert_eq!((pool.stats().hits, pool.stats().misses), (1, 1));
}

#[test]
fn a_buffer_returns_with_its_last_view() {
    let pool = BufferPool::new(1 << 20);
    let row = pool.zeros(DType::F32, [4, 256]).unwrap().freeze().rows(0..1).unwrap();
    assert_eq!((pool.stats().lent_bytes, pool.stats().idle_bytes), (4096, 0));
    drop(row);
    assert_eq!((pool.stats().lent_bytes, pool.stats().idle_bytes), (0, 4096));
}

#[test]
fn idle_bytes_stay_under_the_cap_and_follow_the_traffic() {
    let pool = BufferPool::new(8192);
    drop((0..10).map(|_| pool.zeros(DType::U8, [4096]).unwrap()).collect::<Vec<_>>());
    assert_eq!(pool.stats().idle_bytes, 8192);

    drop(pool.zeros(DType::F32, [512]).unwrap());
    drop(pool.zeros(DType::F32, [512]).unwrap());
    assert_eq!(pool.stats().hits, 1);
    assert_eq!(pool.stats().idle_bytes, 4096 + 2048);
}

#[test]
fn tiny_huge_and_detached_buffers_are_not_kept() {
    let pool = BufferPool::new(8192);
    drop(pool.zeros(DType::U8, [8]).unwrap());
    drop(pool.zeros(DType::U8, [8193]).unwrap());
    drop(pool.zeros(DType::Bytes, [100]).unwrap());
    assert_eq!(pool.zeros(DType::U8, [2000]).unwrap().into_vec::<u8>().unwrap(), [0; 2000]);
    assert_eq!((pool.stats().lent_bytes, pool.stats().idle_bytes), (0, 0));
}

#[test]
fn a_tensor_outlives_its_pool() {
    let tensor = BufferPool::new(8192).zeros(DType::I32, [512]).unwrap();
    assert_eq!(tensor.as_slice::<i32>().unwrap(), [0; 512]);
}

#[test]
fn a_pool_full_of_stale_small_buffers_makes_room_for_large_ones() {
    let pool = BufferPool::new(1 << 20);
    let cycle = |count, len| {
        drop(Vec::from_iter((0..count).map(|_| pool.zeros(DType::U8, [len]).unwrap())))
    };
    cycle(1024, 1024);
    (0..100).for_each(|_| cycle(4, 64 << 10));
    assert_eq!(pool.stats().hits, 99 * 4);
}

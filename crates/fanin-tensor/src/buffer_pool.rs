//! Recycles large buffers, which the system allocator would return to the OS and fault in again.

use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::element::AnyStore;
use crate::storage::{Storage, Store, element_count, reserve};
use crate::{DType, Element, Tensor, TensorError, TensorMut, with_element};

/// Below this many bytes the allocator's own thread cache is faster than a shared list.
const SMALLEST_POOLED: usize = 1024;

/// A cache of tensor buffers in power-of-two size classes, under a cap on idle bytes.
///
/// A buffer goes back when the last tensor that uses it is dropped, on any thread, and is zeroed
/// before it is handed out again. Clones share one pool.
#[derive(Clone)]
pub struct BufferPool(Arc<Classes>);

// The counters publish no memory, so they are all `Relaxed`; the class locks order the buffers.
struct Classes {
    /// For each power of two up to the cap, a class for each element type.
    classes: Box<[Class]>,
    max_idle_bytes: usize,
    idle_bytes: AtomicUsize,
    lent_bytes: AtomicUsize,
    hits: AtomicU64,
    misses: AtomicU64,
}

#[derive(Default)]
struct Class {
    idle: Mutex<Vec<AnyStore>>,
    /// When a buffer last came back, counted in requests. Zero once the class is found empty.
    last_return: AtomicU64,
}

/// A snapshot of a [`BufferPool`]. Buffers too small or too large to pool are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferStats {
    /// Bytes that wait for reuse.
    pub idle_bytes: usize,
    /// Bytes that live tensors have on loan.
    pub lent_bytes: usize,
    /// Requests served from the pool.
    pub hits: u64,
    /// Requests that had to allocate.
    pub misses: u64,
}

impl BufferPool {
    /// An empty pool that keeps at most `max_idle_bytes` for reuse. Zero turns pooling off.
    pub fn new(max_idle_bytes: usize) -> Self {
        let sizes = max_idle_bytes.max(1).ilog2() as usize + 1;
        Self(Arc::new(Classes {
            classes: (0..sizes * DType::COUNT).map(|_| Class::default()).collect(),
            max_idle_bytes,
            idle_bytes: AtomicUsize::new(0),
            lent_bytes: AtomicUsize::new(0),
            hits: AtomicU64::new(0),
            misses: AtomicU64::new(0),
        }))
    }

    /// A tensor of zeros, in a recycled buffer if there is one.
    ///
    /// # Errors
    /// If `shape` overflows or the allocator refuses.
    pub fn zeros(
        &self,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<TensorMut, TensorError> {
        with_element!(dtype, T => self.zeros_of::<T>(shape.as_ref()))
    }

    fn zeros_of<T: Element>(&self, shape: &[usize]) -> Result<TensorMut, TensorError> {
        let len = element_count(shape)?;
        let bytes = len
            .checked_mul(size_of::<T>())
            // Idle byte strings would keep heap memory that the cap does not see.
            .filter(|&bytes| bytes >= SMALLEST_POOLED && T::DTYPE != DType::Bytes)
            .and_then(usize::checked_next_power_of_two)
            .filter(|&bytes| bytes <= self.0.max_idle_bytes);
        let Some(bytes) = bytes else {
            return TensorMut::zeros(T::DTYPE, shape);
        };

        let mut elements = match self.0.take::<T>(bytes) {
            Some(recycled) => recycled,
            None => reserve(bytes / size_of::<T>(), shape)?,
        };
        elements.clear();
        elements.resize(len, T::default());

        self.0.lent_bytes.fetch_add(bytes, Relaxed);
        let loan = Some(Loan { pool: Arc::downgrade(&self.0), bytes });
        let storage =
            Storage::Owned { store: T::erase(Store::Vec(elements)), loan, attached: None };
        Ok(TensorMut(Tensor::assemble(T::DTYPE, shape, len, storage)))
    }

    /// The pool's current figures.
    pub fn stats(&self) -> BufferStats {
        BufferStats {
            idle_bytes: self.0.idle_bytes.load(Relaxed),
            lent_bytes: self.0.lent_bytes.load(Relaxed),
            hits: self.0.hits.load(Relaxed),
            misses: self.0.misses.load(Relaxed),
        }
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BufferPool").field(&self.stats()).finish()
    }
}

impl Classes {
    fn class(&self, dtype: DType, bytes: usize) -> &Class {
        &self.classes[bytes.ilog2() as usize * DType::COUNT + dtype as usize]
    }

    fn take<T: Element>(&self, bytes: usize) -> Option<Vec<T>> {
        let found = self.class(T::DTYPE, bytes).idle.lock().pop();
        let Some(mut store) = found else {
            self.misses.fetch_add(1, Relaxed);
            return None;
        };
        self.idle_bytes.fetch_sub(bytes, Relaxed);
        self.hits.fetch_add(1, Relaxed);
        match T::store_mut(&mut store)? {
            Store::Vec(elements) => Some(std::mem::take(elements)),
            Store::Foreign(_) | Store::ForeignMut(_) => None,
        }
    }

    /// Keeps `store`, at the expense of the class least recently used, so that the pool follows the traffic.
    fn keep(&self, store: AnyStore, bytes: usize) {
        let fits = |idle: usize| idle.checked_add(bytes).filter(|&sum| sum <= self.max_idle_bytes);
        while self.idle_bytes.fetch_update(Relaxed, Relaxed, fits).is_err() {
            if !self.evict() {
                return;
            }
        }
        let class = self.class(store.dtype(), bytes);
        let mut idle = class.idle.lock();
        idle.push(store);
        class.last_return.store(self.hits.load(Relaxed) + self.misses.load(Relaxed), Relaxed);
    }

    /// Frees one buffer or rules out one class. `false` if there is nothing left to try.
    fn evict(&self) -> bool {
        let ages = self.classes.iter().map(|class| class.last_return.load(Relaxed)).zip(0_usize..);
        let Some((_, stalest)) = ages.filter(|&(last_return, _)| last_return != 0).min() else {
            return false;
        };
        let mut idle = self.classes[stalest].idle.lock();
        match idle.pop() {
            Some(_) => _ = self.idle_bytes.fetch_sub(1 << (stalest / DType::COUNT), Relaxed),
            None => self.classes[stalest].last_return.store(0, Relaxed),
        }
        true
    }
}

/// A buffer's tie to its pool. It is weak, so that a tensor kept for long keeps no idle buffers.
pub(crate) struct Loan {
    pool: Weak<Classes>,
    bytes: usize,
}

impl Loan {
    pub(crate) fn repay(self, store: AnyStore) {
        if let Some(pool) = self.pool.upgrade() {
            pool.keep(store, self.bytes);
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.lent_bytes.fetch_sub(self.bytes, Relaxed);
        }
    }
}

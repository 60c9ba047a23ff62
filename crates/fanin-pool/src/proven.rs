use std::ops::Deref;

/// A value that was proved `Send` and `Sync` once, where it was wrapped.
///
/// The compiler otherwise repeats the proof for each future that holds the value, through every type
/// that it can reach. For a handle into an executor that takes seconds, in users' crates too.
#[doc(hidden)]
#[derive(Debug)]
pub struct Proven<T>(T, Invariant<T>);

/// Subtyping could otherwise turn `T` into a type for which nothing was proved.
type Invariant<T> = std::marker::PhantomData<fn(T) -> T>;

impl<T: Send + Sync> Proven<T> {
    /// Wraps `value`.
    #[inline]
    pub fn new(value: T) -> Self {
        Self(value, std::marker::PhantomData)
    }
}

impl<T> Deref for Proven<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

// SAFETY: `new` is the only way to make one, and it requires `T: Send`.
#[expect(unsafe_code)]
unsafe impl<T> Send for Proven<T> {}

// SAFETY: `new` is the only way to make one, and it requires `T: Sync`.
#[expect(unsafe_code)]
unsafe impl<T> Sync for Proven<T> {}

//! The pages of a cache, and which of them a call works on.

use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;

/// How many tokens a [`Page`] holds.
pub const PAGE_TOKENS: usize = super::panel::COLUMNS;

/// The keys and values of [`PAGE_TOKENS`] tokens in every layer. It takes its memory when it is first written. Clones
/// share that memory.
#[derive(Clone)]
pub struct Page(Arc<[RwLock<Vec<f32>>]>);

impl Page {
    /// An empty page for a model with this many layers.
    pub fn new(layers: usize) -> Self {
        Self((0..layers).map(|_| RwLock::default()).collect())
    }

    /// Whether it has clones, as it does while a call that was given it is still at work.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(super) fn layer(&self, index: usize) -> Option<&RwLock<Vec<f32>>> {
        self.0.get(index)
    }
}

impl fmt::Debug for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Page").field("layers", &self.0.len()).finish()
    }
}

/// The sequences that a call's tokens belong to, in the order of those tokens.
#[derive(Clone, Debug, Default)]
pub struct Batch(pub(super) Vec<Sequence>);

#[derive(Clone, Debug)]
pub(super) struct Sequence {
    /// How many of its tokens are in its pages already.
    pub(super) cached: usize,
    /// How many more the call has.
    pub(super) new: usize,
    pub(super) pages: Vec<Page>,
}

impl Batch {
    /// A batch without sequences.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the call's next `new` tokens to a sequence that has `cached` tokens in its `pages`. The call writes the new
    /// ones there too, and fails if there are too few pages for that. Sequences may share the pages that are full.
    pub fn push(&mut self, cached: usize, new: usize, pages: impl IntoIterator<Item = Page>) {
        self.0.push(Sequence { cached, new, pages: pages.into_iter().collect() });
    }
}

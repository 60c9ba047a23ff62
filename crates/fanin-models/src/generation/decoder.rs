//! A model as the scheduler sees it.

use fanin::{Call, Tensor, async_trait};
pub(crate) use fanin_onnx::decoder::PAGE_TOKENS;

/// The number of a page of the cache. The decoder has its memory.
pub(crate) type PageId = usize;

/// What one step does for one sequence.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    /// How many of its tokens are in its pages already.
    pub(super) cached: usize,
    /// Those that follow.
    pub(super) tokens: Vec<u32>,
    /// Just enough for both.
    pub(super) pages: Vec<PageId>,
    /// Whether these are all its tokens, so that the next is to be chosen.
    pub(super) wants_logits: bool,
}

impl Piece {
    /// Its pages' memory, from `all` by their ids.
    ///
    /// A step that was given up may still be writing to a page that now starts to serve another sequence. So a page
    /// that starts here gets `new` memory if its old `is_shared`.
    pub(super) fn resolve<P: Clone>(
        &self,
        all: &mut Vec<P>,
        new: impl Fn() -> P,
        is_shared: impl Fn(&P) -> bool,
    ) -> Vec<P> {
        let started = self.cached.div_ceil(PAGE_TOKENS);
        let page = |(index, &id): (usize, &PageId)| {
            all.resize_with(all.len().max(id + 1), &new);
            if index >= started && is_shared(&all[id]) {
                all[id] = new();
            }
            all[id].clone()
        };
        self.pages.iter().enumerate().map(page).collect()
    }
}

#[async_trait]
pub(crate) trait Decoder: Send + Sync + 'static {
    /// Adds each piece's tokens to its pages. Returns the logits after the last token of each piece that wants them.
    ///
    /// `call` is [merged](Call::merge) from those of the pieces' sequences. A step that fails may be repeated.
    async fn step(&self, call: &Call, pieces: &[&Piece]) -> fanin::Result<Vec<Tensor>>;
}

//! The operators of a decoder that generates text, for every engine on the CPU, and the cache that they keep.
//!
//! A model gets them from a [`Builder`](crate::build::Builder). It sees one flat list of tokens, which belong to
//! several sequences. A call says whose they are with a [`Batch`] as its request's [context](fanin::Request::context).
//!
//! Each result is summed in one fixed order, so a token's logits do not depend on what else is in its call.

mod attention;
mod batch;
mod matrix;
pub(crate) mod operators;
mod panel;

pub use attention::AttentionShape;
pub use batch::{Batch, PAGE_TOKENS, Page};

/// An engine's threads.
pub(crate) trait Threads {
    /// Calls `work` with each of `jobs`. Neighbouring jobs should mostly go to the same thread.
    fn for_each<J: Send>(&self, jobs: Vec<J>, work: impl Fn(J) + Sync) -> anyhow::Result<()>;
}

/// Deals a matrix's rows out to jobs that each have `columns` of its `width`. The result has all of the first job's
/// pieces, from top to bottom, and then those of the next.
fn column_strips(matrix: &mut [f32], width: usize, columns: usize) -> Vec<&mut [f32]> {
    let mut rows: Vec<_> = matrix.chunks_mut(width).map(|row| row.chunks_mut(columns)).collect();
    let mut pieces = Vec::with_capacity(rows.len() * width.div_ceil(columns));
    for _ in 0..width.div_ceil(columns) {
        pieces.extend(rows.iter_mut().filter_map(Iterator::next));
    }
    pieces
}

#[cfg(test)]
impl Threads for () {
    fn for_each<J: Send>(&self, jobs: Vec<J>, work: impl Fn(J) + Sync) -> anyhow::Result<()> {
        jobs.into_iter().for_each(work);
        Ok(())
    }
}

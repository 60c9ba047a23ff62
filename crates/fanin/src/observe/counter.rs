//! What is counted for each node.

use super::series::{self, Series};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counter {
    Failure,
    FailedBatch,
    ToleratedFailure,
    Hedge,
    CacheHit,
    CacheMiss,
    Emitted,
    Mapped,
}

impl Counter {
    pub(crate) const ALL: [Self; 8] = [
        Self::Failure,
        Self::FailedBatch,
        Self::ToleratedFailure,
        Self::Hedge,
        Self::CacheHit,
        Self::CacheMiss,
        Self::Emitted,
        Self::Mapped,
    ];

    pub(crate) fn series(self) -> &'static Series {
        match self {
            Self::Failure => &series::FAILURES,
            Self::FailedBatch => &series::FAILED_BATCHES,
            Self::ToleratedFailure => &series::TOLERATED_FAILURES,
            Self::Hedge => &series::HEDGES,
            Self::CacheHit => &series::CACHE_HITS,
            Self::CacheMiss => &series::CACHE_MISSES,
            Self::Emitted => &series::EMITTED,
            Self::Mapped => &series::MAPPED,
        }
    }

    /// Whether every node has its series. The others would be zero for most nodes, so they appear with their first count.
    pub(crate) fn is_always_reported(self) -> bool {
        matches!(self, Self::Failure | Self::FailedBatch)
    }

    /// The name of its event in a trace, unless another event shows it.
    pub(super) fn mark(self) -> Option<&'static str> {
        match self {
            Self::Hedge => Some("hedge"),
            Self::CacheHit => Some("cache hit"),
            Self::CacheMiss => Some("cache miss"),
            Self::Emitted => Some("emit"),
            Self::Failure | Self::FailedBatch | Self::ToleratedFailure | Self::Mapped => None,
        }
    }
}

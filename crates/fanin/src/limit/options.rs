//! What a request says about waiting.

/// Which run goes first, at admission and in each device's queue.
///
/// Runs of one plan, priority and tenant go in order of arrival. Work that has started is never
/// interrupted for a higher priority.
///
/// Two rules prevent starvation. A priority that has been passed over 16 times goes next. And once
/// 16 runs of one priority in a row have been evicted from a plan's full queue, the last queued run
/// of that priority is spared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Background work, and the first to lose its place in a full queue.
    Low,
    /// What a request has unless it says otherwise.
    #[default]
    Normal,
    /// Ahead of the others.
    High,
}

/// What a run does when the [`Limits`](crate::Limits) do not let it start at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IfBusy {
    /// Waits in the queue. It fails with [`Overloaded`](crate::ErrorKind::Overloaded) if the queue
    /// is full, or if a run of higher priority or of a less busy plan or tenant needs its place.
    #[default]
    Queue,
    /// Fails at once with [`Overloaded`](crate::ErrorKind::Overloaded).
    Refuse,
    /// Waits however full the queue is, for callers that bound their own number.
    Wait,
}

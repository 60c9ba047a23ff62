use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use fanin_pool::JobError;

use super::PushError;
use crate::{RunId, TensorError, TensorErrorKind};

/// A result whose error is fanin's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for a service to map to a status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Options contradict each other, are out of range, or repeat a name.
    InvalidOptions,
    /// The graph is wired wrongly, or does not fit the programs of its nodes.
    InvalidGraph,
    /// A node or a queue is placed on a device that its executor or manager does not have.
    UnknownDevice,
    /// A device could not load a node's program, or create a queue.
    LoadFailed,
    /// A name or value is missing, unknown, or of the wrong type or shape.
    InvalidInput,
    /// A kernel returned an error.
    KernelFailed,
    /// A kernel's outputs are of the wrong number, type or shape, for it or for the next kernel.
    InvalidReply,
    /// A kernel or device panicked.
    Panicked,
    /// The run was cancelled by its token or its executor.
    Cancelled,
    /// The run's deadline passed, or a wait on a queue timed out.
    DeadlineExceeded,
    /// The run was refused or lost its place: a limit is reached, a device is too busy to meet the
    /// deadline, or other requests have the memory.
    Overloaded,
    /// One attempt at a node took longer than its time-out.
    AttemptTimedOut,
    /// What a kernel returns for a passing fault after which the call is safe to repeat, such as a
    /// refused connection.
    Unavailable,
    /// The output that was read is absent, because its node was skipped.
    Skipped,
    /// The plan has been unloaded.
    Unloaded,
    /// The executor or the queue manager is shutting down, or has.
    ShuttingDown,
    /// There is no Tokio runtime, it has stopped, or it lacks timers.
    RuntimeUnavailable,
    /// A program does not fit in what is left of its device's memory, or a program, a call or a buffer
    /// in the executor's [budget](crate::MemoryBudget).
    OutOfMemory,
    /// A device has reported a fatal fault, and no replica could take the call.
    DeviceLost,
    /// A tensor could not be copied from its device to the host.
    TransferFailed,
    /// The manager has no queue of that name.
    UnknownQueue,
    /// A queue has no room, and the caller would not or could not wait.
    QueueFull,
    /// The queue has been closed or removed.
    QueueClosed,
    /// Every producer of the queue has finished, and every batch has been taken.
    EndOfData,
    /// A producer of the queue failed.
    ProducerFailed,
    /// A consumer of the queue failed.
    ConsumerFailed,
    /// One batch could not be copied to its queue's device.
    UploadFailed,
}

/// In snake case, as in metrics: `deadline_exceeded`.
impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let camel = format!("{self:?}");
        let words =
            camel.chars().flat_map(|it| it.is_uppercase().then_some('_').into_iter().chain([it]));
        f.pad(&words.skip(1).collect::<String>().to_lowercase())
    }
}

impl ErrorKind {
    pub(crate) fn of_tensor(error: &TensorError) -> Self {
        match error.kind() {
            TensorErrorKind::OutOfMemory => Self::OutOfMemory,
            TensorErrorKind::TransferFailed => Self::TransferFailed,
            _ => Self::InvalidInput,
        }
    }
}

/// An error from building, loading or running a graph. Cheap to clone.
///
/// `{}` prints the node and the immediate cause; `{:#}` adds the causes behind that one, which
/// [`source`](std::error::Error::source) also walks.
#[derive(Clone)]
pub struct Error(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    message: Cow<'static, str>,
    cause: Option<Arc<anyhow::Error>>,
    path: Vec<Arc<str>>,
    run_id: Option<RunId>,
}

impl Error {
    /// An error of a chosen kind. Returned from a kernel, even under added context, it gives the
    /// run's error that kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        let message = message.into();
        Self(Arc::new(Inner { kind, message, cause: None, path: Vec::new(), run_id: None }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same call may succeed later or elsewhere: the kind is `Unavailable`,
    /// `AttemptTimedOut`, `DeviceLost` or `Overloaded`.
    pub fn is_transient(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind(), Unavailable | AttemptTimedOut | DeviceLost | Overloaded)
    }

    /// The HTTP status that a service should answer with, as fanin's Open Inference Protocol server does.
    ///
    /// | Status | Kinds |
    /// |---|---|
    /// | 400 | `InvalidInput`, and `Cancelled`, whose client has left |
    /// | 413 | `OutOfMemory`, since the same request would fail again |
    /// | 503 | `ShuttingDown`, `Unloaded`, `RuntimeUnavailable`, and [transient](Error::is_transient) errors |
    /// | 504 | `DeadlineExceeded` |
    /// | 500 | All others |
    ///
    /// ```
    /// # use fanin::{Error, ErrorKind};
    /// assert_eq!(Error::new(ErrorKind::Overloaded, "the queue is full").http_status(), 503);
    /// assert_eq!(Error::new(ErrorKind::KernelFailed, "no such row").http_status(), 500);
    /// ```
    pub fn http_status(&self) -> u16 {
        use ErrorKind::*;
        match self.kind() {
            InvalidInput | Cancelled => 400,
            OutOfMemory => 413,
            DeadlineExceeded => 504,
            ShuttingDown | Unloaded | RuntimeUnavailable => 503,
            _ if self.is_transient() => 503,
            _ => 500,
        }
    }

    /// The node at fault, if there is one. If that node ran another graph, the outer one.
    pub fn node(&self) -> Option<&str> {
        self.node_path().next()
    }

    /// The node at fault, then the node at fault in any graph that it ran, and so on.
    pub fn node_path(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.path.iter().map(|name| &**name)
    }

    /// The run that failed, if the error came from one.
    pub fn run_id(&self) -> Option<RunId> {
        self.0.run_id
    }

    /// The error of type `E` that a kernel or device returned, or that caused what it returned.
    pub fn downcast_ref<E: std::error::Error + Send + Sync + 'static>(&self) -> Option<&E> {
        let cause = self.0.cause.as_ref()?;
        let nested = || Self::within(cause)?.downcast_ref();
        cause.chain().find_map(|link| link.downcast_ref()).or_else(nested)
    }

    /// Wraps what a kernel or device returned, as `kind` unless it holds an `Error` of its own.
    #[cold]
    pub(crate) fn from_cause(kind: ErrorKind, cause: anyhow::Error) -> Self {
        if let Some(own) = cause.chain().next().and_then(|top| top.downcast_ref::<Self>()) {
            return own.clone();
        }
        let (kind, path) =
            Self::within(&cause).map_or((kind, Vec::new()), |own| (own.kind(), own.0.path.clone()));
        let cause = Some(Arc::new(cause));
        Self(Arc::new(Inner { kind, message: "".into(), cause, path, run_id: None }))
    }

    /// An error of `kind` whatever `cause` holds, which prints as `message: cause`.
    #[cold]
    pub fn caused_by(
        kind: ErrorKind,
        message: impl Into<Cow<'static, str>>,
        cause: impl Into<anyhow::Error>,
    ) -> Self {
        let (message, cause) = (message.into(), Some(Arc::new(cause.into())));
        Self(Arc::new(Inner { kind, message, cause, path: Vec::new(), run_id: None }))
    }

    /// A [`Panicked`](ErrorKind::Panicked) error, from what `catch_unwind` caught.
    #[cold]
    pub fn from_panic(payload: &(dyn Any + Send)) -> Self {
        Self::new(ErrorKind::Panicked, JobError::from_panic(payload).to_string())
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the run was cancelled")
    }

    pub(crate) fn runtime_stopped() -> Self {
        Self::new(ErrorKind::RuntimeUnavailable, "the Tokio runtime stopped before the run ended")
    }

    pub(crate) fn at_node(mut self, node: &Arc<str>) -> Self {
        Arc::make_mut(&mut self.0).path.insert(0, node.clone());
        self
    }

    /// Says which of several things it is about, as in `item 3: …`.
    pub(crate) fn about(mut self, what: fmt::Arguments<'_>) -> Self {
        let message = &mut Arc::make_mut(&mut self.0).message;
        let separator = if message.is_empty() { "" } else { ": " };
        *message = format!("{what}{separator}{message}").into();
        self
    }

    /// Whether one is a clone of the other.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn in_run(mut self, id: RunId) -> Self {
        Arc::make_mut(&mut self.0).run_id = Some(id);
        self
    }

    fn within(cause: &anyhow::Error) -> Option<&Self> {
        cause.chain().find_map(|link| {
            link.downcast_ref().or_else(|| link.downcast_ref().map(PushError::error))
        })
    }
}

/// What a run makes of a kernel's error: [`KernelFailed`](ErrorKind::KernelFailed), unless it holds
/// an `Error` of its own.
impl From<anyhow::Error> for Error {
    fn from(cause: anyhow::Error) -> Self {
        Self::from_cause(ErrorKind::KernelFailed, cause)
    }
}

/// [`InvalidInput`](ErrorKind::InvalidInput), unless memory ran out or a download failed. One that a
/// kernel returns is still that kernel's failure.
impl From<TensorError> for Error {
    fn from(cause: TensorError) -> Self {
        Self::from_cause(ErrorKind::of_tensor(&cause), cause.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((outer, inner)) = self.0.path.split_first() {
            write!(f, "node {outer:?}")?;
            inner.iter().try_for_each(|name| write!(f, " > {name:?}"))?;
            f.write_str(": ")?;
        }
        f.write_str(&self.0.message)?;
        let separator = if self.0.message.is_empty() { "" } else { ": " };
        match &self.0.cause {
            Some(cause) if f.alternate() => write!(f, "{separator}{cause:#}"),
            Some(cause) => write!(f, "{separator}{cause}"),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.kind())?;
        if let Some(id) = self.run_id() {
            write!(f, " in run {id}")?;
        }
        write!(f, ": {self:#}")
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_ref()?.source()
    }
}

/// Makes an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}
pub(crate) use error;

/// Lists names for a message, quoted, and cut short if there are many.
pub(crate) fn listing<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 12;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| format!("{name:?}")).collect();
    match names.count() {
        _ if shown.is_empty() => "none".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

use std::fmt;

use super::inputs::Cursor;
use super::{AnyKey, Inputs, Key, NodeBuilder, Selector, Value};
use crate::{Emitter, Result};

/// A handle to one graph's way of sending items of type `T` to its caller while it runs. Made by
/// [`GraphBuilder::channel`](super::GraphBuilder::channel).
///
/// Among the [`Inputs`] of a typed closure it becomes an [`Emitter`]. Any other node takes it with
/// [`NodeBuilder::emits`].
pub struct Channel<T>(pub(crate) Value<T>);

impl<T: Send + 'static> Inputs for Channel<T> {
    type Args = Emitter<T>;

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        node.emits(*self)
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<Emitter<T>> {
        let (call, index) = cursor.advance();
        call.emitter(index)
    }
}

impl<T> AnyKey for Channel<T> {
    fn selector(&self) -> Selector<'_> {
        self.0.selector()
    }
}

impl<T> Key<Channel<T>> for Channel<T> {}

impl<T> Clone for Channel<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Channel<T> {}

impl<T> fmt::Debug for Channel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Channel<{}>({})", std::any::type_name::<T>(), self.0.id)
    }
}

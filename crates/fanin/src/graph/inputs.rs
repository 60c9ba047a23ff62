//! Wires typed values to the argument of a closure.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Condition, NodeBuilder, Value};
use crate::base::error;
use crate::{Call, Data, Result};

/// The values that a typed closure reads: `()`, one [`Value`], or a tuple, array or `Vec` of them.
///
/// The closure gets the same shape with the data in place of the handles. A value that several
/// nodes read is cloned for all but the last; see [`Value::shared`] to avoid that. Wiring a closure
/// to the wrong type does not compile:
///
/// ```compile_fail,E0631
/// let mut graph = fanin::Graph::builder("mistake");
/// let name = graph.input_value::<String>("name");
/// graph.blocking("double", name, |number: u32, _| Ok(number * 2));
/// ```
///
/// Nor does a plain value of a type that is not `Clone`, and the error says to wire it as [`shared`](Value::shared):
///
/// ```compile_fail,E0277
/// struct Connection;
///
/// let mut graph = fanin::Graph::builder("mistake");
/// let connection = graph.input_value::<Connection>("connection");
/// graph.blocking("query", connection, |_, _| Ok(()));
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the inputs of a closure",
    note = "a closure gets a `Value<T>` as a `T`, which must be `Clone`; wire it as `value.shared()` to get an `Arc<T>`",
    note = "inputs are `()`, a `Value`, a `Channel`, or a tuple, array or `Vec` of those"
)]
pub trait Inputs: Sized + Send + Sync + 'static {
    /// What the closure receives.
    type Args: Send;

    /// Also waits for `value`, without reading it.
    fn after<T>(self, value: Value<T>) -> After<Self> {
        After { inputs: self, value: Value::new(value.graph, value.id) }
    }

    /// As [`NodeBuilder::when`].
    fn when(self, condition: Value<impl Condition>) -> With<Self> {
        self.with(move |node| node.when(condition))
    }

    /// As [`NodeBuilder::unless`].
    fn unless(self, condition: Value<impl Condition>) -> With<Self> {
        self.with(move |node| node.unless(condition))
    }

    /// Sets any other option of the node, such as `.with(|node| node.retry(Retry::new(3)))`.
    fn with(
        self,
        options: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_> + Send + Sync + 'static,
    ) -> With<Self> {
        With { inputs: self, options: Mutex::new(Some(Box::new(options))) }
    }

    #[doc(hidden)]
    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a>;

    #[doc(hidden)]
    fn take(&self, cursor: &mut Cursor<'_>) -> Result<Self::Args>;
}

/// Walks a call's inputs in wiring order. Unnameable outside, so it seals [`Inputs`].
#[derive(Debug)]
pub struct Cursor<'a> {
    call: &'a mut Call,
    next: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(call: &'a mut Call) -> Self {
        Self { call, next: 0 }
    }

    fn take<T: 'static, R>(&mut self, convert: impl FnOnce(Data) -> Result<R, Data>) -> Result<R> {
        let (call, index) = self.advance();
        call.take_as::<T, R>(index, convert)
    }

    /// The call, and the position of its next input.
    pub(super) fn advance(&mut self) -> (&mut Call, usize) {
        self.next += 1;
        (self.call, self.next - 1)
    }
}

// So that the compiler shows the notes on `Inputs`, and does not just ask for `Clone`.
#[diagnostic::do_not_recommend]
impl<T: Clone + Send + Sync + 'static> Inputs for Value<T> {
    type Args = T;

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        node.input(*self)
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<T> {
        cursor.take::<T, _>(Data::into_value)
    }
}

/// A value that a closure receives as an `Arc<T>`. Made by [`Value::shared`].
#[derive(Debug)]
#[must_use]
pub struct Shared<T>(pub(super) Value<T>);

impl<T: Send + Sync + 'static> Inputs for Shared<T> {
    type Args = Arc<T>;

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        node.input(self.0)
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<Arc<T>> {
        cursor.take::<T, _>(Data::into_shared)
    }
}

/// A value that a closure receives as an `Option<T>`. Made by [`Value::optional`].
#[derive(Debug)]
#[must_use]
pub struct Optional<T>(pub(super) Value<T>);

impl<T: Clone + Send + Sync + 'static> Inputs for Optional<T> {
    type Args = Option<T>;

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        node.optional_input(self.0)
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<Option<T>> {
        if cursor.call.has_input(cursor.next) {
            return self.0.take(cursor).map(Some);
        }
        cursor.next += 1;
        Ok(None)
    }
}

/// A value that a closure receives as a [`Result<T>`]. Made by [`Value::result`].
#[derive(Debug)]
#[must_use]
pub struct Fallible<T>(pub(super) Value<T>);

impl<T: Clone + Send + Sync + 'static> Inputs for Fallible<T> {
    type Args = Result<T>;

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        node.optional_input(self.0)
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<Result<T>> {
        if cursor.call.has_input(cursor.next) {
            return self.0.take(cursor).map(Ok);
        }
        let (call, index) = cursor.advance();
        let skipped = || error!(Skipped, "input {index} is absent: this run skipped it");
        Ok(Err(call.input_failure(index).cloned().unwrap_or_else(skipped)))
    }
}

/// Inputs with options for their node. Made by [`Inputs::with`].
#[must_use]
pub struct With<I> {
    inputs: I,
    /// Taken when the node is wired.
    options: Mutex<Option<Box<Options>>>,
}

type Options = dyn FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_> + Send + Sync;

impl<I: Inputs> Inputs for With<I> {
    type Args = I::Args;

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        let options = self.options.lock().take();
        options.into_iter().fold(self.inputs.wire(node), NodeBuilder::with_options)
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<I::Args> {
        self.inputs.take(cursor)
    }
}

impl<I: fmt::Debug> fmt::Debug for With<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("With").field(&self.inputs).finish_non_exhaustive()
    }
}

/// Inputs with a dependency for order alone. Made by [`Inputs::after`].
#[derive(Debug)]
#[must_use]
pub struct After<I> {
    inputs: I,
    value: Value<()>,
}

impl<I: Inputs> Inputs for After<I> {
    type Args = I::Args;

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        self.inputs.wire(node).after(self.value)
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<I::Args> {
        self.inputs.take(cursor)
    }
}

impl<I: Inputs> Inputs for Vec<I> {
    type Args = Vec<I::Args>;

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        self.iter().fold(node, |node, input| input.wire(node))
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<Self::Args> {
        self.iter().map(|input| input.take(cursor)).collect()
    }
}

impl<I: Inputs, const N: usize> Inputs for [I; N] {
    type Args = [I::Args; N];

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        self.iter().fold(node, |node, input| input.wire(node))
    }

    fn take(&self, cursor: &mut Cursor<'_>) -> Result<Self::Args> {
        let taken = self.each_ref().map(|input| input.take(cursor));
        match taken.iter().find_map(|arg| arg.as_ref().err()) {
            Some(error) => Err(error.clone()),
            None => Ok(taken.map(|arg| arg.expect("none is an error"))),
        }
    }
}

impl Inputs for () {
    type Args = ();

    fn wire<'a>(&self, node: NodeBuilder<'a>) -> NodeBuilder<'a> {
        node
    }

    fn take(&self, _: &mut Cursor<'_>) -> Result<()> {
        Ok(())
    }
}

macro_rules! tuples {
    ($(($($input:ident $index:tt),+))*) => {$(
        impl<$($input: Inputs),+> Inputs for ($($input,)+) {
            type Args = ($($input::Args,)+);

            fn wire<'a>(&self, mut node: NodeBuilder<'a>) -> NodeBuilder<'a> {
                $(node = self.$index.wire(node);)+
                node
            }

            fn take(&self, cursor: &mut Cursor<'_>) -> Result<Self::Args> {
                Ok(($(self.$index.take(cursor)?,)+))
            }
        }
    )*};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

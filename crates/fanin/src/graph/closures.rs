//! Nodes that are typed closures.

use std::sync::Arc;

use super::inputs::Cursor;
use super::{GraphBuilder, Inputs, NodeBuilder, Value};
use crate::device::host;
use crate::{Call, Data, Reply};

impl GraphBuilder {
    /// Adds an async closure with typed [`Inputs`] and one output. See [`Program::task`](crate::Program::task).
    ///
    /// ```
    /// # let mut graph = fanin::Graph::builder("greeting");
    /// struct User(String);
    ///
    /// let greeting = graph.input_value::<String>("greeting");
    /// let line = graph.task("line", greeting, async |greeting: String, call| {
    ///     Ok(format!("{greeting}, {}", call.context::<User>()?.0))
    /// });
    /// ```
    #[must_use = "a node that nothing needs never runs"]
    pub fn task<I, F, Fut, T>(
        &mut self,
        name: impl Into<Arc<str>>,
        inputs: I,
        closure: F,
    ) -> Value<T>
    where
        I: Inputs,
        F: FnOnce(I::Args, Call) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send,
        T: Send + Sync + 'static,
    {
        self.task_node(name.into(), inputs, closure, Reply::value).output_value()
    }

    /// Adds a blocking closure with typed [`Inputs`] and one output. See [`Program::blocking`](crate::Program::blocking).
    ///
    /// To return a tensor, return a [`Tensor`](crate::Tensor): `freeze` a `TensorMut` first.
    #[must_use = "a node that nothing needs never runs"]
    pub fn blocking<I, F, T>(
        &mut self,
        name: impl Into<Arc<str>>,
        inputs: I,
        closure: F,
    ) -> Value<T>
    where
        I: Inputs,
        F: Fn(I::Args, &Call) -> anyhow::Result<T> + Send + Sync + 'static,
        T: Send + Sync + 'static,
    {
        self.blocking_node(name.into(), inputs, closure, Reply::value).output_value()
    }

    /// As [`GraphBuilder::task`], for a closure that returns a tuple. Each member is a value of its own, called
    /// `node.output` after its name in `outputs`.
    #[must_use = "a node that nothing needs never runs"]
    pub fn task_outputs<I, F, Fut, T, const N: usize>(
        &mut self,
        name: impl Into<Arc<str>>,
        inputs: I,
        outputs: [&str; N],
        closure: F,
    ) -> T::Values
    where
        I: Inputs,
        F: FnOnce(I::Args, Call) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send,
        T: OutputTuple<N>,
    {
        T::declare(self.task_node(name.into(), inputs, closure, T::into_reply), outputs)
    }

    /// As [`GraphBuilder::blocking`], for a closure that returns a tuple. Each member is a value of its own, called
    /// `node.output` after its name in `outputs`.
    ///
    /// ```
    /// # let mut graph = fanin::Graph::builder("words");
    /// let text = graph.input_value::<String>("text");
    /// let (words, length) = graph.blocking_outputs("split", text, ["words", "length"], |text: String, _| {
    ///     Ok((text.split(' ').map(String::from).collect::<Vec<_>>(), text.len()))
    /// });
    /// ```
    #[must_use = "a node that nothing needs never runs"]
    pub fn blocking_outputs<I, F, T, const N: usize>(
        &mut self,
        name: impl Into<Arc<str>>,
        inputs: I,
        outputs: [&str; N],
        closure: F,
    ) -> T::Values
    where
        I: Inputs,
        F: Fn(I::Args, &Call) -> anyhow::Result<T> + Send + Sync + 'static,
        T: OutputTuple<N>,
    {
        T::declare(self.blocking_node(name.into(), inputs, closure, T::into_reply), outputs)
    }

    fn task_node<I: Inputs, T, Fut: Future<Output = anyhow::Result<T>> + Send>(
        &mut self,
        name: Arc<str>,
        inputs: I,
        closure: impl FnOnce(I::Args, Call) -> Fut + Clone + Send + Sync + 'static,
        reply: impl Fn(T) -> Reply + Copy + Send + Sync + 'static,
    ) -> NodeBuilder<'_> {
        let inputs = Arc::new(inputs);
        let wiring = inputs.clone();
        let program = host::task(move |mut call| {
            let args = inputs.take(&mut Cursor::new(&mut call));
            let started = args.map(|args| closure.clone()(args, call));
            async move { started?.await.map(reply) }
        });
        wiring.wire(self.node(name, program.with_one_emitter()))
    }

    fn blocking_node<I: Inputs, T>(
        &mut self,
        name: Arc<str>,
        inputs: I,
        closure: impl Fn(I::Args, &Call) -> anyhow::Result<T> + Send + Sync + 'static,
        reply: impl Fn(T) -> Reply + Copy + Send + Sync + 'static,
    ) -> NodeBuilder<'_> {
        let inputs = Arc::new(inputs);
        let wiring = inputs.clone();
        let program = host::blocking(move |call| {
            let args = inputs.take(&mut Cursor::new(call))?;
            closure(args, call).map(reply)
        });
        wiring.wire(self.node(name, program.with_one_emitter()))
    }
}

/// A tuple of `N` values that a closure returns, from 2 to 8.
#[diagnostic::on_unimplemented(
    message = "the closure returns `{Self}`, which is not a tuple with one member for each name of an output"
)]
pub trait OutputTuple<const N: usize>: Sealed + 'static {
    /// A [`Value`] for each member.
    type Values;

    #[doc(hidden)]
    fn declare(node: NodeBuilder<'_>, names: [&str; N]) -> Self::Values;

    #[doc(hidden)]
    fn into_reply(self) -> Reply;
}

pub trait Sealed {}

macro_rules! tuples {
    ($($count:literal: ($($member:ident $index:tt),+))*) => {$(
        impl<$($member),+> Sealed for ($($member,)+) {}

        impl<$($member: Send + Sync + 'static),+> OutputTuple<$count> for ($($member,)+) {
            type Values = ($(Value<$member>,)+);

            fn declare(mut node: NodeBuilder<'_>, names: [&str; $count]) -> Self::Values {
                let values = ($(node.add_output::<$member>(names[$index]),)+);
                node.finish_named(names.map(Arc::from).into(), vec![$(values.$index.id),+]);
                values
            }

            fn into_reply(self) -> Reply {
                [$(Data::new(self.$index)),+].into()
            }
        }
    )*};
}

tuples! {
    2: (A 0, B 1)
    3: (A 0, B 1, C 2)
    4: (A 0, B 1, C 2, D 3)
    5: (A 0, B 1, C 2, D 3, E 4)
    6: (A 0, B 1, C 2, D 3, E 4, F 5)
    7: (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    8: (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

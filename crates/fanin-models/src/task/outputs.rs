//! A task's answers as tensors, for pipeline files and servers.

use fanin::{Call, GraphBuilder, Program, Signature, Spec, Tensor, Type, Value};

use super::ANSWER;

/// Gives `graph` the outputs `ports`, which `convert` makes of the `answer`.
pub(super) fn add<A: Send + Sync + 'static, const N: usize>(
    graph: &mut GraphBuilder,
    answer: Value<A>,
    ports: [(&str, Spec); N],
    convert: impl Fn(&A) -> anyhow::Result<[Tensor; N]> + Send + Sync + 'static,
) {
    let names = ports.each_ref().map(|&(name, _)| name);
    let signature = Signature::new().input(ANSWER, Type::of::<A>());
    let signature = ports.into_iter().fold(signature, |all, (name, spec)| all.output(name, spec));
    let program = Program::blocking(move |call: &mut Call| convert(call.value::<A>(0)?));
    let values =
        graph.node("tensors", program.with_signature(signature)).input(answer).outputs(names);
    names.into_iter().zip(values).for_each(|(name, value)| graph.output(name, value));
}

//! Calls the [operators of a decoder](crate::decoder).

use anyhow::Context as _;
use rayon::prelude::*;

use super::node::Node;
use crate::decoder::Threads;
use crate::decoder::operators::{Input, NUMBER, is_decoders};
use crate::embedded::array::{Array, Type};
use crate::embedded::context::Context;
use crate::embedded::value::Kernel;

pub(super) fn build(_: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    if !is_decoders(node.operator) {
        return Ok(None);
    }
    // Until its model is loaded, it has the attributes that it is prepared by.
    node.operator.attributes.iter().for_each(|it| node.ignore(&[&it.name]));
    let number = node.int(NUMBER);
    Ok(Some(Kernel::new(move |cx, mut inputs| {
        let (operators, batch) = cx.decoder.context("it cannot be computed at load")?;
        let (operator, arrays) = (operators.get(number)?, inputs.all()?);
        let arrays = arrays.into_iter().map(|x| x.contiguous(cx));
        let arrays = arrays.collect::<anyhow::Result<Vec<_>>>()?;
        let elements = arrays.iter().map(|x| match x.ty() {
            Type::I64 => x.elements().map(Input::Ids),
            _ => x.elements().map(Input::Floats),
        });
        let elements = elements.collect::<anyhow::Result<Vec<_>>>()?;
        let rows = arrays.first().and_then(|x| x.shape().first()).context("it has no rows")?;
        let mut y = Array::new(cx, Type::F32, &[*rows, operator.width()])?;
        operator.compute(&elements, batch, y.elements_mut()?, &cx)?;
        Ok(y)
    })))
}

impl Threads for Context<'_> {
    fn for_each<J: Send>(&self, jobs: Vec<J>, work: impl Fn(J) + Sync) -> anyhow::Result<()> {
        // Otherwise a thread could be left to wait for a quarter of the jobs.
        jobs.into_par_iter().with_max_len(1).for_each(&work);
        Ok(())
    }
}

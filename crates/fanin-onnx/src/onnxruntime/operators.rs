//! fanin's own operators, for ONNX Runtime on the CPU.

use ort::operator::{
    BoxedKernel, ComputeContext, KernelContext, Operator, OperatorDomain, OperatorInput,
    OperatorOutput,
};
use ort::value::TensorElementType::{Float32, Int64};
use parking_lot::Mutex;

use crate::packed_attention::{Block, DOMAIN, NAME, PackedAttention};

pub(super) fn domain() -> ort::Result<OperatorDomain> {
    OperatorDomain::new(DOMAIN)?.add(Attention)
}

struct Attention;

impl Operator for Attention {
    type Kernel<'a> = BoxedKernel<'a>;

    fn name(&self) -> &str {
        NAME
    }

    fn inputs(&self) -> impl IntoIterator<Item = OperatorInput> {
        [
            OperatorInput::required(Float32),
            OperatorInput::required(Int64),
            OperatorInput::optional(Float32),
        ]
    }

    fn outputs(&self) -> impl IntoIterator<Item = OperatorOutput> {
        [OperatorOutput::required(Float32)]
    }

    fn create_kernel<'a>(&self, node: &KernelContext<'a>) -> ort::Result<BoxedKernel<'a>> {
        let heads = node.get::<i64>("heads").and_then(|it| u16::try_from(it).ok());
        let heads = heads.filter(|&heads| heads > 0).ok_or_else(|| missing("number of heads"))?;
        Ok(Box::new(move |context: &ComputeContext| attend(context, heads.into())))
    }
}

fn attend(context: &ComputeContext, heads: usize) -> ort::Result<()> {
    let projections = context.input(0)?.ok_or_else(|| missing("projections"))?;
    let lengths = context.input(1)?.ok_or_else(|| missing("lengths"))?;
    let bias = if context.num_inputs()? > 2 { context.input(2)? } else { None };
    let (shape, projections) = projections.try_extract_tensor()?;
    let &[tokens, columns] = &shape[..] else { return Err(missing("matrix of projections")) };
    let attention = PackedAttention::new(
        projections,
        [tokens as usize, columns as usize],
        lengths.try_extract_tensor()?.1,
        bias.as_ref().map(|bias| bias.try_extract_tensor()).transpose()?.map(|(_, bias)| bias),
        heads,
    );
    let attention = attention.map_err(|cause| ort::Error::new(cause.to_string()))?;

    let mut out = context.output(0, attention.output_shape())?.ok_or_else(|| missing("output"))?;
    let mut blocks = attention.blocks(out.try_extract_tensor_mut()?.1);
    // The longest go first, so that the threads end together.
    blocks.sort_unstable_by_key(Block::cost);
    let (count, blocks) = (blocks.len(), Mutex::new(blocks));
    context.par_for(count, 0, |_| {
        let next = blocks.lock().pop();
        next.expect("there is a block for each turn").compute();
    })
}

fn missing(what: &str) -> ort::Error {
    ort::Error::new(format!("{NAME} has no {what}"))
}

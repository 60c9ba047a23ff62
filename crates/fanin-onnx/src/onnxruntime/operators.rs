//! fanin's own operators, for ONNX Runtime on the CPU.

use std::sync::Arc;

use ort::operator::{
    BoxedKernel, ComputeContext, KernelContext, Operator, OperatorDomain, OperatorInput,
    OperatorOutput,
};
use ort::value::TensorElementType::{Float32, Int64};
use parking_lot::Mutex;

use crate::decoder::operators::{ATTENTION, Input, LINEAR, LOOKUP, NUMBER, Operators};
use crate::decoder::{Batch, Threads};
use crate::packed_attention::{Block, DOMAIN, NAME, PackedAttention};

pub(super) fn domain(decoder: &Arc<Decoder>) -> ort::Result<OperatorDomain> {
    let domain = OperatorDomain::new(DOMAIN)?.add(Attention)?;
    [LINEAR, LOOKUP, ATTENTION]
        .into_iter()
        .try_fold(domain, |domain, name| domain.add(OfDecoder { name, decoder: decoder.clone() }))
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

/// A session's decoder operators, and the batch of the one call that it serves at a time.
pub(super) struct Decoder {
    operators: Operators,
    batch: Mutex<Option<Batch>>,
}

impl Decoder {
    pub(super) fn new(operators: Operators) -> Arc<Self> {
        Arc::new(Self { operators, batch: Mutex::default() })
    }

    /// Gives the operators `batch` until the result is dropped.
    pub(super) fn work_on(&self, batch: Option<&Batch>) -> impl Sized {
        struct Working<'a>(&'a Decoder);
        impl Drop for Working<'_> {
            fn drop(&mut self) {
                self.0.batch.lock().take();
            }
        }
        *self.batch.lock() = batch.cloned();
        Working(self)
    }

    fn compute(&self, number: Option<i64>, context: &ComputeContext) -> anyhow::Result<()> {
        let operator = self.operators.get(number)?;
        let values = (0..context.num_inputs()?).filter_map(|at| context.input(at).transpose());
        let values = values.collect::<ort::Result<Vec<_>>>()?;
        let inputs = values.iter().map(|value| match value.dtype().tensor_type() {
            Some(Int64) => value.try_extract_tensor().map(|(shape, it)| (shape, Input::Ids(it))),
            _ => value.try_extract_tensor().map(|(shape, it)| (shape, Input::Floats(it))),
        });
        let (shapes, inputs): (Vec<_>, Vec<_>) = inputs.collect::<ort::Result<_>>()?;
        let rows = shapes.first().and_then(|shape| shape.first()).ok_or_else(|| missing("rows"))?;
        let out = context.output(0, [*rows as usize, operator.width()])?;
        let mut out = out.ok_or_else(|| missing("output"))?;
        operator.compute(
            &inputs,
            self.batch.lock().as_ref(),
            out.try_extract_tensor_mut()?.1,
            context,
        )
    }
}

struct OfDecoder {
    name: &'static str,
    decoder: Arc<Decoder>,
}

impl Operator for OfDecoder {
    type Kernel<'a> = BoxedKernel<'a>;

    fn name(&self) -> &str {
        self.name
    }

    fn inputs(&self) -> impl IntoIterator<Item = OperatorInput> {
        let first = OperatorInput::required(if self.name == LOOKUP { Int64 } else { Float32 });
        [first, OperatorInput::optional(Float32), OperatorInput::optional(Float32)]
    }

    fn outputs(&self) -> impl IntoIterator<Item = OperatorOutput> {
        [OperatorOutput::required(Float32)]
    }

    fn create_kernel<'a>(&self, node: &KernelContext<'a>) -> ort::Result<BoxedKernel<'a>> {
        let (decoder, number) = (self.decoder.clone(), node.get::<i64>(NUMBER));
        Ok(Box::new(move |context: &ComputeContext| {
            decoder.compute(number, context).map_err(|cause| ort::Error::new(cause.to_string()))
        }))
    }
}

impl Threads for ComputeContext {
    fn for_each<J: Send>(&self, jobs: Vec<J>, work: impl Fn(J) + Sync) -> anyhow::Result<()> {
        let jobs: Vec<_> = jobs.into_iter().map(|job| Mutex::new(Some(job))).collect();
        Ok(self.par_for(jobs.len(), 0, |index| {
            jobs[index].lock().take().into_iter().for_each(&work)
        })?)
    }
}

fn missing(what: &str) -> ort::Error {
    ort::Error::new(format!("an operator of fanin's has no {what}"))
}

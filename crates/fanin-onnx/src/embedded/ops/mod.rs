//! The operators. Each file builds the kernels of one family, from functions on arrays that others reuse.
//!
//! The heavy arithmetic is rten's: its matrix products, convolutions and vector routines, and some whole
//! operators. The code here reads attributes, checks shapes, and computes the types and forms that rten lacks.

mod attention;
mod binary;
mod cached_attention;
mod conv;
mod conv_int;
mod decoder;
mod delegate;
mod delegated;
mod einsum;
mod embedding;
mod fourier;
mod gather;
mod generate;
mod grouped_attention;
mod join;
mod layout;
mod matmul;
mod matmul_bits;
mod matmul_int;
mod matmul_rows;
mod matrices;
mod mixers;
mod multi_head;
mod node;
mod normalize;
mod packing;
mod pool;
mod quantize;
mod quantized;
mod random;
mod rank;
mod recurrent;
mod reduce;
mod resize;
mod scatter;
mod sequence;
mod softmax;
mod unary;
mod window;

pub(super) use join::stack;
pub(super) use node::Node;
pub(super) use random::is_random;

use super::array::Type;
use super::error::unsupported;
use super::value::Kernel;

/// Builds the kernel if the operator is of this family. One of another domain is named `DOMAIN.TYPE`.
type Family = fn(&str, &Node<'_>) -> anyhow::Result<Option<Kernel>>;

const FAMILIES: &[Family] = &[
    layout::build,
    binary::build,
    unary::build,
    generate::build,
    gather::build,
    join::build,
    matmul::build,
    reduce::build,
    softmax::build,
    normalize::build,
    attention::build,
    decoder::build,
    conv::build,
    pool::build,
    quantize::build,
    quantized::build,
    embedding::build,
    multi_head::build,
    grouped_attention::build,
    cached_attention::build,
    mixers::build,
    packing::build,
    matmul_bits::build,
    matmul_rows::build,
    einsum::build,
    rank::build,
    resize::build,
    scatter::build,
    sequence::build,
    random::build,
    recurrent::build,
    fourier::build,
    delegated::build,
];

/// The kernel for any operator without subgraphs.
pub(super) fn build(node: &Node<'_>) -> anyhow::Result<Kernel> {
    let operator = node.operator;
    let values = operator.inputs.iter().chain(&operator.outputs);
    for element in values.filter_map(|name| node.facts.get(name).element) {
        Type::from_onnx(element.into())?;
    }
    let kind = match operator.standard() {
        "" => &format!("{}.{}", operator.domain, operator.op_type),
        standard => standard,
    };
    for family in FAMILIES {
        if let Some(kernel) = family(kind, node)? {
            return Ok(kernel);
        }
    }
    unsupported!("at all")
}

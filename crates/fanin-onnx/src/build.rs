//! Write a model in code, with weights that stay in other files until a device loads them.
//!
//! ```
//! use fanin::Spec;
//! use fanin_onnx::build::Builder;
//!
//! let model = Builder::new("double");
//! let x = model.input("x", Spec::f32().dim("batch"));
//! let y = model.op("Mul", [x, model.scalar(2.0_f32)]);
//! let model = model.finish("y", Spec::f32().dim("batch"), y, None)?;
//! # Ok::<(), anyhow::Error>(())
//! ```

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use fanin::{DType, Element, Spec, Tensor};

use crate::analysis::{FreshNames, inline_functions};
use crate::decoder::AttentionShape;
use crate::decoder::operators::{ATTENTION, LINEAR, LOOKUP, is_decoders};
use crate::identity::Identity;
use crate::proto::{self, Attribute, Operator, Stored, ValueInfo, Weight, WeightFile, element};
use crate::{Model, packed_attention};

const OPSET: i64 = 17;

/// A model under construction. Its methods take `&self`, so that their calls can be nested.
pub struct Builder {
    path: PathBuf,
    /// These two are of the model that it extends.
    earlier_outputs: Vec<String>,
    earlier_operators: usize,
    state: RefCell<State>,
}

struct State {
    proto: proto::Model,
    fresh: FreshNames,
    /// Of each edge.
    names: Vec<String>,
}

/// A tensor in a [`Builder`]'s model. It means nothing to another builder.
#[derive(Clone, Copy, Debug)]
pub struct Edge(usize);

/// An attribute's value.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Setting<'a> {
    /// An integer.
    Int(i64),
    /// A list of integers.
    Ints(&'a [i64]),
    /// A float.
    Float(f32),
}

impl Builder {
    /// An empty model of opset 17. Messages call it `path`, which need not exist.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let opsets = vec![opset("", OPSET)];
        let graph = Some(proto::Graph { name: "model".into(), ..Default::default() });
        Self::around(
            path.into(),
            proto::Model { ir_version: 8, graph, opsets, ..Default::default() },
        )
    }

    /// A model that has all of `model`, and its opset. Its inputs are left to be [defined](Builder::define), and its
    /// outputs to be [read](Builder::earlier_output).
    ///
    /// # Errors
    /// If its local functions cannot be inlined.
    pub fn extend(model: &Model) -> anyhow::Result<Self> {
        Ok(Self::around(model.path().into(), model.flattened()?))
    }

    fn around(path: PathBuf, mut proto: proto::Model) -> Self {
        let (fresh, graph) = (FreshNames::new(proto.main()), proto.main_mut());
        let earlier_outputs = graph.outputs.drain(..).map(|output| output.name).collect();
        let earlier_operators = graph.operators.len();
        (graph.inputs, graph.intermediates) = Default::default();
        // Before version 4 a weight has to be listed as an input too.
        proto.ir_version = proto.ir_version.max(4);
        let state = State { proto, fresh, names: Vec::new() }.into();
        Self { path, earlier_outputs, earlier_operators, state }
    }

    /// Declares an input. In a model that is extended, it takes the place of an input of that name.
    pub fn input(&self, name: &str, spec: Spec) -> Edge {
        let state = &mut *self.state.borrow_mut();
        state.proto.main_mut().inputs.push(ValueInfo::new(name, &spec));
        state.edge(name.into())
    }

    /// Makes the model that is extended read `value` in place of its input `name`.
    pub fn define(&self, name: &str, value: Edge) {
        let State { proto, names, .. } = &mut *self.state.borrow_mut();
        let earlier = &mut proto.main_mut().operators[..self.earlier_operators];
        earlier.iter_mut().for_each(|operator| rename(operator, name, &names[value.0]));
    }

    /// The output `name` of the model that is extended, if it has one.
    pub fn earlier_output(&self, name: &str) -> Option<Edge> {
        let name = self.earlier_outputs.iter().find(|own| *own == name)?;
        Some(self.state.borrow_mut().edge(name.clone()))
    }

    /// A constant in memory.
    ///
    /// # Panics
    /// If it is a tensor of strings, or on a device.
    pub fn constant(&self, tensor: impl Into<Tensor>) -> Edge {
        self.state.borrow_mut().weight("constant", Weight::of_tensor(&tensor.into()))
    }

    /// A constant without axes.
    pub fn scalar(&self, value: impl Element) -> Edge {
        self.constant(Tensor::scalar(value))
    }

    /// A weight whose little-endian elements are at `offset` of `file`. A device reads it when it loads the model,
    /// which fails if the file has changed since this call.
    ///
    /// # Errors
    /// If the file is missing or too short.
    pub fn stored(
        &self,
        name: &str,
        (file, offset): (&Path, u64),
        dtype: DType,
        shape: &[usize],
    ) -> anyhow::Result<Edge> {
        let dims = shape.iter().map(|&extent| extent as i64).collect();
        let weight =
            Weight { dims, element_type: element::number(Some(dtype)), ..Weight::default() };
        let len = weight.declared_bytes().with_context(|| format!("{name:?} has no size"))?;
        let file = WeightFile::new(file.canonicalize()?, &file.metadata()?);
        ensure!(
            offset.checked_add(len).is_some_and(|end| end <= file.len),
            "{name:?} lies past the end of the file, which may be truncated"
        );
        let stored = Some(Stored { file: Arc::new(file), offset, len, is_external: true });
        Ok(self.state.borrow_mut().weight(name, Weight { stored, ..weight }))
    }

    /// A standard operator with one output.
    pub fn op(&self, kind: &str, inputs: impl IntoIterator<Item = Edge>) -> Edge {
        self.op_with(kind, inputs, &[])
    }

    /// As [`Builder::op`], with attributes.
    pub fn op_with(
        &self,
        kind: &str,
        inputs: impl IntoIterator<Item = Edge>,
        settings: &[(&str, Setting<'_>)],
    ) -> Edge {
        self.add("", kind, inputs.into_iter().collect(), settings)
    }

    /// `x` as elements of another type.
    pub fn cast(&self, x: Edge, to: DType) -> Edge {
        self.op_with("Cast", [x], &[("to", Setting::Int(element::number(Some(to)).into()))])
    }

    /// Self-attention within each of several texts that lie end to end, giving `f32[tokens, width]`. Only a
    /// [packed form](Builder::finish) may use it.
    ///
    /// `projections` is `f32[tokens, 3 * width]`, with each token's queries, keys and values. `lengths` is `i64[texts]`.
    /// `bias` is `f32[heads, 2 * reach - 1]`, and adds element `reach - 1 + query - key` to the score of those positions.
    pub fn packed_attention(
        &self,
        projections: Edge,
        lengths: Edge,
        bias: Option<Edge>,
        heads: usize,
    ) -> Edge {
        let inputs = [projections, lengths].into_iter().chain(bias).collect();
        let settings = [("heads", Setting::Int(heads as i64))];
        self.add(packed_attention::DOMAIN, packed_attention::NAME, inputs, &settings)
    }

    /// A [decoder's](crate::decoder) dense layer without a bias, from `f32[tokens, inputs]` to `f32[tokens, outputs]`.
    ///
    /// Each of `weights` is a constant `[outputs, inputs]` of `f32`, `f16` or `bf16`, with an even number of inputs.
    /// Their outputs are put side by side. If it `is_quantized` they are rounded to 8 bits at load, with a scale for each
    /// output. The arithmetic is in `f32` either way.
    #[doc(hidden)]
    pub fn linear(&self, x: Edge, weights: &[Edge], is_quantized: bool) -> Edge {
        let settings = [("quantized", Setting::Int(is_quantized.into()))];
        self.add(packed_attention::DOMAIN, LINEAR, [&[x], weights].concat(), &settings)
    }

    /// The rows of `table` for `ids`, which are `i64[tokens]`. It shares its memory with a [`Builder::linear`] of the
    /// same weights.
    #[doc(hidden)]
    pub fn lookup(&self, ids: Edge, table: Edge, is_quantized: bool) -> Edge {
        let settings = [("quantized", Setting::Int(is_quantized.into()))];
        self.add(packed_attention::DOMAIN, LOOKUP, vec![ids, table], &settings)
    }

    /// A [decoder's](crate::decoder) causal attention, giving `f32[tokens, heads * head_width]`. It adds the tokens' keys
    /// and values to this `layer` of their pages.
    ///
    /// `projections` has each token's queries, keys and values. `rotations` is `f32[tokens, head_width]`, with the
    /// cosines and then the sines by which the two halves of a head are turned. With `norms`, which is
    /// `f32[2, head_width]` and an epsilon, each query and each key first gets an RMS normalisation with those weights.
    #[doc(hidden)]
    pub fn paged_attention(
        &self,
        [projections, rotations]: [Edge; 2],
        norms: Option<(Edge, f32)>,
        layer: usize,
        AttentionShape { heads, key_heads, head_width }: AttentionShape,
    ) -> Edge {
        let (norms, epsilon) = norms.unzip();
        let count = |count: usize| Setting::Int(count as i64);
        let settings = [
            ("layer", count(layer)),
            ("heads", count(heads)),
            ("key_heads", count(key_heads)),
            ("head_width", count(head_width)),
            ("epsilon", Setting::Float(epsilon.unwrap_or(0.0))),
        ];
        let inputs = [projections, rotations].into_iter().chain(norms).collect();
        self.add(packed_attention::DOMAIN, ATTENTION, inputs, &settings)
    }

    fn add(
        &self,
        domain: &str,
        kind: &str,
        inputs: Vec<Edge>,
        settings: &[(&str, Setting<'_>)],
    ) -> Edge {
        let state = &mut *self.state.borrow_mut();
        let output = state.fresh.like(kind);
        let inputs: Vec<_> = inputs.iter().map(|edge| &*state.names[edge.0]).collect();
        let attribute = |&(name, setting): &(&str, Setting<'_>)| match setting {
            Setting::Int(value) => Attribute::int(name, value),
            Setting::Ints(values) => Attribute::ints(name, values),
            Setting::Float(value) => Attribute::float(name, value),
        };
        let operator = Operator {
            domain: domain.into(),
            attributes: settings.iter().map(attribute).collect(),
            ..Operator::new(kind, &inputs, &output)
        };
        state.proto.main_mut().operators.push(operator);
        state.edge(output)
    }

    /// The model that computes `value` as its only output. Its shapes are checked in full, and are no hints.
    ///
    /// `packed` is the same value, computed with [`Builder::packed_attention`]. The engines that have that operator,
    /// which are those on the CPU, run this form instead. Only they run a model with a decoder's operators.
    ///
    /// In the packed form, texts lie end to end without padding, and attention runs within each
    /// text. `Embedded` and `Ort` on the CPU run it. Other devices, partitions and written files
    /// get the padded form.
    ///
    /// # Errors
    /// If an input of a model that is extended has not been defined, or a file of weights is gone.
    pub fn finish(
        self,
        name: &str,
        spec: Spec,
        value: Edge,
        packed: Option<Edge>,
    ) -> anyhow::Result<Model> {
        let State { proto, names, mut fresh } = self.state.into_inner();
        let spare_name = fresh.like(name);
        let form = |value: Edge| {
            let mut proto = proto.clone();
            let graph = proto.main_mut();
            // The model that is extended may have a value of the output's name.
            graph.operators.iter_mut().for_each(|it| rename(it, name, &spare_name));
            let source = if names[value.0] == name { &spare_name } else { &names[value.0] };
            graph.operators.push(Operator::new("Identity", &[source], name));
            graph.outputs.push(ValueInfo::new(name, &spec));
            inline_functions(&mut proto)?;
            proto.main_mut().drop_unread_weights();
            anyhow::Ok(proto)
        };
        let (mut plain, mut packed) = (form(value)?, packed.map(form).transpose()?);
        if plain.main().operators.iter().any(is_decoders) {
            packed = Some(plain.clone());
        }
        if let Some(packed) = &mut packed {
            packed.opsets.push(opset(packed_attention::DOMAIN, 1));
        }
        let identity = Identity::of_built(self.path.clone(), &mut plain)?;
        Model::built(&self.path, plain, packed, identity)
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Builder").field(&self.path).finish()
    }
}

impl State {
    fn edge(&mut self, name: String) -> Edge {
        self.names.push(name);
        Edge(self.names.len() - 1)
    }

    fn weight(&mut self, stem: &str, weight: Weight) -> Edge {
        let name = self.fresh.like(stem);
        self.proto.main_mut().weights.push(Weight { name: name.clone(), ..weight });
        self.edge(name)
    }
}

fn opset(domain: &str, version: i64) -> proto::Opset {
    proto::Opset { domain: Some(domain.into()), version, unknown: Vec::new() }
}

fn rename(operator: &mut Operator, old: &str, new: &str) {
    let names = operator.inputs.iter_mut().chain(&mut operator.outputs);
    names.filter(|name| *name == old).for_each(|name| *name = new.into());
    for graph in operator.subgraphs_mut().filter(|it| it.definitions().all(|own| own != old)) {
        graph.operators.iter_mut().for_each(|inner| rename(inner, old, new));
    }
}

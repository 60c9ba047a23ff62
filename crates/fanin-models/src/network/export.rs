//! A repository's own ONNX file, given the inputs and the one output that a task expects.

use anyhow::{Context, bail, ensure};
use fanin::{DType, Dim, Port, Spec};
use fanin_onnx::Model;
use fanin_onnx::build::Setting::Int;
use fanin_onnx::build::{Builder, Edge};
use serde_json::Value;

use super::head::Layers;
use super::{Head, INPUTS, Network, OUTPUT, TOKENS, output_spec};

/// The output of an export that has the modules of sentence-transformers in it.
const POOLED: &str = "sentence_embedding";
/// What the names of a decoder's inputs for its cache start with.
pub(crate) const PAST: &str = "past_key_values";

/// `config` is its `config.json`, for the extents that the file leaves open.
pub(crate) fn adapt(export: &Model, config: &Value, head: &Head) -> anyhow::Result<Network> {
    let (model, declared) = (Builder::extend(export)?, export.signature());
    let ids = declared.inputs().iter().find(|port| port.name() == INPUTS[0]);
    let ids = ids.with_context(|| format!("it has no input {:?}", INPUTS[0]))?;
    let (rows, fixed_length) = (fixed_rows(ids)?, extent(ids, 1));
    let dims =
        [rows.map_or("batch".into(), Dim::Fixed), fixed_length.map_or(TOKENS.into(), Dim::Fixed)];
    let inputs @ [_, mask, _] =
        INPUTS.map(|name| model.input(name, Spec::i64().shape(dims.clone())));
    for port in declared.inputs() {
        define(&model, port, inputs, config)?;
    }
    let has_mask = declared.inputs().iter().any(|port| port.name() == INPUTS[1]);
    ensure!(has_mask || fixed_length.is_none(), "it needs padding, and has no {:?}", INPUTS[1]);

    let output = |names: &[&str]| output(&model, export, names);
    let has_own_pooling = matches!(head, Head::Embedding { is_guessed: true, .. })
        && model.earlier_output(POOLED).is_some();
    let hidden_size = count(config, &["hidden_size", "d_model", "dim", "n_embd"]);
    let (value, width) = match *head {
        Head::Sequence { labels } | Head::Tokens { labels } => (output(&["logits"])?.1, labels),
        Head::Embedding { .. } if has_own_pooling => {
            let (port, pooled) = output(&[POOLED])?;
            (pooled, extent(port, 1).or(hidden_size).context("nothing gives its width")?)
        }
        Head::Embedding { pooling, ref dense, .. } => {
            let (port, hidden) = output(&["last_hidden_state", "token_embeddings"])?;
            ensure!(
                dims_of(port).is_none_or(|dims| dims.len() == 3) && port.name() != "logits",
                "its output {:?} is no vector for each token: export it for feature extraction",
                port.name()
            );
            let width = extent(port, 2).or(hidden_size);
            let layers =
                Layers::of_modules(&model, width.context("nothing gives its width")?, dense)?;
            (layers.apply(&model, pooling.apply(&model, hidden, mask)), layers.width)
        }
    };
    let model = model.finish(OUTPUT, output_spec(head, dims, width), value, None)?;
    let takes_one_row = rows.is_some() || !has_mask || model.couples_rows();
    Ok(Network { model, width, is_packed: false, takes_one_row, has_own_pooling, fixed_length })
}

/// For an export that classifies pixels of this height and width. Also says whether it takes one image at a time.
#[cfg(feature = "images")]
pub(crate) fn adapt_for_images(
    export: &Model,
    [height, width]: [usize; 2],
    labels: usize,
) -> anyhow::Result<(Model, bool)> {
    let (model, shape) = (Builder::extend(export)?, [3, height, width]);
    let [port] = export.signature().inputs() else { bail!("it has other inputs than the pixels") };
    let fits = |(axis, own)| extent(port, axis).is_none_or(|declared| declared == own);
    ensure!(
        (1..).zip(shape).all(fits),
        "it takes {}, but an image is prepared as {shape:?}",
        port.ty()
    );
    let rows = fixed_rows(port)?;
    let batch = Spec::f32().dim(rows.map_or("batch".into(), Dim::Fixed));
    let pixels = model.input(port.name(), shape.into_iter().fold(batch.clone(), Spec::dim));
    if let Some(other) = port.ty().spec().and_then(Spec::dtype).filter(|&it| it != DType::F32) {
        model.define(port.name(), model.cast(pixels, other));
    }
    let (_, logits) = output(&model, export, &["logits"])?;
    Ok((model.finish(OUTPUT, batch.dim(labels), logits, None)?, rows.is_some()))
}

/// The first of the export's outputs `names` that it has, or else its only one, as `f32`.
fn output<'a>(
    model: &Builder,
    export: &'a Model,
    names: &[&str],
) -> anyhow::Result<(&'a Port, Edge)> {
    let ports = export.signature().outputs();
    let port = names.iter().find_map(|&name| ports.iter().find(|port| port.name() == name));
    let port = port.or(ports.first().filter(|_| ports.len() == 1));
    let port = port.with_context(|| format!("it has no output {:?}", names[0]))?;
    let value = model.earlier_output(port.name()).expect("it declares that output");
    Ok((port, model.cast(value, DType::F32)))
}

fn fixed_rows(input: &Port) -> anyhow::Result<Option<usize>> {
    match extent(input, 0) {
        Some(rows @ (0 | 2..)) => {
            bail!("it takes only batches of {rows}: export it with a free first axis")
        }
        rows => Ok(rows),
    }
}

/// Computes the export's input `port` from the task's `inputs`.
fn define(model: &Builder, port: &Port, inputs: [Edge; 3], config: &Value) -> anyhow::Result<()> {
    let (name, [_, mask, _]) = (port.name(), inputs);
    let dtype = port.ty().spec().and_then(Spec::dtype).unwrap_or(DType::I64);
    let value = match INPUTS.iter().position(|&own| own == name) {
        Some(_) if dtype == DType::I64 => return Ok(()),
        Some(index) => inputs[index],
        None if name == "position_ids" => {
            model.op("Sub", [model.op("CumSum", [mask, model.scalar(1_i64)]), model.scalar(1_i64)])
        }
        // A decoder that is used as an encoder starts from an empty cache.
        None if name.starts_with(PAST) => {
            let [heads, depth] = cache_shape(port, config)?;
            let batch = model.op("Gather", [model.op("Shape", [mask]), model.constant([0_i64])]);
            let rest = model.constant([heads as i64, 0, depth as i64]);
            model.op(
                "ConstantOfShape",
                [model.op_with("Concat", [batch, rest], &[("axis", Int(0))])],
            )
        }
        None => bail!("it has the input {name:?}, which a text does not give"),
    };
    model.define(name, model.cast(value, dtype));
    Ok(())
}

/// How many heads one of a decoder's inputs for its cache has, and how wide they are.
pub(crate) fn cache_shape(port: &Port, config: &Value) -> anyhow::Result<[usize; 2]> {
    let (name, all_heads) = (port.name(), count(config, &["num_attention_heads", "n_head"]));
    ensure!(
        dims_of(port).is_none_or(|dims| dims.len() == 4),
        "its input {name:?} does not have four axes"
    );
    let heads = extent(port, 1).or(count(config, &["num_key_value_heads"])).or(all_heads);
    let depth = extent(port, 3)
        .or(count(config, &["head_dim"]))
        .or_else(|| count(config, &["hidden_size", "n_embd"])?.checked_div(all_heads?));
    heads.zip(depth).map(Into::into).with_context(|| format!("nothing gives the shape of {name:?}"))
}

fn dims_of(port: &Port) -> Option<&[Dim]> {
    port.ty().spec()?.dims()
}

fn extent(port: &Port, axis: usize) -> Option<usize> {
    if let Dim::Fixed(extent) = dims_of(port)?.get(axis)? { Some(*extent) } else { None }
}

/// The first of `keys` that `config` has.
fn count(config: &Value, keys: &[&str]) -> Option<usize> {
    keys.iter().find_map(|&key| config[key].as_u64()?.try_into().ok())
}

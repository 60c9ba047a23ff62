//! The body of an inference request: JSON, and with the binary extension raw tensors after it.

use std::fmt;
use std::marker::PhantomData;

use anyhow::{Context, bail, ensure};
use fanin::{DType, Tensor, with_element};
use serde::Deserialize;
use serde::de::{self, SeqAccess};
use serde_json::value::RawValue;

use super::elements;
use super::parameters::Parameters;
use crate::server::inference::Inference;
use crate::server::refusal::Refusal;
use crate::wire::messages::TensorMetadata;
use crate::wire::{Allowance, HIGHEST_RANK, MOST_TENSORS, clip, from_raw};

/// How the client wants its answer.
#[derive(Default)]
pub(super) struct Wishes {
    pub(super) id: Option<String>,
    is_binary: bool,
    outputs: Vec<(String, bool)>,
}

impl Wishes {
    pub(super) fn is_binary(&self, output: &str) -> bool {
        self.outputs.iter().find(|(name, _)| name == output).map_or(self.is_binary, |&(_, is)| is)
    }
}

#[derive(Deserialize)]
struct Body<'a> {
    id: Option<String>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    inputs: Few<Input<'a>, MOST_TENSORS>,
    outputs: Option<Few<Output, MOST_TENSORS>>,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    datatype: String,
    shape: Few<i64, HIGHEST_RANK>,
    parameters: Option<Parameters>,
    /// Left as text until the shape says how large it may be.
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Output {
    name: String,
    parameters: Option<Parameters>,
}

pub(super) fn parse(
    body: &[u8],
    json_length: Option<usize>,
    limit: usize,
) -> Result<(Inference, Wishes), Refusal> {
    let split = body.split_at_checked(json_length.unwrap_or(body.len()));
    let (json, mut binary) =
        split.ok_or_else(|| Refusal::invalid("the body is shorter than its JSON's length"))?;
    let body: Body<'_> = serde_json::from_slice(json).map_err(Refusal::invalid)?;
    let (inputs, outputs) = (body.inputs.0, body.outputs.map(|few| few.0).unwrap_or_default());
    let of_tensors =
        inputs.iter().map(|it| &it.parameters).chain(outputs.iter().map(|it| &it.parameters));
    if let Some(name) =
        of_tensors.chain([&body.parameters]).find_map(|it| it.as_ref()?.refused.as_ref())
    {
        return Err(Refusal::unsupported_parameter(name));
    }

    let mut allowance = Allowance::new(limit);
    let decode = |input: Input<'_>| {
        let tensor = decode(&input, &mut binary, &mut allowance);
        let tensor = tensor.with_context(|| format!("input {:?}", clip(&input.name)))?;
        Ok((input.name, tensor))
    };
    let inputs = inputs
        .into_iter()
        .map(decode)
        .collect::<anyhow::Result<_>>()
        .map_err(Refusal::unreadable)?;
    if !binary.is_empty() {
        return Err(Refusal::invalid(format_args!(
            "{} bytes of the body belong to no input",
            binary.len()
        )));
    }
    let Parameters { priority, timeout, binary_data_output, .. } =
        body.parameters.unwrap_or_default();
    let chosen = outputs
        .iter()
        .filter_map(|it| Some((it.name.clone(), it.parameters.as_ref()?.binary_data?)));
    let wishes = Wishes { id: body.id, is_binary: binary_data_output, outputs: chosen.collect() };
    let outputs = outputs.into_iter().map(|output| output.name).collect();
    Ok((Inference { inputs, outputs, priority, timeout_micros: timeout, deadline: None }, wishes))
}

fn decode(
    input: &Input<'_>,
    binary: &mut &[u8],
    allowance: &mut Allowance,
) -> anyhow::Result<Tensor> {
    let form = allowance.admit(&input.datatype, &input.shape.0)?;
    match (input.data, input.parameters.as_ref().and_then(|it| it.binary_data_size)) {
        (Some(data), None) => elements::parse(&form, data.get()),
        (None, Some(size)) => from_raw(
            &form,
            binary.split_off(..size).context("the body ends before its binary data")?,
        ),
        _ => bail!("it needs either `data` or the parameter `binary_data_size`"),
    }
}

/// A body without JSON is the only input, whose shape follows from its size.
pub(super) fn bare(
    body: &[u8],
    inputs: Vec<TensorMetadata>,
    limit: usize,
) -> Result<(Inference, Wishes), Refusal> {
    let decode = || {
        let Ok([TensorMetadata { name, datatype, mut shape }]) = <[_; 1]>::try_from(inputs) else {
            bail!("a body without JSON needs a model with one input")
        };
        let fixed: Vec<_> = shape.iter().copied().filter(|&extent| extent != -1).collect();
        ensure!(
            shape.len() - fixed.len() <= 1,
            "a body without JSON needs an input with one open axis at most"
        );
        let row = Allowance::new(limit).admit(&datatype, &fixed)?;
        let rows = match row.dtype {
            DType::Bytes => 1,
            dtype => body.len() / (row.len * with_element!(dtype, T => size_of::<T>())).max(1),
        };
        shape.iter_mut().filter(|extent| **extent == -1).for_each(|extent| *extent = rows as i64);
        let form = Allowance::new(limit).admit(&datatype, &shape)?;
        let is_string = form.dtype == DType::Bytes;
        Ok((
            name,
            if is_string {
                Tensor::new(&form.shape, vec![body.to_vec()])?
            } else {
                from_raw(&form, body)?
            },
        ))
    };
    let inputs = vec![decode().map_err(Refusal::unreadable)?];
    let inference =
        Inference { inputs, outputs: Vec::new(), priority: 0, timeout_micros: 0, deadline: None };
    Ok((inference, Wishes { is_binary: true, ..Wishes::default() }))
}

/// A list that is refused as soon as it is too long.
struct Few<T, const MOST: usize>(Vec<T>);

impl<'de, T: Deserialize<'de>, const MOST: usize> Deserialize<'de> for Few<T, MOST> {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Counting(PhantomData))
    }
}

struct Counting<T, const MOST: usize>(PhantomData<T>);

impl<'de, T: Deserialize<'de>, const MOST: usize> de::Visitor<'de> for Counting<T, MOST> {
    type Value = Few<T, MOST>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of at most {MOST}")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose()).take(MOST + 1);
        let items = items.collect::<Result<Vec<T>, _>>()?;
        if items.len() > MOST {
            Err(de::Error::invalid_length(items.len(), &self))
        } else {
            Ok(Few(items))
        }
    }
}

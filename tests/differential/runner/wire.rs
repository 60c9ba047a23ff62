//! Each message is a line of JSON, then the elements of the tensors that it lists, in little-endian
//! order. As text, they would lose the sign of a NaN and cost more time than the models do.

use std::io::{BufRead, Write};
use std::path::PathBuf;

use anyhow::bail;
use fanin::{DType, Tensor, bf16, f16};
use serde::{Deserialize, Serialize};

use crate::Named;

#[derive(Deserialize)]
struct Request {
    model: PathBuf,
    inputs: Vec<Header>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Answer<'a> {
    Outputs(Vec<Header>),
    Failure(&'a Failure),
}

#[derive(Deserialize, Serialize)]
struct Header {
    name: String,
    dtype: String,
    shape: Vec<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Load,
    Run,
}

#[derive(Serialize)]
pub struct Failure {
    pub stage: Stage,
    pub kind: String,
    pub message: String,
    pub panic: Option<String>,
}

impl Failure {
    pub fn new(stage: Stage, error: &anyhow::Error) -> Self {
        let kind = error.downcast_ref::<fanin::Error>().map(|error| format!("{:?}", error.kind()));
        let kind = kind.unwrap_or_else(|| "Unreadable".into());
        Self { stage, kind, message: format!("{error:#}"), panic: None }
    }
}

/// The model's path and its inputs, or `None` once the tester has closed the pipe.
pub fn read_request(from: &mut impl BufRead) -> anyhow::Result<Option<(PathBuf, Named)>> {
    let mut line = String::new();
    if from.read_line(&mut line)? == 0 {
        return Ok(None);
    }
    let request: Request = serde_json::from_str(&line)?;
    let mut inputs = Named::new();
    for Header { name, dtype, shape } in request.inputs {
        inputs.push((name, read_tensor(from, dtype.parse()?, &shape)?));
    }
    Ok(Some((request.model, inputs)))
}

pub fn write_outputs(to: &mut impl Write, outputs: &Named) -> anyhow::Result<()> {
    let headers = outputs.iter().map(|(name, tensor)| Header {
        name: name.clone(),
        dtype: tensor.dtype().to_string(),
        shape: tensor.shape().to_vec(),
    });
    write_line(to, &Answer::Outputs(headers.collect()))?;
    for (_, tensor) in outputs {
        to.write_all(&bytes_of(tensor)?)?;
    }
    Ok(to.flush()?)
}

pub fn write_failure(to: &mut impl Write, failure: &Failure) -> anyhow::Result<()> {
    write_line(to, &Answer::Failure(failure))?;
    Ok(to.flush()?)
}

fn write_line(to: &mut impl Write, answer: &Answer<'_>) -> anyhow::Result<()> {
    Ok(writeln!(to, "{}", serde_json::to_string(answer)?)?)
}

fn read_elements<T, const SIZE: usize>(
    from: &mut impl BufRead,
    shape: &[usize],
    decode: fn([u8; SIZE]) -> T,
) -> anyhow::Result<Vec<T>> {
    let mut bytes = vec![0; SIZE * shape.iter().product::<usize>()];
    from.read_exact(&mut bytes)?;
    Ok(bytes.as_chunks().0.iter().copied().map(decode).collect())
}

macro_rules! numbers {
    ($($dtype:ident: $ty:ty),*) => {
        fn read_tensor(from: &mut impl BufRead, dtype: DType, shape: &[usize]) -> anyhow::Result<Tensor> {
            Ok(match dtype {
                $(DType::$dtype => Tensor::new(shape, read_elements(from, shape, <$ty>::from_le_bytes)?)?,)*
                DType::Bool => Tensor::new(shape, read_elements(from, shape, |[byte]| byte != 0)?)?,
                other => bail!("the tester sends no {other}"),
            })
        }

        fn bytes_of(tensor: &Tensor) -> anyhow::Result<Vec<u8>> {
            Ok(match tensor.dtype() {
                $(DType::$dtype => tensor.as_slice::<$ty>()?.iter().flat_map(|it| it.to_le_bytes()).collect(),)*
                DType::Bool => tensor.as_slice::<bool>()?.iter().map(|&it| it.into()).collect(),
                other => bail!("the tester reads no {other}"),
            })
        }
    };
}

numbers!(
    F16: f16, BF16: bf16, F32: f32, F64: f64,
    I8: i8, I16: i16, I32: i32, I64: i64,
    U8: u8, U16: u16, U32: u32, U64: u64
);

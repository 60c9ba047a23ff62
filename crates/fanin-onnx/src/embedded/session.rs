//! One model, loaded by rten.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use fanin::{Call, DType, Port, Reply};
use prost::Message;
use rten::{ModelOptions, NodeId, RunOptions, ThreadPool};

use super::{convert, repair, support};
use crate::proto::element;
use crate::{Model, signature};

pub(super) struct Session {
    model: rten::Model,
    inputs: Vec<Endpoint>,
    outputs: Vec<Endpoint>,
    threads: Arc<ThreadPool>,
}

/// A model's input or output, as declared and as rten knows it.
struct Endpoint {
    name: String,
    dtype: DType,
    id: NodeId,
}

impl Session {
    pub(super) fn load(model: &Model, threads: Arc<ThreadPool>) -> anyhow::Result<Self> {
        let [inputs, outputs] =
            [("input", model.signature().inputs()), ("output", model.signature().outputs())].map(
                |(side, ports)| {
                    ports
                        .iter()
                        .map(|port| declared(side, port))
                        .collect::<anyhow::Result<Vec<_>>>()
                },
            );
        let (inputs, outputs) = (inputs?, outputs?);

        let mut proto = model.flattened()?;
        signature::forget_placeholders(proto.main_mut());
        repair::model(&mut proto).map_err(|refusal| anyhow!(support::advise(&refusal)))?;

        let mut options = ModelOptions::with_all_ops();
        options.prepack_weights(true);
        for (number, weight) in proto.weights_mut().into_iter().enumerate() {
            let Some(stored) = weight.stored.take() else { continue };
            let bytes = stored.read()?;
            // No table this large holds the bounds of slices, which may saturate.
            let is_narrow = |&bytes| i32::try_from(i64::from_le_bytes(bytes)).is_ok();
            if weight.element_type == element::I64 && !bytes.as_chunks().0.iter().all(is_narrow) {
                let name = &weight.name;
                bail!(support::advise(&format!(
                    "the embedded device computes i64 in 32 bits, too few for {name:?}"
                )));
            }
            // As a file of its own, a weight moves to rten without a copy.
            let location = format!("{number}.data");
            weight.point_to(&location, 0, stored.len);
            options.external_data(&location, bytes);
        }
        let engine = options.load(proto.encode_to_vec()).or_else(|_| {
            match support::first_refusal(model) {
                Some(refusal) => Err(anyhow!(support::advise(&refusal))),
                // The optimiser fails on some valid graphs, such as one that outputs a constant twice.
                None => Ok(options.enable_optimization(false).load(proto.encode_to_vec())?),
            }
        })?;

        let find = |(name, dtype): (&str, DType)| {
            let id = engine
                .find_node(name)
                .with_context(|| format!("nothing reads or computes {name:?}"))?;
            anyhow::Ok(Endpoint { name: name.to_owned(), dtype, id })
        };
        let inputs = inputs.into_iter().map(find).collect::<anyhow::Result<_>>()?;
        let outputs = outputs.into_iter().map(find).collect::<anyhow::Result<_>>()?;
        Ok(Self { model: engine, inputs, outputs, threads })
    }

    pub(super) fn run(&self, call: &Call) -> anyhow::Result<Reply> {
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for (index, input) in self.inputs.iter().enumerate() {
            inputs.push((input.id, convert::narrow(&input.name, call.input(index)?)?));
        }
        let wanted: Vec<_> = self.outputs.iter().map(|output| output.id).collect();
        let options = RunOptions::default().with_thread_pool(Some(self.threads.clone()));
        let running = AssertUnwindSafe(|| self.model.run(inputs, &wanted, Some(options)));
        let values = catch_unwind(running).map_err(|panic| {
            anyhow!(support::advise(&format!("rten {}", fanin::Error::from_panic(&*panic))))
        })?;
        let values = values.map_err(|cause| {
            let message = cause.to_string();
            anyhow!(if message.contains("unsupported") {
                support::advise(&message)
            } else {
                message
            })
        })?;

        let outputs = values.into_iter().zip(&self.outputs).enumerate();
        outputs
            .map(|(index, (value, output))| convert::widen(value, output.dtype, call, index))
            .collect()
    }
}

fn declared<'a>(side: &str, port: &'a Port) -> anyhow::Result<(&'a str, DType)> {
    match port.ty().spec().and_then(|spec| spec.dtype()) {
        Some(dtype) if convert::supports(dtype) => Ok((port.name(), dtype)),
        dtype => bail!(support::advise(&format!(
            "{side} {:?} is of type {}, which the embedded device cannot compute",
            port.name(),
            dtype.map_or("unknown".into(), |dtype| dtype.to_string()),
        ))),
    }
}

//! `fanin check`.
//!
//! The outputs decide. Only if they differ does it look inside, where it gives each operator the same
//! operands on both devices. That tells a wrong operator from the drift of a healthy quantised model,
//! which can move the outputs just as far.

mod tolerance;

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use fanin::{DType, Executor, Outputs, Port};
use fanin_onnx::{Model, Precision};
use fanin_pipeline::Engine;

use self::tolerance::Tolerance;
use crate::inputs::{self, Inputs, Named};
use crate::{output, placing, target};

#[derive(clap::Args)]
pub struct Args {
    /// The model to check.
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,

    /// The two devices to compare.
    #[arg(
        long = "device",
        value_name = "DEVICE",
        value_delimiter = ',',
        default_value = "embedded,ort"
    )]
    devices: Vec<Engine>,

    /// Compare each number, and let two be apart by this share of the second device's [default: 1e-3].
    /// Without this and --atol, 16-bit and quantised models are judged by their overall error.
    #[arg(long)]
    rtol: Option<f64>,

    /// How much further they may be apart [default: 1e-4, or 1e-2 for f16, times the tensor's
    /// largest number if that is over 1].
    #[arg(long)]
    atol: Option<f64>,

    #[command(flatten)]
    inputs: Inputs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let &[first, second] = args.devices.as_slice() else {
        crate::usage("--device takes two devices, as in embedded,ort")
    };
    let Args { rtol, atol, .. } = args;
    ensure!(
        [rtol, atol].into_iter().flatten().all(|it| it >= 0.0),
        "a tolerance must be zero or more"
    );
    let chosen =
        rtol.or(atol).map(|_| Tolerance::Each { rtol: rtol.unwrap_or(Tolerance::RTOL), atol });
    let model = target::read_model(&args.model).await?;
    let graph = model.graph(&first.to_string())?;
    let given = args.inputs.read(&graph)?;
    let are_made_up = given.len() < graph.inputs().count();
    let inputs = inputs::complete(&graph, given, &[])?;

    let (devices, precision) = ([first, second], model.precision());
    let results = match Results::of(model.clone(), devices, &inputs).await {
        Err(error) if are_made_up => {
            bail!("{error:#}\nIf the made-up inputs are at fault, give --inputs.")
        }
        results => results?,
    };
    let (pair, count) = (format!("{first} and {second}"), model.signature().outputs().len());
    let outputs = if count == 1 { "the output".into() } else { format!("all {count} outputs") };
    let tolerance = chosen.unwrap_or(Tolerance::of_outputs(precision));
    let Some(output) = results.first_difference(|_| tolerance)? else {
        return output::print([format!("{pair} agree on {outputs}")]);
    };

    let apart = operators_apart(&model, devices, inputs).await;
    let apart =
        apart.with_context(|| format!("{pair} differ in the output {output}; looking inside"))?;
    let tolerance = |dtype| chosen.unwrap_or(Tolerance::of_operator(precision, dtype));
    if let Some(tensor) = apart.first_difference(tolerance)? {
        bail!("{pair} differ in the output {output}\nThey part at {tensor}");
    }
    let may_drift = chosen.is_none() && precision == Precision::Quantized;
    if may_drift && results.first_difference(|_| Tolerance::DRIFT)?.is_none() {
        return output::print([format!(
            "{pair} agree on every operator, and on {outputs} as far as the roundings of a quantised \
             model allow"
        )]);
    }
    bail!(
        "{pair} differ in the output {output}\nEach operator agrees on its own, so the model amplifies \
         rounding, or the devices part only where they fuse operators."
    )
}

/// Every tensor of `model`, with each operator's operands as the second device computes them.
async fn operators_apart(
    model: &Model,
    devices: [Engine; 2],
    mut inputs: Named,
) -> anyhow::Result<Results> {
    let reference = run_on(devices[1], &model.with_intermediates()?, &inputs).await?;
    let apart = model.with_operators_apart()?;
    for name in apart.signature().inputs().iter().map(Port::name) {
        if let Some(tensor) = name.strip_suffix(Model::GIVEN) {
            inputs.push((name.into(), reference.tensor(tensor)?.clone()));
        }
    }
    drop(reference);
    Results::of(apart, devices, &inputs).await
}

async fn run_on(device: Engine, model: &Model, inputs: &Named) -> anyhow::Result<Outputs> {
    let running = async {
        let graph = model.graph(&device.to_string())?;
        let (_, plan) = placing::load(Executor::builder(), &graph, &[device]).await?;
        anyhow::Ok(plan.run(inputs::request(inputs)).await?)
    };
    running.await.with_context(|| format!("on {device}"))
}

/// A model's outputs on both devices.
struct Results {
    model: Model,
    ours: Outputs,
    theirs: Outputs,
}

impl Results {
    async fn of(model: Model, devices: [Engine; 2], inputs: &Named) -> anyhow::Result<Self> {
        let ours = run_on(devices[0], &model, inputs).await?;
        let theirs = run_on(devices[1], &model, inputs).await?;
        Ok(Self { model, ours, theirs })
    }

    /// The first output that is outside the tolerance for its type, and how.
    fn first_difference(
        &self,
        tolerance: impl Fn(DType) -> Tolerance,
    ) -> anyhow::Result<Option<String>> {
        for name in self.model.signature().outputs().iter().map(Port::name) {
            let (ours, theirs) = (self.ours.tensor(name)?, self.theirs.tensor(name)?);
            if let Some(difference) = tolerance(theirs.dtype()).judge(ours, theirs) {
                let origin = self.model.producer(name).map(|operator| format!(", from {operator}"));
                return Ok(Some(format!("{name:?}{}: {difference}", origin.unwrap_or_default())));
            }
        }
        Ok(None)
    }
}

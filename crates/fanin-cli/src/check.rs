//! `fanin check`.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use fanin::{DType, Executor, Port, Tensor};
use fanin_onnx::Model;
use fanin_pipeline::Engine;

use crate::inputs::{self, Inputs};
use crate::{output, placing};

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

    /// How far two numbers may be apart, as a share of the second device's.
    #[arg(long, default_value_t = 1e-3)]
    rtol: f64,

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
    ensure!(
        args.rtol >= 0.0 && args.atol.is_none_or(|atol| atol >= 0.0),
        "a tolerance must be zero or more"
    );
    let model = Model::read(fanin_pipeline::locate(&args.model).await?)?;
    let graph = model.graph(&first.to_string())?;
    let given = args.inputs.read(&graph)?;
    let are_made_up = given.len() < graph.inputs().count();
    let inputs = inputs::complete(&graph, given, &[])?;

    // Engines fuse operators only while nobody asks for the tensors between them, so both are run.
    let outputs = match compare(&args, &model, [first, second], &inputs).await {
        Err(error) if are_made_up => {
            bail!("{error:#}\nIf the made-up inputs are at fault, give --inputs.")
        }
        outputs => outputs?,
    };
    let exposed = model.with_intermediates()?;
    let pair = format!("{first} and {second}");
    let count = exposed.signature().outputs().len();
    match (compare(&args, &exposed, [first, second], &inputs).await?, outputs) {
        (None, None) => output::print([format!("{pair} agree on all {count} tensors")]),
        (None, Some(output)) => {
            bail!("{pair} part only where they fuse operators, at the output {output}")
        }
        (Some(tensor), None) => bail!("{pair} part at {tensor}\nThe model's outputs still agree."),
        (Some(tensor), Some(_)) => bail!("{pair} part at {tensor}"),
    }
}

/// The first output on which the devices disagree, and how.
async fn compare(
    args: &Args,
    model: &Model,
    devices: [Engine; 2],
    inputs: &[(String, Tensor)],
) -> anyhow::Result<Option<String>> {
    let run = async |kind: Engine| {
        let running = async {
            let (_, plan) =
                placing::load(Executor::builder(), &model.graph(&kind.to_string())?, &[kind])
                    .await?;
            anyhow::Ok(plan.run(inputs::request(inputs)).await?)
        };
        running.await.with_context(|| format!("on {kind}"))
    };
    let (ours, theirs) = (run(devices[0]).await?, run(devices[1]).await?);
    for name in model.signature().outputs().iter().map(Port::name) {
        if let Some(difference) = difference(ours.tensor(name)?, theirs.tensor(name)?, args) {
            let origin = model.producer(name).map(|operator| format!(", from {operator}"));
            return Ok(Some(format!("{name:?}{}: {difference}", origin.unwrap_or_default())));
        }
    }
    Ok(None)
}

fn difference(ours: &Tensor, theirs: &Tensor, args: &Args) -> Option<String> {
    if (ours.dtype(), ours.shape()) != (theirs.dtype(), theirs.shape()) {
        return Some(format!("{ours} against {theirs}"));
    }
    let floats = ours.to_f64s().zip(theirs.to_f64s());
    // An element that is the small difference of large ones carries their rounding.
    let finite = floats.iter().flat_map(|(_, theirs)| theirs).filter(|it| it.is_finite());
    let largest = finite.fold(1.0_f64, |largest, number| largest.max(number.abs()));
    let atol = args.atol.unwrap_or(largest * if ours.dtype() == DType::F16 { 1e-2 } else { 1e-4 });
    let is_close = |a: f64, b: f64| {
        a == b
            || a.is_nan() && b.is_nan()
            || b.is_finite() && (a - b).abs() <= atol + args.rtol * b.abs()
    };
    fanin::with_element!(ours.dtype(), T => {
        let (a, b) = (ours.as_slice::<T>().ok()?, theirs.as_slice::<T>().ok()?);
        let differs = |&at: &usize| floats.as_ref().map_or(a[at] != b[at], |(a, b)| !is_close(a[at], b[at]));
        let mut apart = (0..a.len()).filter(differs);
        let (first, count) = (apart.next()?, 1 + apart.count());
        Some(format!("{count} of {} elements differ; element {first} is {:?} against {:?}", a.len(), a[first], b[first]))
    })
}

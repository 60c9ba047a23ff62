//! `fanin partition`.

use std::path::PathBuf;

use bytesize::ByteSize;
use fanin_onnx::Part;

use crate::placing::Placing;
use crate::target::read_model;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("cuts").args(["parts", "memory", "at", "devices"]).required(true).multiple(true))]
pub struct Args {
    /// The model to cut.
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,

    /// The folder for the parts and their pipeline.toml.
    #[arg(long, short, visible_alias = "output", value_name = "DIR")]
    out: PathBuf,

    #[command(flatten)]
    placing: Placing,
}

pub async fn run(Args { model, out, placing }: Args) -> anyhow::Result<()> {
    let model = read_model(&model).await?;
    let placing = placing.or_ort(&model);
    let partition = placing.partition(&model)?;
    let names: Vec<_> = placing.kinds().iter().map(ToString::to_string).collect();
    let devices: Vec<_> =
        names.iter().map(String::as_str).zip(placing.kinds().iter().copied()).collect();
    let pipeline = fanin_pipeline::write_partition(&partition, &devices, out)?;

    let total = partition.parts().iter().map(|part| part.cost as f64).sum::<f64>().max(1.0);
    let row = |[part, device, operators, weights, cost, traffic]: [&str; 6]| {
        format!("{part:<12} {device:<9} {operators:>9} {weights:>10} {cost:>20} {traffic:>10}")
    };
    let size = |bytes| ByteSize(bytes).display().si().to_string();
    let describe = |part: &Part| {
        row([
            &format!("{}.onnx", part.name),
            &part.devices.join(","),
            &part.operators.to_string(),
            &size(part.model.weight_bytes()),
            &format!(
                "{:.1} MFLOP {:>3.0}%",
                part.cost as f64 / 1e6,
                100.0 * part.cost as f64 / total
            ),
            &size(part.traffic),
        ])
    };
    let header = row(["part", "device", "operators", "weights", "cost", "traffic"]);
    let footer = [
        "Cost and traffic are estimates, with a free first axis as 1 and any other as 128."
            .to_owned(),
        format!("Wrote {}", pipeline.display()),
    ];
    crate::output::print(
        [header].into_iter().chain(partition.parts().iter().map(describe)).chain(footer),
    )
}

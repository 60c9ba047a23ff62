//! `fanin-bench generate`: SmolLM2-135M with continuous batching, beside OpenVINO GenAI and the machine's limits.

mod latency;
mod machine;
mod perplexity;
mod subject;

use std::path::PathBuf;
use std::process::Command;

use self::machine::Machine;
use self::subject::{NEW_TOKENS, Subject, prompts};
use crate::measure::{Bench, Sampler};
use crate::peer::Peer;

/// Of SmolLM2-135M in `f32`.
const WEIGHT_BYTES: usize = 538_060_032;
/// The arithmetic of the workload for each new token, with that of the prompts.
const OPERATIONS_PER_TOKEN: f64 = 0.55e9;

#[derive(clap::Args)]
pub struct Args {
    /// A copy of the model whose weights are stored as f32, for the contender fanin-f32-file.
    #[arg(long, value_name = "DIR")]
    f32_copy: Option<PathBuf>,
    /// The model as OpenVINO exports it, for the contender openvino. `python3` must have openvino-genai.
    #[arg(long, value_name = "DIR")]
    openvino: Option<PathBuf>,
}

pub fn run(bench: &mut Bench, args: &Args) -> anyhow::Result<()> {
    bench.usual_rounds = 7;
    let (subjects, machine) =
        (Subject::all(bench, args.f32_copy.as_deref())?, Machine::new(bench.threads)?);
    let mut openvino = args
        .openvino
        .as_ref()
        .map(|folder| {
            let mut python = Command::new("python3");
            // OpenVINO reports nothing from a build server.
            python
                .env("CI", "true")
                .arg("-c")
                .arg(include_str!("../../peers/openvino_genai_peer.py"));
            let mut peer = Peer::start(
                python.arg(folder).args([bench.threads, NEW_TOKENS].map(|it| it.to_string())),
            )?;
            peer.time(format_args!("{:?}", prompts(16))).map(|_| peer)
        })
        .transpose()?;

    for (case, requests) in [("1-request", 1), ("4-requests", 4), ("16-requests", 16)] {
        if !bench.wants_case(case) {
            continue;
        }
        let rate = move |seconds: f64| (requests * NEW_TOKENS) as f64 / seconds;
        let mut contenders: Vec<(&str, Sampler<'_>)> = Vec::new();
        for subject in &subjects {
            contenders
                .push((subject.name, Box::new(move || subject.time(prompts(requests)).map(rate))));
        }
        if let Some(peer) = &mut openvino {
            let sample =
                move || Ok(rate(peer.time(format_args!("{:?}", prompts(requests)))?.as_secs_f64()));
            contenders.push(("openvino", Box::new(sample)));
        }
        match requests {
            1 => contenders
                .push(("memory-limit", Box::new(|| Ok(machine.read(WEIGHT_BYTES).recip())))),
            16 => contenders.push((
                "arithmetic-limit",
                Box::new(|| Ok(machine.flops() / OPERATIONS_PER_TOKEN)),
            )),
            _ => {}
        }
        bench.compare(case, "tokens/s", contenders)?;
    }
    latency::long_contexts(bench, &subjects, &machine)?;
    latency::long_prompt(bench, &subjects)?;
    if bench.wants_case("perplexity") {
        let figures = subjects.iter().map(|it| Ok((it.name, perplexity::of(it)?)));
        bench.record("perplexity", "", &figures.collect::<anyhow::Result<Vec<_>>>()?)?;
    }
    Ok(())
}

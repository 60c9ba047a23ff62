//! `fanin run --lines`: a run for each line of a text, in constant memory.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IsTerminal, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fanin::{Graph, IfBusy, Outputs, Plan, Port};
use fanin_pipeline::{Draft, Lines};
use futures::{Stream, StreamExt};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tokio::sync::mpsc;

use super::json::Named;
use crate::{inputs, terms};

/// Enough for every core to get a full batch.
const IN_FLIGHT_FOR_EACH_CORE: usize = 16;

pub struct Text {
    port: Port,
    reader: Box<dyn Read + Send>,
    size: Option<u64>,
}

#[derive(Serialize)]
struct Record<'a> {
    line: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    outputs: Option<Named<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// What has failed without failing the run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failures: Vec<String>,
}

#[derive(Default)]
struct Tally {
    lines: u64,
    failures: u64,
    first_failure: Option<String>,
}

impl Text {
    pub fn open(
        graph: &Graph,
        name: &str,
        path: &Path,
        others: &inputs::Named,
    ) -> anyhow::Result<Self> {
        let port = inputs::find(graph, name).context("--lines")?.clone();
        inputs::texts(&port, vec![String::new()])?;
        ensure!(others.iter().all(|(other, _)| other != name), "input {name:?} is given twice");
        if path == "-" {
            return Ok(Self { port, reader: Box::new(io::stdin()), size: None });
        }
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(!path.is_dir(), "cannot read {}: it is a folder", path.display());
        let size = Some(file.metadata()?).filter(|it| it.is_file()).map(|it| it.len());
        Ok(Self { port, reader: Box::new(file), size })
    }

    /// A line that fails gets a record of its error, and the rest go on.
    pub async fn run(
        self,
        plan: &Plan,
        others: &inputs::Named,
        timeout: Option<Duration>,
        mut draft: Option<Draft>,
    ) -> anyhow::Result<()> {
        let progress = self.progress(draft.is_none() && io::stdout().is_terminal())?;
        let Self { port, reader, .. } = self;
        let run = async |line: anyhow::Result<String>| {
            let text = match line {
                Ok(text) => text,
                Err(error) => return (None, Err(error)),
            };
            let running = async {
                let request = inputs::request(others)
                    .input(port.name(), inputs::texts(&port, vec![text.clone()])?);
                Ok(plan.run(terms::limited(request, timeout).if_busy(IfBusy::Wait)).await?)
            };
            let result = running.await;
            (Some(text), result)
        };
        // A time-out covers waiting too, so then no line waits behind others.
        let cores = std::thread::available_parallelism()?.get();
        let in_flight = if timeout.is_some() { cores } else { cores * IN_FLIGHT_FOR_EACH_CORE };
        let results = read(reader).map(run).buffered(in_flight);

        let graph = plan.graph();
        let tally = match &mut draft {
            None => write(results, &graph, io::stdout(), &progress).await,
            Some(draft) => write(results, &graph, draft.file(), &progress).await,
        };
        let Tally { lines, failures, first_failure } = match tally {
            Err(error)
                if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
            {
                return Ok(());
            }
            tally => tally?,
        };
        draft.map(|draft| draft.finish(|_| Ok(()))).transpose()?;
        first_failure.map_or(Ok(()), |first| {
            bail!("{failures} of {lines} lines failed; the first is {first}")
        })
    }

    fn progress(&self, is_in_the_way: bool) -> anyhow::Result<ProgressBar> {
        let (bar, template) = match self.size {
            _ if is_in_the_way => (ProgressBar::hidden(), ""),
            Some(size) => (ProgressBar::new(size), "{wide_bar} {percent}%  {msg}  {eta} left"),
            None => (ProgressBar::no_length(), "{spinner} {msg}"),
        };
        Ok(bar
            .with_style(ProgressStyle::with_template(template)?)
            .with_finish(ProgressFinish::AndClear))
    }
}

/// On a thread of its own, which may be stuck on a pipe when the program ends.
fn read(reader: Box<dyn Read + Send>) -> impl Stream<Item = anyhow::Result<String>> {
    let (sender, mut lines) = mpsc::channel(16);
    std::thread::spawn(move || {
        Lines::new(BufReader::new(reader)).all(|line| sender.blocking_send(line).is_ok())
    });
    futures::stream::poll_fn(move |cx| lines.poll_recv(cx))
}

/// This is the main thread, which runs no node, so it may block.
async fn write(
    results: impl Stream<Item = (Option<String>, anyhow::Result<Outputs>)>,
    graph: &Graph,
    out: impl Write,
    progress: &ProgressBar,
) -> anyhow::Result<Tally> {
    let (mut results, mut out, mut tally) =
        (std::pin::pin!(results), BufWriter::new(out), Tally::default());
    while let Some((text, result)) = results.next().await {
        tally.lines += 1;
        progress.inc(text.as_ref().map_or(0, |text| text.len() as u64 + 1));
        progress.set_message(format!("{} lines", tally.lines));
        let outputs = match result {
            // The rest of the text is lost.
            Err(error) if text.is_none() && error.is::<io::Error>() => {
                return Err(error.context("cannot read the lines"));
            }
            result => result.map_err(|error| format!("{error:#}")),
        };
        if let Err(error) = &outputs {
            tally.failures += 1;
            tally.first_failure.get_or_insert_with(|| format!("line {}: {error}", tally.lines));
        }
        let named = outputs.as_ref().ok().map(|outputs| Named { graph, outputs });
        let record = Record {
            line: tally.lines,
            text,
            outputs: named,
            error: outputs.as_ref().err().cloned(),
            failures: outputs
                .iter()
                .flat_map(Outputs::failures)
                .map(|it| format!("{it:#}"))
                .collect(),
        };
        let written = serde_json::to_writer(&mut out, &record).map_err(io::Error::from);
        written
            .and_then(|()| writeln!(out))
            .and_then(|()| out.flush())
            .context("cannot write the results")?;
    }
    Ok(tally)
}

//! What `run` and `bench` ask of each run beside its inputs.

use std::path::PathBuf;
use std::time::Duration;

use fanin::Request;
use fanin::trace::Trace;
use fanin_pipeline::Draft;

use crate::output;

#[derive(clap::Args)]
pub struct Terms {
    /// Fail a run that takes longer, such as 250ms or 2s. Loading does not count.
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,

    /// Save a trace, for https://ui.perfetto.dev or `fanin graph --trace`.
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,
}

/// A number alone is seconds.
pub fn duration(text: &str) -> anyhow::Result<Duration> {
    Ok(match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text)?,
    })
}

pub fn limited(request: Request, timeout: Option<Duration>) -> Request {
    timeout.into_iter().fold(request, Request::timeout)
}

pub fn save(trace: &Trace, draft: Draft) -> anyhow::Result<()> {
    if let dropped @ 1.. = trace.dropped() {
        output::warning(format_args!("the trace is full, and lacks the last {dropped} events"));
    }
    draft.finish(|file| Ok(trace.write_chrome_json(file)?)).map(drop)
}

//! Runs one model after another on the embedded device, for the Python package beside it.
//!
//! It stays alive because starting a process takes longer than a small model does, and because a
//! long-lived executor shows what one model leaves behind for the next.

mod wire;

use std::io::{self, BufWriter};
use std::path::Path;
use std::sync::Mutex;

use fanin::{Executor, Plan, Request, Tensor};
use fanin_onnx::{Embedded, Model};

use crate::wire::{Failure, Stage};

const DEVICE: &str = "embedded";

/// What the first panic of this request said. The executor turns panics into errors, and the tester
/// must still tell them from refusals.
static PANIC: Mutex<Option<String>> = Mutex::new(None);

type Named = Vec<(String, Tensor)>;

fn main() -> anyhow::Result<()> {
    std::panic::set_hook(Box::new(|panic| {
        if let Ok(mut first) = PANIC.lock() {
            first.get_or_insert_with(|| panic.to_string());
        }
    }));
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(serve())
}

async fn serve() -> anyhow::Result<()> {
    let executor = Executor::builder().device(DEVICE, Embedded::new().threads(1)).build()?;
    let (mut requests, mut answers) = (io::stdin().lock(), BufWriter::new(io::stdout().lock()));
    while let Some((path, inputs)) = wire::read_request(&mut requests)? {
        let answer = answer(&executor, &path, inputs).await;
        let panic = PANIC.lock().ok().and_then(|mut first| first.take());
        match answer {
            Ok(outputs) => wire::write_outputs(&mut answers, &outputs)?,
            Err(failure) => wire::write_failure(&mut answers, &Failure { panic, ..failure })?,
        }
    }
    Ok(())
}

async fn answer(executor: &Executor, path: &Path, inputs: Named) -> Result<Named, Failure> {
    let loaded = load(executor, path).await;
    let (model, plan) = loaded.map_err(|error| Failure::new(Stage::Load, &error))?;
    let outputs = run(&model, &plan, inputs).await;
    plan.unload().await;
    outputs.map_err(|error| Failure::new(Stage::Run, &error))
}

async fn load(executor: &Executor, path: &Path) -> anyhow::Result<(Model, Plan)> {
    let model = Model::read(path)?;
    let plan = executor.load(&model.graph(DEVICE)?).await?;
    Ok((model, plan))
}

async fn run(model: &Model, plan: &Plan, inputs: Named) -> anyhow::Result<Named> {
    let request = inputs
        .into_iter()
        .fold(Request::new(), |request, (name, tensor)| request.input(name.as_str(), tensor));
    let outputs = plan.run(request).await?;
    let names = model.signature().outputs().iter().map(fanin::Port::name);
    names.map(|name| Ok((name.to_owned(), outputs.tensor(name)?.clone()))).collect()
}

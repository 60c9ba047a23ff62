//! Asks a language model, and prints its reply as it comes.
//!
//! ```sh
//! cargo run --release --features chat --example generate -- "Name three rivers."
//! ```

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use fanin::Executor;
use fanin_models::Generator;
use futures::TryStreamExt;

/// Print a language model's reply to a question.
#[derive(Parser)]
struct Args {
    question: String,
    /// A model with a chat template, as hf:OWNER/REPO or a folder.
    #[arg(long, default_value = "hf:HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// The most tokens in the reply.
    #[arg(long, default_value_t = 200)]
    tokens: usize,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let generator = Generator::load(&executor, args.model).await?;

    let call = generator.chat([args.question]).max_tokens(args.tokens);
    let (mut reply, mut out) = (call.timeout(Duration::from_secs(120)).stream(), std::io::stdout());
    while let Some(piece) = reply.try_next().await? {
        write!(out, "{piece}").and_then(|()| out.flush())?;
    }
    Ok(writeln!(out)?)
}

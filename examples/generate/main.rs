//! Continues a text with a decoder that has a key-value cache, and prints each token as it comes.
//!
//! ```sh
//! optimum-cli export onnx --model distilbert/distilgpt2 distilgpt2
//! cargo run --release --example generate -- distilgpt2 "The lighthouse keeper"
//! ```

mod decoder;
#[cfg(test)]
mod tests;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::anyhow;
use clap::Parser;
use fanin::{Executor, Request};
use futures::{Stream, StreamExt, TryStreamExt};
use tokenizers::Tokenizer;

use crate::decoder::Decoder;

/// Continue a text, always with the likeliest token.
#[derive(Parser)]
struct Args {
    /// A Hugging Face ONNX export: config.json, tokenizer.json and the model.
    folder: PathBuf,
    /// The start of the text.
    prompt: String,
    /// The most tokens to add.
    #[arg(long, default_value_t = 40)]
    tokens: usize,
    /// How long the whole text may take, in seconds.
    #[arg(long, default_value_t = 120)]
    timeout: u64,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let path = args.folder.join("tokenizer.json");
    let tokenizer = Tokenizer::from_file(&path)
        .map_err(|cause| anyhow!("{}: cannot read a tokenizer: {cause}", path.display()))?;
    let prompt = tokenizer.encode_fast(&*args.prompt, true).map_err(anyhow::Error::from_boxed)?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let decoder = Decoder::load(&executor, &args.folder).await?;

    let terms = Request::new().timeout(Duration::from_secs(args.timeout));
    let tokens = decoder.generate(prompt.get_ids().to_vec(), terms).await?.take(args.tokens);
    // A token's text depends on those before it, so the prompt goes through the decoding too.
    let tokens = futures::stream::iter(prompt.get_ids()).map(|&token| Ok(token)).chain(tokens);
    let mut text = tokenizer.decode_stream(true);
    let pieces = tokens.map(|token| text.step(token?).map_err(anyhow::Error::from_boxed));
    send(pieces.map_ok(Option::unwrap_or_default), std::io::stdout()).await?;
    executor.shutdown().await;
    Ok(())
}

/// Writes each piece as it comes. If the reader leaves, the stream is dropped, and with it its sequence.
async fn send(
    pieces: impl Stream<Item = anyhow::Result<String>>,
    mut reader: impl Write,
) -> anyhow::Result<()> {
    let mut pieces = pin!(pieces.chain(futures::stream::iter([Ok("\n".to_owned())])));
    while let Some(piece) = pieces.try_next().await? {
        match reader.write_all(piece.as_bytes()).and_then(|()| reader.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            written => written?,
        }
    }
    Ok(())
}

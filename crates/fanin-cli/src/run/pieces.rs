//! A text that is printed while it is generated.

use std::io::{self, IsTerminal, Write};

use fanin::{Outputs, Plan, Request};
use futures::StreamExt;

use crate::output;

/// `None` if the reader of the output has left, which ends the text.
pub async fn print(plan: &Plan, request: Request) -> anyhow::Result<Option<Outputs>> {
    let (mut pieces, mut out) = (plan.run_streaming::<String>(request, "pieces"), io::stdout());
    let mut is_line_open = false;
    while let Some(Ok(piece)) = pieces.next().await {
        is_line_open = !piece.ends_with('\n');
        let shown = match out.is_terminal() {
            true => piece.split('\t').map(output::plain).collect::<Vec<_>>().join("\t"),
            false => piece,
        };
        match out.write_all(shown.as_bytes()).and_then(|()| out.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(None),
            written => written?,
        }
    }
    output::print(is_line_open.then(String::new))?;
    let outputs = pieces.finish().await?;
    if outputs.tensor("finish_reason")?.strings()? == ["length"] {
        output::note("the text was cut off at its limit of tokens");
    }
    Ok(Some(outputs))
}

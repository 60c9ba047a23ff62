//! The servers, each in a process of its own.

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use fanin::{Batching, Executor, Graph, Spec};
use fanin_oip::{Listeners, Server};
use fanin_onnx::Ort;
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::model::{INPUTS, OUTPUT};
use crate::process::Process;

/// It prints fanin's address, and then the bare echo's.
pub(super) fn ours(model: Option<&Path>, threads: usize) -> anyhow::Result<Process> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["remote", "--be-server", "--threads", &threads.to_string()]);
    Process::start(
        command.args(model.iter().flat_map(|path| ["--model".as_ref(), path.as_os_str()])),
        None,
    )
}

pub(super) fn mlserver(model: &Path, threads: usize) -> anyhow::Result<Process> {
    let (folder, mut command) = (TempDir::new()?, Command::new("python3"));
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/interop/mlserver_peer.py"));
    command.arg(folder.path()).arg(model.canonicalize()?).arg(threads.to_string());
    Process::start(&mut command, Some(folder))
        .context("MLServer needs the packages in tests/interop/requirements.txt")
}

/// With metrics on, as `fanin serve` has them.
pub(super) async fn be_server(model: Option<&Path>, threads: usize) -> anyhow::Result<()> {
    let executor =
        Executor::builder().device("ort", Ort::new().threads(threads)).measure(true).build()?;
    let mut graph = Graph::builder("identity");
    let x = graph.input("x", Spec::f32());
    let y = graph.task("same", x, async |x: fanin::Tensor, _| Ok(x));
    graph.output("y", y);
    let mut server = Server::builder().model("identity", executor.load(&graph.build()?).await?);
    if let Some(model) = model {
        let mut graph = Graph::builder("minilm");
        let inputs = INPUTS.map(|name| graph.input(name, Spec::i64()));
        let encode =
            graph.node("encode", fanin_onnx::file(model)).on("ort").batch(Batching::new(16));
        let [hidden] = encode.inputs(inputs).outputs([OUTPUT]);
        graph.output(OUTPUT, hidden);
        server = server.model("minilm", executor.load(&graph.build()?).await?);
    }
    let (server, listener) = (server.build()?, TcpListener::bind("127.0.0.1:0").await?);
    println!("{} {}", listener.local_addr()?, super::echo::serve().await?);
    server.serve(Listeners::new().grpc(listener), std::future::pending()).await;
    Ok(())
}

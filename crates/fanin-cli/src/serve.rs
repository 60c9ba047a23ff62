//! `fanin serve`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use fanin::Executor;
use fanin_oip::{Listeners, Server, ServerBuilder};
use futures::FutureExt;
use tokio::net::TcpListener;

use crate::memory::Memory;
use crate::placing::Placing;
use crate::target::Target;
use crate::{output, terms};

const TOKEN: &str = "FANIN_TOKEN";

#[derive(clap::Args)]
pub struct Args {
    /// ONNX models and pipeline files. Each is served under its file's stem.
    #[arg(value_name = "TARGET", required = true)]
    targets: Vec<PathBuf>,

    /// Serve REST here: HOST:PORT, or a port of 127.0.0.1. Without either option, they are 8000 and 8001.
    #[arg(long, value_name = "ADDR", value_parser = address)]
    http: Option<SocketAddr>,

    /// Serve gRPC here.
    #[arg(long, value_name = "ADDR", value_parser = address)]
    grpc: Option<SocketAddr>,

    /// Require the bearer token in this file. Without it, the one in FANIN_TOKEN, if that is set.
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// The largest request [default: 256MiB].
    #[arg(long, value_name = "SIZE")]
    max_message_bytes: Option<ByteSize>,

    /// The most that unanswered requests and unread answers may hold together [default: 1GiB].
    #[arg(long, value_name = "SIZE")]
    max_buffered_bytes: Option<ByteSize>,

    /// The most open connections [default: 1000].
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,

    /// How long a client may be idle or slow [default: 30s].
    #[arg(long, value_name = "TIME", value_parser = terms::duration)]
    client_timeout: Option<Duration>,

    /// How long to finish accepted requests after SIGTERM or Ctrl-C [default: 25s].
    #[arg(long, value_name = "TIME", value_parser = terms::duration)]
    drain_timeout: Option<Duration>,

    #[command(flatten)]
    memory: Memory,

    #[command(flatten, next_help_heading = "Placing")]
    placing: Placing,
}

fn address(text: &str) -> anyhow::Result<SocketAddr> {
    match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.to_socket_addrs()?.min().context("it names no address"),
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let token = token(&args)?;
    let (http, grpc) = match (args.http, args.grpc) {
        (None, None) => (Some(address("8000")?), Some(address("8001")?)),
        given => given,
    };
    // Before the models, so that a taken port shows at once.
    let (mut listeners, mut places) = (Listeners::new(), Vec::new());
    for (name, address, add) in
        [("REST", http, Listeners::http as fn(_, _) -> _), ("gRPC", grpc, Listeners::grpc)]
    {
        let Some(address) = address else { continue };
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        places.push(format!("{name} on http://{}", listener.local_addr()?));
        listeners = add(listeners, listener);
        if token.is_none() && !address.ip().is_loopback() {
            output::warning(format_args!(
                "whoever reaches {address} may use it; set {TOKEN} to require a token"
            ));
        }
    }

    let mut server = token.into_iter().fold(limited(&args), ServerBuilder::bearer_token);
    let (mut names, budget) = (Vec::new(), args.memory.executor().build()?.memory().clone());
    for path in &args.targets {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        ensure!(!names.contains(&name), "two targets would be served as {name:?}; rename one");
        // An executor for each, so that every model can use all cores while the others are idle.
        // Memory that one uses is not there for the others, so they share the budget.
        let executor = Executor::builder().share_memory(&budget).measure(true);
        let target = args.memory.overrule(Target::read(path, &args.placing).await?);
        server = server.model(&*name, target.load(executor).await?.1);
        names.push(name);
    }
    let (server, stop) = (server.build()?, crate::stop::signal_to_stop()?);
    output::note(format_args!("serving {names:?}: {}", places.join(", ")));
    server.serve(listeners, stop.map(|()| output::note("draining"))).await;
    Ok(())
}

/// Never an argument, which other users of the machine can read.
fn token(args: &Args) -> anyhow::Result<Option<String>> {
    let token = match &args.token_file {
        Some(path) => Some(
            std::fs::read_to_string(path)
                .with_context(|| format!("cannot read {}", path.display()))?,
        ),
        None => std::env::var_os(TOKEN).map(|token| token.to_string_lossy().into()),
    };
    let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
    ensure!(token.as_deref() != Some(""), "the token is empty");
    Ok(token)
}

fn limited(args: &Args) -> ServerBuilder {
    let bytes = |size: ByteSize| usize::try_from(size.as_u64()).unwrap_or(usize::MAX);
    let server = args
        .max_message_bytes
        .map(bytes)
        .into_iter()
        .fold(Server::builder(), ServerBuilder::max_message_bytes);
    let server = args
        .max_buffered_bytes
        .map(bytes)
        .into_iter()
        .fold(server, ServerBuilder::max_buffered_bytes);
    let server = args.max_connections.into_iter().fold(server, ServerBuilder::max_connections);
    let server = args.client_timeout.into_iter().fold(server, ServerBuilder::client_timeout);
    args.drain_timeout.into_iter().fold(server, ServerBuilder::drain_timeout)
}

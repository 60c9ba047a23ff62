//! `fanin serve`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use fanin::Executor;
use fanin_api::Api;
use fanin_models::{HUB_PREFIX, Pretrained, is_repository};
use fanin_oip::{Listeners, Server, ServerBuilder};
use futures::FutureExt;
use tokio::net::TcpListener;

use crate::memory::Memory;
use crate::placing::Placing;
use crate::target::{self, Target};
use crate::{output, pretrained, terms};

const TOKEN: &str = "FANIN_TOKEN";

#[derive(clap::Args)]
pub struct Args {
    /// Models by name, ONNX files and pipeline files. Each is served as OWNER/REPO, as its folder's name or as its
    /// file's stem, unless it is given as NAME=TARGET.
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

    #[command(flatten, next_help_heading = "Models by name")]
    pretrained: pretrained::Options,
}

/// A target with the name that it is given, if any. A file may have `=` in its own name.
fn named(argument: &Path) -> (Option<&str>, &Path) {
    match argument.to_str().and_then(|text| text.split_once('=')) {
        Some((name, target)) if !argument.exists() && !name.starts_with(HUB_PREFIX) => {
            (Some(name), target.as_ref())
        }
        _ => (None, argument),
    }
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

    let (api, names) =
        load(&args, token.into_iter().fold(limited(&args), ServerBuilder::bearer_token)).await?;
    let stop = crate::stop::signal_to_stop()?;
    output::note(format_args!("serving {names:?}: {}", places.join(", ")));
    api.serve(listeners, stop.map(|()| output::note("draining"))).await;
    Ok(())
}

/// Also gives the names of all that it serves.
async fn load(args: &Args, mut server: ServerBuilder) -> anyhow::Result<(Api, Vec<String>)> {
    let targets = args.targets.iter().map(|argument| named(argument));
    let repositories = targets.clone().filter(|(_, path)| is_repository(path)).count();
    if repositories == 0 {
        args.pretrained.refuse();
    }
    let (mut names, mut tasks) = (Vec::new(), Vec::new());
    let mut claim = |name: &str| {
        ensure!(
            names.iter().all(|own| own != name),
            "two targets would be served as {name:?}; give one as NAME=TARGET"
        );
        names.push(name.to_owned());
        Ok(())
    };
    let budget = args.memory.executor().build()?.memory().clone();
    for (name, path) in targets {
        // An executor for each, so that every model can use all cores while the others are idle.
        // Memory that one uses is not there for the others, so they share the budget.
        let executor = Executor::builder().share_memory(&budget).measure(true);
        if is_repository(path) {
            let model = name
                .into_iter()
                .fold(args.pretrained.apply(path)?.lenient(repositories > 1), Pretrained::name);
            let (task, engine) = target::read_task(&model, &args.placing).await?;
            claim(task.name())?;
            tasks.push(task.load(&engine.add_to(executor, &engine.to_string())?.build()?).await?);
        } else {
            let name =
                name.map_or(path.file_stem().unwrap_or_default().to_string_lossy(), Into::into);
            claim(&name)?;
            let target = args.memory.overrule(Target::read(path, &args.placing).await?);
            server = server.model(&*name, target.load(executor).await?.1);
        }
    }
    Ok((Api::new(server, tasks)?, names))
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

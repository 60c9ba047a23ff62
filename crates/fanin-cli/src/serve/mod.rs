//! `fanin serve`.

mod certificate;
mod loader;
mod models;
mod repository;
mod sources;
mod stamps;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use fanin_api::Api;
use fanin_oip::{Listeners, Server, ServerBuilder};
use futures::{FutureExt, Stream, StreamExt};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use self::certificate::Certificate;
use self::loader::Loader;
use self::models::{Models, Trigger};
use self::repository::{Command, Repository};
use crate::memory::Memory;
use crate::placing::Placing;
use crate::{output, pretrained, signals, terms};

/// With `--watch`, files count as settled once they have been the same for this long.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const TOKEN: &str = "FANIN_TOKEN";

#[derive(clap::Args)]
pub struct Args {
    /// Models by name, ONNX files, pipeline files, and folders of those. Each is served as OWNER/REPO, as its folder's
    /// name or as its file's stem, unless it is given as NAME=TARGET. SIGHUP loads those again that have changed.
    #[arg(value_name = "TARGET", required = true)]
    targets: Vec<PathBuf>,

    /// Serve REST here: HOST:PORT, or a port of 127.0.0.1. Without either option, they are 8000 and 8001.
    #[arg(long, value_name = "ADDR", value_parser = address)]
    http: Option<SocketAddr>,

    /// Serve gRPC here.
    #[arg(long, value_name = "ADDR", value_parser = address)]
    grpc: Option<SocketAddr>,

    /// Load a model again when its files have changed, and have then been the same for a second.
    #[arg(long)]
    watch: bool,

    /// Let clients load and unload the models of a folder, by Triton's repository extension.
    #[arg(long)]
    allow_model_control: bool,

    /// Take only TLS connections, with the chain of certificates in this PEM file.
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key, as a PEM file.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Require the bearer token in this file. Without it, the one in FANIN_TOKEN, if that is set.
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// The largest request [default: 256MiB, or a tenth of the process's memory if that is less, but at least 16MiB].
    #[arg(long, value_name = "SIZE")]
    max_message_bytes: Option<ByteSize>,

    /// The most that unanswered requests and unread answers may hold together [default: 1GiB, or a tenth of the process's memory if that is less, but at least 16MiB].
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

fn address(text: &str) -> anyhow::Result<SocketAddr> {
    match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.to_socket_addrs()?.min().context("it names no address"),
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    // First, so that SIGHUP during the loads does not end the process, and SIGTERM does even in a container.
    let (hangups, mut stop) = (signals::hangups()?, signals::stop()?.boxed());
    let (singles, folders) = sources::parse(&args.targets)?;
    let by_name = singles.iter().filter(|source| source.is_by_name).count();
    if folders.is_empty() && by_name == 0 {
        args.pretrained.refuse();
    }
    if folders.is_empty() && args.allow_model_control {
        crate::usage("--allow-model-control needs a folder of models as a target");
    }
    let (token, tls) = (token(&args)?, args.tls_cert.as_deref().zip(args.tls_key.as_deref()));
    let certificate = tls.map(|(chain, key)| Certificate::read(chain, key)).transpose()?;
    // Before the models, so that a taken port shows at once.
    let (listeners, places) = listen(&args, token.is_some()).await?;
    let listeners = certificate.iter().map(|it| it.tls.clone()).fold(listeners, Listeners::tls);

    let (sender, commands) = mpsc::channel(1);
    let server = token.into_iter().fold(limited(&args), ServerBuilder::bearer_token);
    let names = singles.iter().map(|source| source.name.clone()).collect();
    let server = server.repository(Repository {
        folders: folders.clone(),
        singles: names,
        commands: sender,
    });
    let api = Api::new(server.allow_model_control(args.allow_model_control), [])?;
    let Args { memory, placing, pretrained, watch, .. } = args;
    let (budget, is_lenient) =
        (memory.executor().build()?.memory().clone(), by_name > 1 || !folders.is_empty());
    for folder in &folders {
        if folder.list()?.is_empty() {
            let problem =
                format!("{} has no config.json, and no model in it", folder.path().display());
            ensure!(watch || args.allow_model_control, problem);
            output::warning(problem);
        }
    }
    let loader = Loader { api: api.clone(), placing, memory, pretrained, budget, is_lenient };
    let models = tokio::select! {
        models = Models::start(loader, singles, folders) => models?,
        () = &mut stop => return Ok(()),
    };

    let stop = stop.map(|()| output::note("draining"));
    output::note(format_args!("serving {:?}: {}", api.server().model_names(), places.join(", ")));
    // On a worker, as reading a model blocks this thread.
    let serving = tokio::spawn(async move { api.serve(listeners, stop).await });
    tokio::select! {
        served = serving => Ok(served?),
        never = keep_current(models, certificate, hangups, watch, commands) => match never {},
    }
}

/// Does one load at a time.
async fn keep_current(
    mut models: Models,
    mut certificate: Option<Certificate>,
    mut hangups: impl Stream<Item = ()> + Unpin,
    watches: bool,
    mut commands: mpsc::Receiver<Command>,
) -> std::convert::Infallible {
    let mut next_poll = tokio::time::Instant::now();
    loop {
        tokio::select! {
            Some(()) = hangups.next() => {
                tracing::info!("SIGHUP: looking for changes");
                certificate.iter_mut().for_each(Certificate::renew);
                models.refresh(Trigger::Hangup).await;
            }
            () = tokio::time::sleep_until(next_poll), if watches => {
                certificate.iter_mut().for_each(Certificate::poll);
                models.refresh(Trigger::Poll).await;
                next_poll = tokio::time::Instant::now() + POLL_INTERVAL;
            }
            Some(Command { name, is_load, done }) = commands.recv() => {
                _ = done.send(if is_load { models.load(&name).await } else { models.unload(&name) });
            }
        }
    }
}

/// Also says where they are.
async fn listen(args: &Args, has_token: bool) -> anyhow::Result<(Listeners, Vec<String>)> {
    let (http, grpc) = match (args.http, args.grpc) {
        (None, None) => (Some(address("8000")?), Some(address("8001")?)),
        given => given,
    };
    let scheme = if args.tls_cert.is_some() { "https" } else { "http" };
    let (mut listeners, mut places) = (Listeners::new(), Vec::new());
    for (name, address, add) in
        [("REST", http, Listeners::http as fn(_, _) -> _), ("gRPC", grpc, Listeners::grpc)]
    {
        let Some(address) = address else { continue };
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        places.push(format!("{name} on {scheme}://{}", listener.local_addr()?));
        listeners = add(listeners, listener);
        if !has_token && !address.ip().is_loopback() {
            output::warning(format_args!(
                "whoever reaches {address} may use it; set {TOKEN} to require a token"
            ));
        }
    }
    Ok((listeners, places))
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

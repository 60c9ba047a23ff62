//! fanin's server in a process of its own, as `fanin serve` sets it up, and its clients.

use std::cell::RefCell;
use std::process::Command;
use std::time::Instant;

use anyhow::Context;
use fanin::Executor;
use fanin_api::{Api, Listeners};
use fanin_models::{Precision, Pretrained};
use fanin_onnx::{Embedded, Ort};
use futures::future::try_join_all;
use tokio::net::TcpListener;

use super::MODEL;
use crate::process::{self, Process};

#[derive(Clone, Copy)]
pub(super) struct Setup {
    pub(super) name: &'static str,
    is_on_ort: bool,
    precision: Precision,
}

impl Setup {
    pub(super) const ALL: [Self; 4] = [
        Self { name: "fanin", is_on_ort: false, precision: Precision::F32 },
        Self { name: "fanin-ort", is_on_ort: true, precision: Precision::F32 },
        Self { name: "fanin-int8", is_on_ort: false, precision: Precision::Int8 },
        Self { name: "fanin-ort-int8", is_on_ort: true, precision: Precision::Int8 },
    ];

    pub(super) fn named(name: &str) -> anyhow::Result<Self> {
        Self::ALL.into_iter().find(|setup| setup.name == name).context("no such contender")
    }

    pub(super) fn least_cosine(self) -> f32 {
        if self.precision == Precision::F32 { 0.9999 } else { 0.995 }
    }
}

/// Prints its address, the milliseconds that loading took, and the memory that this added over the size of the weights.
pub(super) async fn be_server(setup: Setup, threads: usize) -> anyhow::Result<()> {
    let executor = Executor::builder().measure(true);
    let executor = if setup.is_on_ort {
        // The library's own memory is not the model's.
        Ort::new().threads(threads).check()?;
        executor.device("onnx", Ort::new().threads(threads))
    } else {
        executor.device("onnx", Embedded::new().threads(threads))
    };
    let (start, before) = (Instant::now(), process::status("VmRSS:")?);
    let task = Pretrained::new(MODEL).precision(setup.precision).read().await?;
    let model = task.load(&executor.build()?).await?;
    let (ready, added) =
        (start.elapsed().as_secs_f64() * 1e3, (process::status("VmRSS:")? - before) * 1024.0);
    let weights = task.model().path().metadata()?.len() as f64;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{} {ready} {}", listener.local_addr()?, added / weights);
    let api = Api::new(fanin_api::Server::builder(), [model])?;
    api.serve(Listeners::new().http(listener), std::future::pending()).await;
    Ok(())
}

pub(super) struct Server {
    pub(super) setup: Setup,
    /// The two figures that it printed.
    pub(super) at_start: [f64; 2],
    url: String,
    client: reqwest::Client,
    runtime: tokio::runtime::Runtime,
    _process: Process,
}

impl Server {
    pub(super) fn start(setup: Setup, threads: usize) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["embed", "--be-server", setup.name, "--threads", &threads.to_string()]);
        let process = Process::start(&mut command, None)?;
        Ok(Self {
            setup,
            at_start: [process.words[1].parse()?, process.words[2].parse()?],
            url: format!("http://{}/v1/embeddings", process.words[0]),
            client: reqwest::Client::builder()
                .no_proxy()
                .pool_idle_timeout(std::time::Duration::from_secs(10))
                .build()?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            _process: process,
        })
    }

    pub(super) fn embed(&self, text: &str) -> anyhow::Result<Vec<f32>> {
        let mut reply: serde_json::Value =
            serde_json::from_slice(&self.runtime.block_on(self.post(text))?)?;
        Ok(serde_json::from_value(reply["data"][0]["embedding"].take())?)
    }

    /// Lets `clients` send each text once, one to a request. Gives the seconds for all, and for each.
    pub(super) fn drive(
        &self,
        texts: &[String],
        clients: usize,
    ) -> anyhow::Result<(f64, Vec<f64>)> {
        let (unsent, start) = (RefCell::new(texts.iter()), Instant::now());
        let client = async |_| {
            let mut waits = Vec::new();
            while let Some(text) = { unsent.borrow_mut().next() } {
                let sent = Instant::now();
                self.post(text).await?;
                waits.push(sent.elapsed().as_secs_f64());
            }
            anyhow::Ok(waits)
        };
        let waits = self.runtime.block_on(try_join_all((0..clients).map(client)))?;
        Ok((start.elapsed().as_secs_f64(), waits.concat()))
    }

    async fn post(&self, text: &str) -> anyhow::Result<Vec<u8>> {
        let request =
            self.client.post(&self.url).body(serde_json::json!({ "input": text }).to_string());
        Ok(request.send().await?.error_for_status()?.bytes().await?.into())
    }
}

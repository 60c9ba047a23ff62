//! A device that is a server of the protocol.

mod endpoints;
mod kernel;
mod link;
mod probe;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
pub use endpoints::Endpoints;
use fanin::{Device, DeviceInfo, Kernel, LoadContext, Program, Signature, async_trait};
use futures::FutureExt;
use futures::future::select_ok;

use self::kernel::RemoteKernel;
use self::link::Link;
use crate::wire::from_metadata;
use crate::wire::messages::{ModelMetadata, Query};

/// The model that a server calls `name`, in the version that the server chooses.
///
/// Its signature comes from the server's metadata, with the outputs' shapes as [hints](Signature::hinted),
/// unless [`Program::with_signature`] declares one. A shape of `[-1]` in the metadata is taken to
/// mean any shape.
pub fn model(name: &str) -> Program {
    model_version(name, "")
}

/// As [`model`], in one version.
pub fn model_version(name: &str, version: &str) -> Program {
    Program::new(format!("model {name:?}"), Model { name: name.into(), version: version.into() })
}

#[derive(Clone, PartialEq)]
struct Model {
    name: String,
    version: String,
}

impl Model {
    /// An ONNX file goes by its stem, as `fanin serve` names it, and any other program by its node's name.
    fn of(program: &Program, node: &str) -> Self {
        let stem = program
            .label()
            .strip_suffix(".onnx")
            .and_then(|it| Path::new(it).file_name()?.to_str());
        let unnamed = || Self { name: stem.unwrap_or(node).into(), version: String::new() };
        program.payload().cloned().unwrap_or_else(unnamed)
    }

    fn query(&self) -> Query {
        Query { name: self.name.clone(), version: self.version.clone() }
    }
}

/// One gRPC endpoint, as a device. [`Endpoints`] makes one with options, or several as replicas.
///
/// The device runs a [`model`]. For an ONNX program, such as a part of a partition, it calls the
/// model named after the file's stem. For any other program, it calls the model named after the
/// node. A node that batches has at most two partial batches at each server.
///
/// The device has one connection for calls and one for health checks. It connects on the runtime
/// that loads its first program, and reconnects by itself.
///
/// # What a call carries
/// A call carries the run's remaining deadline, trace context, priority and tenant.
///
/// - `Priority::High` is the server's level 1, `Normal` is the server's default, and `Low` is the
///   last level in the model's configuration, or 3 if the configuration has no levels.
/// - The tenant is sent as the header `fanin-tenant`, unless [`Endpoints::header`] sets that
///   header. A batch with calls from several tenants is sent without a tenant.
///
/// The `failures` in a fanin server's response are added to the run's failures. An output with the
/// wrong name, type or size fails the call with an `InvalidReply` that names the endpoint.
#[derive(Clone)]
pub struct Remote {
    link: Arc<Link>,
    /// Itself and its replicas.
    group: Arc<[Arc<Link>]>,
    slots: usize,
}

impl Remote {
    /// The server at `address`, such as `http://127.0.0.1:8001`, with the default options.
    ///
    /// # Errors
    /// If `address` is not such a URL.
    pub fn new(address: &str) -> anyhow::Result<Self> {
        Ok(Endpoints::new([address]).devices()?.remove(0))
    }
}

#[async_trait]
impl Device for Remote {
    fn info(&self) -> DeviceInfo {
        // One batch computes while the next is on its way.
        DeviceInfo::new().slots(self.slots).partial_batches(2)
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let model = Model::of(program, context.node());
        // From any replica, so that one that is down can join later.
        let asked = self.group.iter().map(|link| link.describe_model(&model).boxed());
        let ((metadata, lowest_priority), _) = select_ok(asked).await?;
        let signature = program.signature().cloned().map_or_else(|| signature(&metadata), Ok);
        let signature =
            signature.with_context(|| format!("{}: model {:?}", self.link.address, model.name));
        let signature = signature.map_err(|cause| anyhow::anyhow!("{cause:#}"))?;
        for port in signature.inputs().iter().chain(signature.outputs()) {
            ensure!(
                port.ty().spec().is_some(),
                "{:?} is {}, which cannot be sent",
                port.name(),
                port.ty()
            );
        }
        let watch = probe::watch(&self.link, model.clone(), context.health()).await;
        Ok(Arc::new(RemoteKernel {
            link: self.link.clone(),
            group: self.group.clone(),
            model,
            lowest_priority,
            info: signature.into(),
            _watch: watch,
        }))
    }
}

fn signature(metadata: &ModelMetadata) -> anyhow::Result<Signature> {
    ensure!(
        !metadata.outputs.is_empty(),
        "its metadata lists no outputs, so declare its signature"
    );
    let mut signature = Signature::new();
    for tensor in &metadata.inputs {
        signature = signature.input(&*tensor.name, from_metadata(tensor)?);
    }
    for tensor in &metadata.outputs {
        signature = signature.output(&*tensor.name, from_metadata(tensor)?);
    }
    // A server repeats what its model declares.
    Ok(signature.hinted())
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.link.address).finish()
    }
}

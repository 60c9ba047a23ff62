//! ONNX files as programs and as graphs.

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use fanin::{LoadContext, Program, Signature};

use crate::analysis::{self, Flow};
use crate::identity::Identity;
use crate::{coupling, proto, signature, storage};

/// The model at `path`, as a program for an ONNX device. The file is read when the graph is loaded.
///
/// The node takes and returns what the model declares. The shapes of its outputs and the names of its
/// dimensions are [hints](Signature::hinted), as exports get them wrong. A signature given with
/// [`Program::with_signature`] replaces the declared one, and is checked in full.
///
/// With the declared signature, an output may have any shape, two dimensions with the same name may
/// differ, and the declared shapes of intermediate values are ignored.
pub fn file(path: impl Into<PathBuf>) -> Program {
    let path = path.into();
    Program::new(path.display().to_string(), Source::File(path))
}

/// An ONNX model, or a part of one. Cheap to clone.
///
/// It holds the operators. Large weights stay in their files until a device loads them, and that fails
/// if a file has changed meanwhile.
///
/// # Weights
/// External weights must lie under the model's folder, or under the folder that the model's file
/// links to. They may also be links within the Hugging Face cache that holds the model.
///
/// Weights that the file stores as lists of numbers, and not as raw bytes, stay in memory beside
/// the engine's copy. A weight that the file also lists as an input is treated as a weight.
///
/// # Sharing
/// A device loads a model once for all nodes and plans. Two files are the same model if they have
/// the same path, bytes and external weights. Each of a node's
/// [copies](fanin::graph::NodeBuilder::copies) is loaded separately.
#[derive(Clone)]
pub struct Model(Arc<Inner>);

struct Inner {
    /// For messages: the file, and which part of it.
    label: String,
    path: PathBuf,
    proto: proto::Model,
    /// The same model without padding, for the engines that have the operator for that.
    packed: Option<proto::Model>,
    signature: Signature,
    omitted_outputs: Vec<String>,
    identity: Identity,
}

impl Model {
    /// Reads and checks the model at `path`. This blocks.
    ///
    /// # Errors
    /// If the file cannot be read or is not a whole ONNX model, its operators form a cycle, its
    /// weights are missing or outside its folder, an input is not a tensor, no output is one, or a
    /// tensor among them is of a type that fanin lacks. The error names the file.
    pub fn read(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        let path = path.as_ref();
        let label = path.display().to_string();
        let read = || {
            let (proto, identity) = storage::read(path)?;
            let model = Self::identified(label.clone(), path, proto, identity)?;
            Flow::new(model.proto().main())?;
            Ok(model)
        };
        read().map_err(|cause| in_file(&label, &cause))
    }

    /// The model's own file, and those that its weights are still in.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut proto = self.proto().clone();
        let stored = proto.weights_mut().into_iter().filter_map(|it| it.stored.as_ref());
        let weights = stored.map(|it| it.file.link.as_deref().unwrap_or(it.path()));
        let files: HashSet<_> = weights.chain([self.path()]).collect();
        files.into_iter().map(Into::into).collect()
    }

    /// Whether `file` is one of [those](Model::files).
    pub fn reads(&self, file: impl AsRef<Path>) -> bool {
        let Ok(file) = file.as_ref().canonicalize() else { return false };
        self.files().iter().any(|own| own.canonicalize().is_ok_and(|own| own == file))
    }

    pub(crate) fn new(label: String, path: &Path, proto: proto::Model) -> anyhow::Result<Self> {
        Self::identified(label, path, proto, Identity::unique())
    }

    fn identified(
        label: String,
        path: &Path,
        mut proto: proto::Model,
        identity: Identity,
    ) -> anyhow::Result<Self> {
        let omitted_outputs = signature::omit_non_tensors(proto.main_mut())?;
        let signature = signature::declared(proto.main())?;
        Ok(Self(Arc::new(Inner {
            label,
            path: path.into(),
            proto,
            packed: None,
            signature,
            omitted_outputs,
            identity,
        })))
    }

    pub(crate) fn built(
        path: &Path,
        proto: proto::Model,
        packed: Option<proto::Model>,
        identity: Identity,
    ) -> anyhow::Result<Self> {
        let (label, signature) = (path.display().to_string(), signature::exact(proto.main())?);
        let (path, omitted_outputs) = (path.into(), Vec::new());
        Ok(Self(Arc::new(Inner {
            label,
            path,
            proto,
            packed,
            signature,
            omitted_outputs,
            identity,
        })))
    }

    /// The inputs and outputs that it declares.
    pub fn signature(&self) -> &Signature {
        &self.0.signature
    }

    /// The outputs that are left out of its signature because they are not tensors, such as the maps
    /// of a classifier's `ZipMap`.
    pub fn omitted_outputs(&self) -> &[String] {
        &self.0.omitted_outputs
    }

    /// The file that it was read from, or that the model that it is a part of was.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The type and name of the operator that computes `tensor`, for messages.
    pub fn producer(&self, tensor: &str) -> Option<String> {
        let mut operators = self.proto().main().operators.iter();
        operators.find(|own| own.results().any(|name| name == tensor)).map(ToString::to_string)
    }

    /// Whether it has an operator of this type, in any domain.
    #[doc(hidden)]
    pub fn has_operator(&self, kind: &str) -> bool {
        let (mut proto, mut is_found) = (self.proto().clone(), false);
        analysis::for_each_operator(&mut proto, &mut |it| is_found |= it.op_type == kind);
        is_found
    }

    /// How many bytes of weights it has.
    pub fn weight_bytes(&self) -> u64 {
        self.proto().main().weight_bytes()
    }

    /// Whether the answer for one row can depend on the other rows, as it does with dynamic quantisation.
    pub fn couples_rows(&self) -> bool {
        self.flattened().is_ok_and(|proto| coupling::couples_rows(&proto))
    }

    /// The model as a program for an ONNX device, like [`file()`].
    pub fn program(&self) -> Program {
        Program::new(self.label(), Source::Read(self.clone()))
            .with_signature(self.signature().clone())
    }

    /// The model that `program` was [made from](Model::program), if it was.
    pub fn of(program: &Program) -> Option<&Self> {
        match program.payload()? {
            Source::Read(model) => Some(model),
            Source::File(_) => None,
        }
    }

    /// Writes the model to `path`. Weights that were external go to `path` with `.data` added. This blocks.
    ///
    /// # Errors
    /// If a file cannot be written, or the weights cannot be read.
    pub fn write(&self, path: impl AsRef<Path>) -> anyhow::Result<()> {
        let path = path.as_ref();
        storage::write(self.proto().clone(), path)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn proto(&self) -> &proto::Model {
        &self.0.proto
    }

    /// Its form for an engine that has fanin's own operators, if it has one.
    pub(crate) fn packed(&self) -> Option<&proto::Model> {
        self.0.packed.as_ref()
    }

    /// Fails if only the engines that have fanin's own operators can run it.
    #[cfg(any(feature = "ort", feature = "tract"))]
    pub(crate) fn check_standard(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            !self.proto().main().operators.iter().any(crate::decoder::operators::is_decoders),
            "a decoder that fanin builds runs only on a CPU; on this device, run an ONNX export of it"
        );
        Ok(())
    }

    /// Equal for two models that an engine would load alike.
    pub(crate) fn load_key(&self) -> (Identity, Signature) {
        (self.0.identity.clone(), self.signature().clone())
    }

    pub(crate) fn label(&self) -> &str {
        &self.0.label
    }

    pub(crate) fn name(&self) -> String {
        self.path().file_name().unwrap_or("model".as_ref()).to_string_lossy().into()
    }

    /// A copy with its local functions inlined.
    pub(crate) fn flattened(&self) -> anyhow::Result<proto::Model> {
        let mut proto = self.proto().clone();
        analysis::inline_functions(&mut proto)?;
        Ok(proto)
    }

    pub(crate) fn error(&self, cause: &anyhow::Error) -> anyhow::Error {
        in_file(self.label(), cause)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.label()).finish()
    }
}

/// The payload of an ONNX program.
#[derive(Clone)]
enum Source {
    File(PathBuf),
    Read(Model),
}

/// What every ONNX device does first: finds the model, and takes any correction of its signature.
pub(crate) async fn for_load(
    program: &Program,
    context: &LoadContext<'_>,
) -> anyhow::Result<Model> {
    let source: &Source = program.payload().with_context(|| {
        format!("device {:?} runs ONNX models, not {}", context.device(), program.label())
    })?;
    let model = match source.clone() {
        Source::Read(model) => model,
        Source::File(path) => tokio::task::spawn_blocking(|| Model::read(path)).await??,
    };
    let Some(given) = program.signature().filter(|&given| given != model.signature()) else {
        return Ok(model);
    };
    let mut proto = model.proto().clone();
    signature::correct(proto.main_mut(), given).map_err(|cause| model.error(&cause))?;
    let (label, path, identity) =
        (model.0.label.clone(), model.0.path.clone(), model.0.identity.clone());
    let (signature, omitted_outputs) = (given.clone(), model.0.omitted_outputs.clone());
    Ok(Model(Arc::new(Inner {
        label,
        path,
        proto,
        packed: None,
        signature,
        omitted_outputs,
        identity,
    })))
}

/// One message with the file and the cause, so that both show wherever only one would. It keeps the kind
/// of a [`fanin::Error`] in the cause.
fn in_file(label: &str, cause: &anyhow::Error) -> anyhow::Error {
    let message = format!("{label}: {cause}");
    match cause.chain().find_map(|link| link.downcast_ref::<fanin::Error>()) {
        Some(error) => fanin::Error::new(error.kind(), message).into(),
        None => anyhow!(message),
    }
}

//! Which engines run a model, and in how many parts.

use anyhow::bail;
use fanin::{Executor, Graph, Plan};
use fanin_onnx::{Embedded, Model, Partition, Strategy, Support};
use fanin_pipeline::Engine;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum DeviceKind {
    /// The built-in CPU engine.
    Embedded,
    /// ONNX Runtime on the CPU, from the library that ORT_DYLIB_PATH names.
    Ort,
}

impl DeviceKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Embedded => "embedded",
            Self::Ort => "ort",
        }
    }

    pub fn engine(self) -> Engine {
        match self {
            Self::Embedded => Engine::Embedded,
            Self::Ort => Engine::Ort,
        }
    }
}

#[derive(clap::Args)]
pub struct Placing {
    /// What runs the model [default: embedded]. With `embedded,ort`, each operator goes to the first
    /// that runs it correctly.
    #[arg(long = "device", value_name = "DEVICE", value_enum, value_delimiter = ',')]
    pub devices: Vec<DeviceKind>,

    /// Cut the model into N parts of about equal cost.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    parts: Option<u32>,

    /// Allow no part more weights than this, such as 500MB or 2GiB.
    #[arg(long, value_name = "SIZE")]
    memory: Option<bytesize::ByteSize>,

    /// Cut the model after this tensor. Repeat it for more cuts.
    #[arg(long, value_name = "TENSOR", conflicts_with = "parts")]
    at: Vec<String>,
}

impl Placing {
    pub fn kinds(&self) -> &[DeviceKind] {
        if self.devices.is_empty() { &[DeviceKind::Embedded] } else { &self.devices }
    }

    pub fn cuts(&self) -> bool {
        self.parts.is_some()
            || self.memory.is_some()
            || !self.at.is_empty()
            || self.devices.len() > 1
    }

    pub fn partition(&self, model: &Model) -> anyhow::Result<Partition> {
        let (embedded, anything) = (Embedded::new(), |_: &str| true);
        let support = |kind: &DeviceKind| -> (_, &dyn Support) {
            match kind {
                DeviceKind::Embedded => (kind.name(), &embedded),
                DeviceKind::Ort => (kind.name(), &anything),
            }
        };
        let limit = self.memory.map(|size| size.as_u64());
        let strategy = match (self.kinds(), self.parts, self.at.as_slice()) {
            ([_], Some(count), _) => Strategy::parts(count as usize),
            ([_], None, []) => Strategy::fit(limit.unwrap_or(u64::MAX)),
            ([_], None, tensors) => Strategy::at(tensors),
            (kinds, None, []) => Strategy::by_support(kinds.iter().map(support)),
            _ => bail!(
                "with several devices their operators decide the cuts; leave out --parts and --at"
            ),
        };
        let partition =
            model.partition(&limit.into_iter().fold(strategy, Strategy::memory_limit))?;
        Ok(match self.kinds() {
            [only] => partition.on([only.name()]),
            _ => partition,
        })
    }

    /// The model's graph, and the devices that it uses.
    pub fn graph(&self, model: &Model) -> anyhow::Result<(Graph, Vec<DeviceKind>)> {
        if !self.cuts() {
            return Ok((model.graph(self.kinds()[0].name())?, self.kinds().to_vec()));
        }
        let partition = self.partition(model)?;
        let is_used =
            |kind: &DeviceKind| partition.parts().iter().any(|part| part.devices == [kind.name()]);
        let used = [DeviceKind::Embedded, DeviceKind::Ort].into_iter().filter(is_used).collect();
        Ok((partition.graph()?, used))
    }
}

pub async fn load(graph: &Graph, kinds: &[DeviceKind]) -> anyhow::Result<Plan> {
    let add = |builder, kind: &DeviceKind| kind.engine().add_to(builder, kind.name());
    Ok(kinds.iter().try_fold(Executor::builder(), add)?.build()?.load(graph).await?)
}

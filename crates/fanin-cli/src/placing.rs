//! Which engines run a model, and in how many parts.

use anyhow::bail;
use fanin::{Executor, ExecutorBuilder, Graph, Plan};
use fanin_onnx::{Embedded, Model, Part, Partition, Strategy, Support};
use fanin_pipeline::Engine;

use crate::output;

#[derive(Clone, clap::Args)]
pub struct Placing {
    /// What runs the model: embedded, ort, cuda or ort-cuda[:N]; see `fanin devices`.
    /// With `embedded,ort`, each operator goes to the first that runs it correctly. That is the
    /// default if ONNX Runtime is there, and otherwise it is embedded.
    #[arg(long = "device", value_name = "DEVICE", value_delimiter = ',')]
    pub devices: Vec<Engine>,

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
    pub fn kinds(&self) -> &[Engine] {
        if self.devices.is_empty() { &[Engine::Embedded] } else { &self.devices }
    }

    pub fn cuts(&self) -> bool {
        self.parts.is_some()
            || self.memory.is_some()
            || !self.at.is_empty()
            || self.devices.len() > 1
    }

    pub fn partition(&self, model: &Model) -> anyhow::Result<Partition> {
        let unknown = self.kinds().iter().rev().skip(1).find(|kind| **kind != Engine::Embedded);
        if let Some(kind) = unknown.filter(|kind| self.kinds().last() != Some(kind)) {
            bail!(
                "{kind} is taken to run every operator, so no device after it would get one; list it last"
            );
        }
        let (embedded, anything) = (Embedded::new(), |_: &str| true);
        let names: Vec<_> = self.kinds().iter().map(Engine::to_string).collect();
        let support = |kind: &Engine| -> &dyn Support {
            if *kind == Engine::Embedded { &embedded } else { &anything }
        };
        let limit = self.memory.map(|size| size.as_u64());
        let strategy = match (self.kinds(), self.parts, self.at.as_slice()) {
            ([_], Some(count), _) => Strategy::parts(count as usize),
            ([_], None, []) => Strategy::fit(limit.unwrap_or(u64::MAX)),
            ([_], None, tensors) => Strategy::at(tensors),
            (kinds, None, []) => Strategy::by_support(
                names.iter().map(String::as_str).zip(kinds.iter().map(support)),
            ),
            _ => bail!(
                "with several devices their operators decide the cuts; leave out --parts and --at"
            ),
        };
        let partition =
            model.partition(&limit.into_iter().fold(strategy, Strategy::memory_limit))?;
        Ok(match names.as_slice() {
            [only] => partition.on([only.as_str()]),
            _ => partition,
        })
    }

    /// With ONNX Runtime for every part, if no device is chosen and the model needs it.
    pub fn or_ort(self, model: &Model) -> Self {
        let need = if self.devices.is_empty() { Engine::need_for_ort(model) } else { None };
        let Some(reason) = need else { return self };
        output::note(format_args!("{reason}; ONNX Runtime runs the model"));
        Self { devices: vec![Engine::Ort], ..self }
    }

    /// The model's graph, and the devices that it uses.
    pub fn graph(&self, model: &Model) -> anyhow::Result<(Graph, Vec<Engine>)> {
        let need = if self.devices.is_empty() { Engine::need_for_ort(model) } else { None };
        let Some(reason) = need else { return self.graph_as_chosen(model) };
        let on = |devices| Self { devices, ..self.clone() }.graph_as_chosen(model);
        // The model cannot be cut by its operators if it has other cuts, or no place for one.
        let (placed, what) = match on(vec![Engine::Embedded, Engine::Ort]) {
            Ok(placed) => (placed, "such operators"),
            Err(_) => (on(vec![Engine::Ort])?, "the model"),
        };
        output::note(format_args!("{reason}; ONNX Runtime runs {what}"));
        Ok(placed)
    }

    fn graph_as_chosen(&self, model: &Model) -> anyhow::Result<(Graph, Vec<Engine>)> {
        if !self.cuts() {
            return Ok((model.graph(&self.kinds()[0].to_string())?, self.kinds().to_vec()));
        }
        let partition = self.partition(model)?;
        let mut used = Vec::new();
        for &kind in self.kinds() {
            let has_it = |part: &Part| part.devices == [kind.to_string()];
            used.extend(
                (!used.contains(&kind) && partition.parts().iter().any(has_it)).then_some(kind),
            );
        }
        Ok((partition.graph()?, used))
    }
}

pub async fn load(
    builder: ExecutorBuilder,
    graph: &Graph,
    kinds: &[Engine],
) -> anyhow::Result<(Executor, Plan)> {
    let add = |builder, kind: &Engine| kind.add_to(builder, &kind.to_string());
    let executor = kinds.iter().try_fold(builder, add)?.build()?;
    let plan = executor.load(graph).await?;
    Ok((executor, plan))
}

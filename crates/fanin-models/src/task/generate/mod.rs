//! The task `generate`. Its graph is `prompt` → `tokenize` → `answer` → `tensors`, where `answer` is the scheduler.

mod message;
mod pending;
mod prompts;
mod read;
#[cfg(feature = "chat")]
mod template;

use std::sync::Arc;

use fanin::{
    Call, Device, Graph, GraphBuilder, Kernel, KernelInfo, LoadContext, MemoryReservation, Program,
    Reply, Signature, Spec, Tensor, Type, async_trait,
};
use fanin_onnx::Model;

pub(super) use self::message::Prompt;
pub use self::message::{Message, Role};
pub use self::pending::{CompletionStream, PendingCompletion};
use self::prompts::Prompts;
pub(super) use self::read::read;
use super::{ANSWER, outputs};
use crate::generation::export::{Export, ExportDecoder};
use crate::generation::paged::PagedDecoder;
use crate::generation::{Completion, Decoder, Job, Limits, PAGE_TOKENS, Scheduler, Stepper};

/// The node whose value is the [`Prompt`]. A handle supplies that.
const PROMPT: &str = "read";
const PIECES: &str = "pieces";
/// By default the cache has this much, or what the longest sequence needs if that is more, as far as the budget allows.
const CACHE_BYTES: u64 = 1 << 30;

pub(super) struct Generation {
    pub(super) model: Model,
    pub(super) prompts: Prompts,
    pub(super) step_tokens: usize,
    form: Form,
    page_bytes: u64,
    cache_bytes: Option<u64>,
}

enum Form {
    Built { layers: usize },
    Export(Arc<Export>),
}

impl Generation {
    pub(super) fn is_built(&self) -> bool {
        matches!(self.form, Form::Built { .. })
    }

    pub(super) fn choices(&self) -> Vec<(&'static str, String)> {
        let Prompts { max_length, defaults, chats, .. } = &self.prompts;
        let sampling = [
            ("temperature", Some(defaults.effective_temperature())),
            ("top_k", defaults.top_k.map(|it| it as f32)),
            ("top_p", defaults.top_p),
            ("repetition_penalty", defaults.repetition_penalty),
        ];
        let sampling = sampling.iter().filter_map(|(name, it)| Some(format!("{name} {}", (*it)?)));
        let tokens = self.pages(u64::MAX).saturating_mul(PAGE_TOKENS as u64);
        vec![
            ("max_length", format!("{max_length} tokens, the reply's included")),
            ("batches", format!("{} tokens", self.step_tokens)),
            (
                "cache",
                format!(
                    "room for {tokens} tokens, of {} bytes each",
                    self.page_bytes / PAGE_TOKENS as u64
                ),
            ),
            ("chat", chats.to_string()),
            ("sampling", sampling.collect::<Vec<_>>().join(", ")),
        ]
    }

    pub(super) fn add_to(
        self: &Arc<Self>,
        graph: &mut GraphBuilder,
        name: &str,
        devices: &[String],
    ) -> fanin::Result<()> {
        let (text, pieces) =
            (graph.input("prompt", Spec::bytes().dim(1)), graph.channel::<String>(PIECES));
        let (this, chats) = (self.clone(), self.prompts.chats);
        let prompt = graph.blocking(PROMPT, text, move |text: Tensor, _| {
            let text = text.strings()?.concat();
            Ok(if chats { Prompt::Chat(vec![Message::user(text)]) } else { Prompt::Text(text) })
        });
        let job = graph.blocking("tokenize", prompt.shared(), move |prompt, call| {
            Ok(this.prompts.job(&prompt, call)?)
        });

        let step = match (&self.form, &format!("{name} step")) {
            (Form::Built { .. }, name) => PagedDecoder::graph(name, &self.model, devices)?,
            (Form::Export(export), name) => export.graph(name, &self.model, devices)?,
        };
        let loader = Loader { generation: self.clone(), step: step.clone() };
        let node = graph.node(ANSWER, Program::around("the scheduler", &step, loader));
        let answer = node.input(job).emits(pieces).output_value();
        let ports = ["text", "finish_reason"].map(|name| (name, Spec::bytes().dim(1)));
        outputs::add(graph, answer, ports, |completion: &Completion| {
            Ok([completion.text.clone(), completion.finish_reason.to_string()]
                .map(|it| vec![it].into()))
        });
        Ok(())
    }

    /// How many pages the cache gets, when `free` bytes of the budget are not held.
    fn pages(&self, free: u64) -> u64 {
        let of_longest = self.prompts.max_length.div_ceil(PAGE_TOKENS) as u64;
        let usual = (CACHE_BYTES / self.page_bytes)
            .clamp(of_longest, of_longest.saturating_mul(self.step_tokens as u64));
        self.cache_bytes
            .map_or(usual.min(free / 4 / self.page_bytes).max(1), |bytes| bytes / self.page_bytes)
    }
}

struct Loader {
    generation: Arc<Generation>,
    step: Graph,
}

#[async_trait]
impl Device for Loader {
    async fn load(
        &self,
        _: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let (generation, budget) = (&*self.generation, context.memory());
        let plan = context.load_graph(&self.step).await?;
        let (decoder, takes_pieces): (Box<dyn Decoder>, _) = match &generation.form {
            Form::Built { layers } => (Box::new(PagedDecoder::new(plan, *layers)), true),
            Form::Export(export) => {
                (Box::new(ExportDecoder::new(plan, export.clone())), export.takes_pieces())
            }
        };
        let (pages, page_bytes) =
            (generation.pages(budget.limit().saturating_sub(budget.held())), generation.page_bytes);
        let _cache = budget.hold(pages * page_bytes)?;
        let limits =
            Limits { pages: pages.try_into()?, step_tokens: generation.step_tokens, takes_pieces };
        let scheduler = Scheduler::new(Stepper::new(decoder, context.workers()?), limits);
        let signature = Signature::new()
            .input("job", Type::of::<Job>())
            .optional_input(PIECES, Type::channel::<String>())
            .output(ANSWER, Type::of::<Completion>());
        Ok(Arc::new(Generating { scheduler, info: signature.into(), _cache }))
    }
}

struct Generating {
    scheduler: Scheduler,
    info: KernelInfo,
    /// All of it from the start, though a page takes its memory only when it is first used.
    _cache: MemoryReservation,
}

#[async_trait]
impl Kernel for Generating {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, mut call: Call) -> anyhow::Result<Reply> {
        let (job, pieces) = (call.take_value(0)?, call.emitter(1)?);
        Ok(Reply::value(self.scheduler.generate(&call, job, pieces).await?))
    }
}

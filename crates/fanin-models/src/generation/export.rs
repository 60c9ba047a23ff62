//! A decoder as Optimum exports it, which takes its cache as inputs and returns a longer one.
//!
//! For each call the cache is copied out of the pages, padded on the left, and the new part is copied back. Sequences
//! of like length that decode share a call. A piece of a prompt has one of its own, since all rows would be padded to its length.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use fanin::{
    Call, DType, Element, Graph, Plan, Port, Program, Reply, Request, Spec, Tensor, TensorMut,
    async_trait, bf16, f16,
};
use fanin_onnx::Model;
use parking_lot::Mutex;
use serde_json::Value;

use super::decoder::{Decoder, PAGE_TOKENS, Piece};
use crate::network::{PAST, cache_shape};

const ROWS: &str = "rows";
const LOGITS: &str = "logits";
/// Rows up to this length always share a call.
const FREE_PADDING: usize = 256;

/// What an export takes.
pub(crate) struct Export {
    inputs: Vec<(Input, DType)>,
    /// The outputs with the longer cache, in the order of the inputs, and their heads and those heads' width.
    caches: Vec<(String, [usize; 2])>,
    cache_type: DType,
    /// Whether rows of different lengths can share a call.
    takes_padding: bool,
    /// Whether a row's answer would depend on the others.
    takes_one_row: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Input {
    Tokens,
    Mask,
    Positions,
    HasPast,
    LogitsToKeep,
    Past(usize),
}

/// For each of the caches, each head has the numbers of each token. It takes its memory when it is first written.
type Page = Arc<Mutex<Option<TensorMut>>>;

/// One row of a call. All have the same number of new tokens.
struct Row {
    piece: Piece,
    pages: Vec<Page>,
}

macro_rules! for_cache_type {
    ($export:ident.$method:ident($($argument:expr),*)) => {
        match $export.cache_type {
            DType::F16 => $export.$method::<f16>($($argument),*),
            DType::BF16 => $export.$method::<bf16>($($argument),*),
            _ => $export.$method::<f32>($($argument),*),
        }
    };
}

impl Export {
    pub(crate) fn new(model: &Model, config: &Value) -> anyhow::Result<Self> {
        let (mut inputs, mut caches, signature) = (Vec::new(), Vec::new(), model.signature());
        for port in signature.inputs() {
            let input = match port.name() {
                "input_ids" => Input::Tokens,
                "attention_mask" => Input::Mask,
                "position_ids" => Input::Positions,
                "use_cache_branch" => Input::HasPast,
                "num_logits_to_keep" => Input::LogitsToKeep,
                name if let Some(layer) = name.strip_prefix(PAST) => {
                    caches.push((format!("present{layer}"), cache_shape(port, config)?));
                    Input::Past(caches.len() - 1)
                }
                name => bail!("it has the input {name:?}, which a decoder of text does not"),
            };
            inputs.push((input, port.ty().spec().and_then(Spec::dtype).unwrap_or(DType::I64)));
        }
        let past = inputs.iter().find(|(input, _)| matches!(input, Input::Past(_)));
        let &(_, cache_type) =
            past.context("it has no cache: export it for `text-generation-with-past`")?;
        ensure!(
            [DType::F32, DType::F16, DType::BF16].contains(&cache_type),
            "its cache is of type {cache_type}"
        );
        for name in caches.iter().map(|(name, _)| &**name).chain([LOGITS]) {
            let has_it = signature.outputs().iter().map(Port::name).any(|own| own == name);
            ensure!(has_it, "it has no output {name:?}");
        }
        let has = |input| inputs.iter().any(|&(own, _)| own == input);
        // That operator takes every row to start at the cache's first place.
        let takes_padding =
            has(Input::Mask) && has(Input::Positions) && !model.has_operator("GroupQueryAttention");
        Ok(Self { inputs, caches, cache_type, takes_padding, takes_one_row: model.couples_rows() })
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.page_len() * if self.cache_type == DType::F32 { 4 } else { 2 }
    }

    /// A merged export's branch for a cache may have been traced with one new token, and so have no causal mask.
    pub(crate) fn takes_pieces(&self) -> bool {
        self.inputs.iter().all(|&(input, _)| input != Input::HasPast)
    }

    pub(crate) fn graph(
        self: &Arc<Self>,
        name: &str,
        model: &Model,
        devices: &[String],
    ) -> fanin::Result<Graph> {
        let (mut graph, before, after) = (Graph::builder(name), self.clone(), self.clone());
        let rows = graph.input_value::<Vec<Row>>(ROWS);
        let gather = Program::blocking(move |call: &mut Call| before.gather(call));
        let inputs = (graph.node("gather", gather).input(rows))
            .output_list(model.signature().inputs().iter().map(Port::name));
        let node = graph.node("model", model.program()).on_any(devices.iter().map(String::as_str));
        let presents = self.caches.iter().map(|(name, _)| &**name);
        let outputs = node.inputs(inputs).output_list([LOGITS].into_iter().chain(presents));
        let scatter = Program::blocking(move |call: &mut Call| {
            for_cache_type!(after.scatter(call)).and_then(|()| last_logits(call.input(1)?))
        });
        let logits = graph.node("scatter", scatter).input(rows).inputs(outputs).output();
        graph.output(LOGITS, logits);
        graph.build()
    }

    fn page_len(&self) -> usize {
        self.start_in_page(self.caches.len())
    }

    fn start_in_page(&self, cache: usize) -> usize {
        self.caches[..cache].iter().map(|(_, [heads, width])| heads * width * PAGE_TOKENS).sum()
    }

    fn gather(&self, call: &Call) -> anyhow::Result<Reply> {
        let rows = call.value::<Vec<Row>>(0)?;
        let (past, new) = (longest(rows), rows[0].piece.tokens.len());
        let matrix = |dtype, width: usize, element: &dyn Fn(&Piece, usize) -> usize| {
            let all = rows.iter().flat_map(|row| (0..width).map(|at| element(&row.piece, at)));
            anyhow::Ok(match dtype {
                DType::I32 => Tensor::new([rows.len(), width], all.map(|it| it as i32).collect())?,
                _ => Tensor::new([rows.len(), width], all.map(|it| it as i64).collect())?,
            })
        };
        let input = |(index, &(input, dtype)): (usize, _)| match input {
            Input::Tokens => matrix(dtype, new, &|piece, at| piece.tokens[at] as usize),
            Input::Mask => {
                matrix(dtype, past + new, &|piece, at| (at + piece.cached >= past).into())
            }
            Input::Positions => matrix(dtype, new, &|piece, at| piece.cached + at),
            Input::HasPast => Ok([past > 0].into()),
            Input::LogitsToKeep => Ok(Tensor::scalar(1_i64)),
            Input::Past(cache) => {
                let [heads, width] = self.caches[cache].1;
                let mut all = call.alloc_output(index, dtype, [rows.len(), heads, past, width])?;
                for_cache_type!(self.read_pages(rows, cache, &mut all))?;
                Ok(all.freeze())
            }
        };
        self.inputs.iter().enumerate().map(input).collect()
    }

    fn read_pages<T: Element + Copy>(
        &self,
        rows: &[Row],
        cache: usize,
        all: &mut TensorMut,
    ) -> anyhow::Result<()> {
        let (len, all) = (all.shape()[2], all.as_mut_slice::<T>()?);
        self.for_each_run(
            rows,
            cache,
            len,
            |piece| 0..piece.cached,
            |in_page: &mut [T], at| {
                all[at..][..in_page.len()].copy_from_slice(in_page);
            },
        )
    }

    fn scatter<T: Element + Copy>(&self, call: &Call) -> anyhow::Result<()> {
        let rows = call.value::<Vec<Row>>(0)?;
        let new = rows[0].piece.tokens.len();
        for (cache, (name, [heads, width])) in self.caches.iter().enumerate() {
            let (present, len) = (call.input(2 + cache)?, longest(rows) + new);
            let (shape, expected) = (present.shape(), [rows.len(), *heads, len, *width]);
            ensure!(shape == expected, "its output {name:?} is {shape:?}, and not {expected:?}");
            let (all, tokens) = (present.as_slice::<T>()?, |it: &Piece| it.cached..it.cached + new);
            self.for_each_run(rows, cache, len, tokens, |in_page: &mut [T], at| {
                in_page.copy_from_slice(&all[at..][..in_page.len()]);
            })?;
        }
        Ok(())
    }

    /// Calls `copy` with each run of numbers that the pages have for the rows' `tokens`, and with its place in a tensor
    /// of `len` tokens. In that tensor the tokens of all rows end at the last place.
    fn for_each_run<T: Element + Copy>(
        &self,
        rows: &[Row],
        cache: usize,
        len: usize,
        tokens: impl Fn(&Piece) -> Range<usize>,
        mut copy: impl FnMut(&mut [T], usize),
    ) -> anyhow::Result<()> {
        let ([heads, width], start) = (self.caches[cache].1, self.start_in_page(cache));
        for (index, Row { piece, pages }) in rows.iter().enumerate() {
            let Range { start: mut token, end } = tokens(piece);
            while token < end {
                let (mut page, slot) = (pages[token / PAGE_TOKENS].lock(), token % PAGE_TOKENS);
                let page = match &mut *page {
                    Some(page) => page,
                    empty => empty.insert(TensorMut::zeros(self.cache_type, [self.page_len()])?),
                };
                let (page, count) =
                    (page.as_mut_slice::<T>()?, (PAGE_TOKENS - slot).min(end - token));
                for head in 0..heads {
                    let run =
                        &mut page[start + (head * PAGE_TOKENS + slot) * width..][..count * width];
                    copy(run, ((index * heads + head + 1) * len - (end - token)) * width);
                }
                token += count;
            }
        }
        Ok(())
    }
}

fn longest(rows: &[Row]) -> usize {
    rows.iter().map(|row| row.piece.cached).max().unwrap_or(0)
}

/// Those of each row's last token, as `f32`.
fn last_logits(all: &Tensor) -> anyhow::Result<Tensor> {
    let [rows, tokens, width] = all.dims()?;
    let (all, mut last) = (all.reshape([rows * tokens, width])?, Vec::new());
    for end in (1..=rows).map(|row| row * tokens) {
        let row = all.rows(end.saturating_sub(1)..end)?;
        match row.as_slice::<f32>() {
            Ok(row) => last.extend_from_slice(row),
            Err(_) => last.extend(row.to_f64s().into_iter().flatten().map(|it| it as f32)),
        }
    }
    Ok(Tensor::new([rows, width], last)?)
}

pub(crate) struct ExportDecoder {
    plan: Plan,
    export: Arc<Export>,
    pages: Mutex<Vec<Page>>,
}

impl ExportDecoder {
    /// `plan` is of the export's [graph](Export::graph).
    pub(crate) fn new(plan: Plan, export: Arc<Export>) -> Self {
        Self { plan, export, pages: Mutex::default() }
    }
}

#[async_trait]
impl Decoder for ExportDecoder {
    async fn step(&self, call: &Call, pieces: &[&Piece]) -> fanin::Result<Vec<Tensor>> {
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for (index, piece) in pieces.iter().enumerate() {
            let is_alone = piece.tokens.len() > 1 || piece.cached == 0 || self.export.takes_one_row;
            // A row is padded to twice its length at most, so a call's copy of the cache is bounded as the cache is.
            let class = piece.cached.max(FREE_PADDING).next_power_of_two();
            let length = if self.export.takes_padding { class } else { piece.cached };
            calls.entry((is_alone.then_some(index), length)).or_default().push(index);
        }
        let mut logits = vec![None; pieces.len()];
        for members in calls.into_values() {
            let row = |&index: &usize| {
                let (piece, is_shared) =
                    (pieces[index].clone(), |it: &_| Arc::strong_count(it) > 1);
                Row {
                    pages: piece.resolve(&mut self.pages.lock(), Page::default, is_shared),
                    piece,
                }
            };
            let request = Request::new().value(ROWS, members.iter().map(row).collect::<Vec<_>>());
            let all: Tensor = call.run(&self.plan, request).await?.take(LOGITS)?;
            for (row, index) in members.into_iter().enumerate() {
                logits[index] = pieces[index].wants_logits.then_some(all.rows(row..row + 1)?);
            }
        }
        Ok(logits.into_iter().flatten().collect())
    }
}

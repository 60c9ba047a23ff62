//! A call of a task, before and after it runs.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use fanin::{Call, Outputs, Plan, Priority, Request, Run};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::ANSWER;
use super::call::{Aggregation, CallOptions, Prompt, Scoring};
use super::classify::Label;
use super::embed::Embedding;
use super::entities::Entity;
use super::rerank::Ranked;
use super::text::{Group, Row, SPLIT, TOKENIZE};
use crate::tokenizer::Side;

/// A call of a task, which starts when it is awaited and gives [`Results<T>`]. Dropping that future cancels its run.
///
/// It fails as [`Plan::run`] does. An input or an option that the model cannot take is `InvalidInput`.
#[must_use = "nothing runs until this is awaited"]
pub struct Pending<T> {
    plan: Plan,
    request: Request,
    options: CallOptions,
    input: Input,
    item: PhantomData<fn() -> T>,
}

/// What a call works on.
pub(super) enum Input {
    Texts,
    /// Texts of which only the tokens are wanted.
    TextsToSplit,
    Ids(Arc<Embedding>, Vec<Vec<u32>>),
    Images,
}

/// What a call gives for each of its inputs. It is used, and serialised, like a slice or a `Vec`.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(transparent)]
pub struct Results<T> {
    items: Vec<T>,
    #[serde(skip)]
    tokens: usize,
}

/// The methods that set the parameters of `self.request`.
macro_rules! request_setters {
    () => {
        /// As [`Request::timeout`].
        pub fn timeout(self, timeout: Duration) -> Self {
            self.with(|request| request.timeout(timeout))
        }

        /// As [`Request::deadline`].
        pub fn deadline(self, deadline: impl Into<tokio::time::Instant>) -> Self {
            self.with(|request| request.deadline(deadline))
        }

        /// As [`Request::priority`].
        pub fn priority(self, priority: Priority) -> Self {
            self.with(|request| request.priority(priority))
        }

        /// As [`Request::tenant`].
        pub fn tenant(self, name: impl Into<Arc<str>>) -> Self {
            self.with(|request| request.tenant(name))
        }

        /// Sets any other parameter of its request, such as a trace or a cancellation token.
        pub fn with(self, change: impl FnOnce(Request) -> Request) -> Self {
            Self { request: change(self.request), ..self }
        }
    };
}
pub(super) use request_setters;

impl<T: Clone + Send + Sync + 'static> Pending<T> {
    pub(super) fn new(plan: &Plan, request: Request, input: Input) -> Self {
        Self {
            plan: plan.clone(),
            request,
            options: CallOptions::default(),
            input,
            item: PhantomData,
        }
    }

    request_setters!();

    /// Whether a text that is too long is cut or refused.
    pub fn truncate(mut self, truncates: bool) -> Self {
        self.options.truncates = Some(truncates);
        self
    }

    /// Which end of such a text is dropped. Entities are found in all of a text, whatever this says.
    pub fn truncate_side(mut self, side: Side) -> Self {
        self.options.truncate_side = Some(side);
        self
    }

    /// Starts it inside a node's call, as [`Call::run`] does. It then shares that run's admission, deadline,
    /// cancellation, priority and tenant.
    pub fn within(self, call: &Call) -> BoxFuture<'static, fanin::Result<Results<T>>> {
        self.start(|plan, request| call.run(plan, request))
    }

    fn start(
        self,
        run: impl FnOnce(&Plan, Request) -> Run,
    ) -> BoxFuture<'static, fanin::Result<Results<T>>> {
        let Self { plan, request, options, input, .. } = self;
        let answer = if let Input::TextsToSplit = input { SPLIT } else { ANSWER };
        let request = match input {
            Input::Texts => request.output(TOKENIZE),
            Input::TextsToSplit | Input::Images => request,
            Input::Ids(embedding, rows) => match embedding.group_ids(rows, &options) {
                Ok(groups) => request.supply_value(TOKENIZE, groups).output(TOKENIZE),
                Err(error) => return std::future::ready(Err(error)).boxed(),
            },
        };
        let request =
            if options == CallOptions::default() { request } else { request.context(options) };
        run(&plan, request.output(answer))
            .map(move |outputs| Results::read(outputs?, answer))
            .boxed()
    }
}

impl Pending<Vec<f32>> {
    /// As [`Pretrained::prompt_name`](super::Pretrained::prompt_name), for this call.
    pub fn prompt_name(mut self, name: impl Into<String>) -> Self {
        self.options.prompt = Some(Prompt::Named(name.into()));
        self
    }

    /// As [`Pretrained::prefix`](super::Pretrained::prefix), for this call.
    pub fn prefix(mut self, text: impl Into<String>) -> Self {
        self.options.prompt = Some(Prompt::Text(text.into()));
        self
    }

    /// As [`Pretrained::dimensions`](super::Pretrained::dimensions), for this call.
    pub fn dimensions(mut self, dimensions: usize) -> Self {
        self.options.dimensions = Some(dimensions);
        self
    }

    /// As [`Pretrained::normalize`](super::Pretrained::normalize), for this call.
    pub fn normalize(mut self, normalizes: bool) -> Self {
        self.options.normalizes = Some(normalizes);
        self
    }
}

impl Pending<Ranked> {
    /// Reads no more than the first `tokens` of each text, even if more would fit beside the query.
    pub fn max_text_tokens(mut self, tokens: usize) -> Self {
        self.options.text_tokens = Some(tokens);
        self
    }
}

impl Pending<Vec<Label>> {
    /// As [`Pretrained::top_k`](super::Pretrained::top_k), for this call.
    pub fn top_k(mut self, labels: usize) -> Self {
        self.options.top_k = Some(labels);
        self
    }

    /// How logits become scores, in place of what the model's `problem_type` calls for.
    pub fn scoring(mut self, scoring: Scoring) -> Self {
        self.options.scoring = Some(scoring);
        self
    }
}

impl Pending<Vec<Entity>> {
    /// As [`Pretrained::aggregation`](super::Pretrained::aggregation), for this call.
    pub fn aggregation(mut self, aggregation: Aggregation) -> Self {
        self.options.aggregation = Some(aggregation);
        self
    }
}

impl<T: Clone + Send + Sync + 'static> IntoFuture for Pending<T> {
    type Output = fanin::Result<Results<T>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.start(Plan::run)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("request", &self.request).finish_non_exhaustive()
    }
}

impl<T: Clone + Send + Sync + 'static> Results<T> {
    fn read(mut outputs: Outputs, answer: &str) -> fanin::Result<Self> {
        let groups = outputs.get::<Vec<Group>>(TOKENIZE).map_or(&[][..], |groups| groups);
        let tokens = groups.iter().flat_map(|group| &**group).map(Row::len).sum();
        Ok(Self { items: outputs.take(answer)?, tokens })
    }
}

impl<T> Results<T> {
    /// How many tokens the model has read, the special ones included.
    pub fn token_count(&self) -> usize {
        self.tokens
    }

    /// The results alone.
    pub fn into_vec(self) -> Vec<T> {
        self.items
    }
}

impl<T> Deref for Results<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl<T> IntoIterator for Results<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.items.into_iter()
    }
}

impl<'a, T> IntoIterator for &'a Results<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.items.iter()
    }
}

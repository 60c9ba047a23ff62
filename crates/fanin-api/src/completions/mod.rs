//! OpenAI's `/v1/chat/completions` and `/v1/completions`.

mod reply;
mod request;

use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use fanin_models::{Completion, CompletionStream, Generator, TaskKind};
use fanin_oip::{Accepted, Refusal, RefusalKind};
use futures::future::try_join_all;
use futures::stream::{self, BoxStream, SelectAll};
use futures::{Stream, StreamExt};

use self::reply::{CompletionReply, Writer};
use self::request::{CompletionRequest, Route};
use crate::dialect::{Dialect, OpenAiError};
use crate::exchange::{Answer, Exchange};

/// More than any model's longest prompt. Each choice has a copy of its prompt until that is tokenised.
const LARGEST_BODY: usize = 16 << 20;

/// Replies to a conversation. With `stream`, the reply is server-sent events.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = CompletionRequest,
    responses((status = OK, body = CompletionReply), (status = "default", body = OpenAiError)))]
pub(crate) async fn chat(exchange: Exchange) -> Answer {
    generate(exchange, Route::Chat).await
}

/// Continues texts. With `stream`, the reply is server-sent events.
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest,
    responses((status = OK, body = CompletionReply), (status = "default", body = OpenAiError)))]
pub(crate) async fn complete(exchange: Exchange) -> Answer {
    generate(exchange, Route::Text).await
}

async fn generate(exchange: Exchange, route: Route) -> Answer {
    let bytes = exchange.request.body().len();
    let check_size = |copies: usize| match bytes.saturating_mul(copies) {
        ..=LARGEST_BODY => Ok(()),
        _ => Err(Refusal::new(
            RefusalKind::TooLarge,
            format_args!(
                "the request has {bytes} bytes, and may have {LARGEST_BODY} divided by its `n`"
            ),
        )),
    };
    check_size(1)?;
    let request: CompletionRequest = exchange.json().await?;
    let generator: Generator = exchange.handle(request.model.as_deref(), TaskKind::Generate)?;
    let (is_streamed, wants_usage) = (request.stream == Some(true), request.wants_usage());
    let writer = Writer::new(route, generator.task().name(), request.choices_of_each());
    check_size(request.choices_of_each().min(request::MOST_CHOICES))?;
    let calls = request.into_calls(route, &generator)?.into_iter();
    let calls = calls.map(|call| call.with(|request| exchange.request.apply(request)));
    if !is_streamed {
        let completions = try_join_all(calls.map(IntoFuture::into_future)).await?;
        let tokens = completions.iter().map(|it| it.token_ids.len()).sum();
        return exchange.reply(tokens, move || writer.whole(completions)).await;
    }

    let streams = calls
        .enumerate()
        .map(|(index, call)| progress(call.stream()).map(move |it| (index, it)).boxed());
    let mut choices = stream::select_all(streams);
    let starts: Vec<_> = (0..choices.len()).filter_map(|index| writer.start(index)).collect();
    // The status waits for the first news, so that a refusal still gets its own.
    let (index, first) = choices.next().await.expect("there is a choice");
    let mut events =
        Events { choices, writer, wants_usage, has_ended: false, _request: exchange.request };
    let first = events.chunk(index, first?);
    let rest = stream::unfold(events, async |mut events| Some((events.next().await?, events)));
    let all =
        stream::iter(starts.into_iter().chain([first]).map(|it| Event::default().json_data(it)));
    Ok(Sse::new(all.chain(rest)).keep_alive(KeepAlive::new()).into_response())
}

enum Progress {
    Piece(String),
    End(Completion),
}

fn progress(pieces: CompletionStream) -> impl Stream<Item = fanin::Result<Progress>> {
    stream::try_unfold(Some(pieces), async |pieces| {
        let Some(mut pieces) = pieces else { return Ok(None) };
        Ok(Some(match pieces.next().await {
            Some(piece) => (Progress::Piece(piece?), Some(pieces)),
            None => (Progress::End(pieces.finish().await?), None),
        }))
    })
}

/// The rest of a streamed reply. Dropping it ends its texts.
struct Events {
    choices: SelectAll<BoxStream<'static, (usize, fanin::Result<Progress>)>>,
    writer: Writer,
    wants_usage: bool,
    has_ended: bool,
    /// A drain waits for it.
    _request: Accepted,
}

impl Events {
    fn chunk(&mut self, index: usize, progress: Progress) -> CompletionReply {
        match progress {
            Progress::Piece(text) => self.writer.piece(index, text),
            Progress::End(completion) => self.writer.end(index, &completion),
        }
    }

    async fn next(&mut self) -> Option<Result<Event, axum::Error>> {
        let event = Event::default();
        match self.choices.next().await {
            Some((index, Ok(progress))) => Some(event.json_data(self.chunk(index, progress))),
            Some((_, Err(error))) => {
                self.choices.clear();
                self.wants_usage = false;
                Some(event.json_data(Dialect::OpenAi.describe(&error.into()).1))
            }
            None if std::mem::take(&mut self.wants_usage) => {
                Some(event.json_data(self.writer.usage()))
            }
            None => {
                (!std::mem::replace(&mut self.has_ended, true)).then(|| Ok(event.data("[DONE]")))
            }
        }
    }
}

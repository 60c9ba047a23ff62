//! `/predict`, for TEI's clients and for those of Hugging Face's inference API, and that API's one route for any task.

use base64::prelude::*;
use fanin_models::{
    Aggregation, Classifier, Entity, EntityRecognizer, ImageClassifier, Label, Pending, Scoring,
    TaskKind,
};
use fanin_oip::Refusal;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::dialect::TeiError;
use crate::exchange::{Answer, Exchange, invalid};
use crate::input::Input;
use crate::tei::{self, Direction};

#[derive(Deserialize, ToSchema)]
struct PredictRequest {
    model: Option<String>,
    /// For a classifier, two texts alone are a pair, and a batch is a list of lists. An image is in base64.
    inputs: Input,
    /// Gives logits in place of probabilities.
    raw_scores: Option<bool>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
    /// With this, as in Hugging Face's API, a list of texts is a batch, and a classifier's reply is a list of lists.
    #[schema(inline)]
    parameters: Option<Parameters>,
}

#[derive(Default, Deserialize, ToSchema)]
struct Parameters {
    top_k: Option<usize>,
    /// `softmax`, `sigmoid` or `none`. By default the model's own.
    #[schema(value_type = Option<String>)]
    function_to_apply: Option<Function>,
    /// `simple` or `first`.
    aggregation_strategy: Option<String>,
    #[schema(value_type = Option<Vec<String>>)]
    ignore_labels: Option<Input>,
    /// Refused, since the answer would have other labels.
    #[schema(value_type = Option<Vec<String>>)]
    candidate_labels: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Function {
    Softmax,
    Sigmoid,
    None,
}

/// A label, or an entity.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Prediction {
    Label {
        label: String,
        score: f32,
    },
    /// Its offsets count Unicode code points.
    Entity {
        entity_group: String,
        score: f32,
        word: String,
        start: usize,
        end: usize,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Predictions {
    One(Vec<Prediction>),
    Batch(Vec<Vec<Prediction>>),
}

const PREDICTORS: &[TaskKind] = &[TaskKind::Classify, TaskKind::Entities, TaskKind::ClassifyImage];

/// Labels texts or images, the best label first, or finds entities. The body may also be an image's file.
#[utoipa::path(post, path = "/predict", tag = "TEI",
    request_body(content((PredictRequest = "application/json"), ("image/jpeg"), ("image/png"))),
    responses((status = OK, body = Predictions), (status = "default", body = TeiError)))]
pub(crate) async fn predict(exchange: Exchange) -> Answer {
    predict_as(exchange, false).await
}

/// Does the task of the model, as `/embed`, `/similarity`, `/rerank` or `/predict` does, with Hugging Face's shapes.
///
/// This and TEI's routes are also under `/models/{model}`, for one model.
#[utoipa::path(post, path = "/", tag = "Hugging Face",
    request_body(content((Object = "application/json"), ("image/jpeg"), ("image/png"))),
    responses((status = OK, content_type = "application/json"), (status = "default", body = TeiError)))]
pub(crate) async fn infer(mut exchange: Exchange) -> Answer {
    #[derive(Deserialize)]
    struct Outline {
        model: Option<String>,
        query: Option<IgnoredAny>,
    }
    #[derive(Deserialize)]
    struct Comparison {
        #[serde(rename = "inputs")]
        _inputs: std::collections::HashMap<SentenceKey, IgnoredAny>,
    }
    #[derive(Deserialize, PartialEq, Eq, Hash)]
    #[serde(rename_all = "snake_case")]
    enum SentenceKey {
        SourceSentence,
        Sentences,
    }

    if has_image(&exchange) {
        return predict_as(exchange, true).await;
    }
    let Outline { model, query } = exchange.json().await?;
    let kinds = match query {
        Some(_) => &[TaskKind::Rerank][..],
        None if exchange.json::<Comparison>().await.is_ok() => {
            return tei::similarity(exchange).await;
        }
        None => &[TaskKind::Embed, TaskKind::Classify, TaskKind::Entities, TaskKind::ClassifyImage],
    };
    let task = exchange.find(model.as_deref(), kinds)?.task().clone();
    exchange.model = Some(task.name().into());
    match task.kind() {
        TaskKind::Embed => tei::embed(exchange).await,
        TaskKind::Rerank => tei::rerank(exchange).await,
        _ => predict_as(exchange, true).await,
    }
}

fn has_image(exchange: &Exchange) -> bool {
    exchange.is_said_to_be_image
        || [&b"\xff\xd8"[..], b"\x89PNG"]
            .iter()
            .any(|start| exchange.request.body().starts_with(start))
}

async fn predict_as(exchange: Exchange, is_hugging_face: bool) -> Answer {
    if has_image(&exchange) {
        let classifier: ImageClassifier = exchange.handle(None, TaskKind::ClassifyImage)?;
        let call = classifier.classify([exchange.request.decode(<[u8]>::to_vec).await]);
        let rows = labels(&exchange, call, &Parameters::default()).await?;
        return reply(exchange, rows, false).await;
    }
    let request: PredictRequest = exchange.json().await?;
    let PredictRequest { inputs, truncate, truncation_direction, .. } = request;
    let (model, is_list) =
        (exchange.find(request.model.as_deref(), PREDICTORS)?, matches!(inputs, Input::List(_)));
    let is_hugging_face = is_hugging_face || request.parameters.is_some();
    let mut parameters = request.parameters.unwrap_or_default();
    if parameters.candidate_labels.is_some() {
        return Err(invalid(
            "`candidate_labels` are not supported: a model gives only its own labels",
        ));
    }
    if request.raw_scores == Some(true) {
        parameters.function_to_apply = Some(Function::None);
    }

    let (rows, is_batch) = match model.task().kind() {
        TaskKind::Classify => {
            let (call, is_batch) =
                classify(&model.try_into().map_err(invalid)?, inputs, is_hugging_face)?;
            (
                labels(
                    &exchange,
                    tei::truncated(call, truncate, truncation_direction),
                    &parameters,
                )
                .await?,
                is_batch,
            )
        }
        TaskKind::Entities => {
            let call = EntityRecognizer::try_from(model)
                .map_err(invalid)?
                .recognize(inputs.into_texts("inputs")?);
            (entities(&exchange, tei::truncated(call, truncate, None), parameters).await?, is_list)
        }
        _ => {
            let texts = inputs.into_texts("inputs")?;
            let decode = move |_: &[u8]| {
                texts.iter().map(|it| BASE64_STANDARD.decode(it)).collect::<Result<Vec<_>, _>>()
            };
            let files = exchange.request.decode(decode).await;
            let files = files
                .map_err(|cause| invalid(format_args!("an image must be in base64: {cause}")))?;
            let call = ImageClassifier::try_from(model).map_err(invalid)?.classify(files);
            (labels(&exchange, call, &parameters).await?, is_list)
        }
    };
    reply(exchange, rows, is_batch).await
}

/// Also says whether the reply is a list of lists.
fn classify(
    classifier: &Classifier,
    inputs: Input,
    is_hugging_face: bool,
) -> Result<(Pending<Vec<Label>>, bool), Refusal> {
    let (items, is_batch) = match inputs {
        Input::List(items)
            if !is_hugging_face
                && matches!(items[..], [Input::Text(_)] | [Input::Text(_), Input::Text(_)]) =>
        {
            (vec![Input::List(items)], false)
        }
        list @ Input::List(_) => (list.into_items()?, true),
        one => (vec![one], is_hugging_face),
    };
    let (mut firsts, mut seconds) = (Vec::new(), Vec::new());
    for item in items {
        let mut texts = match item {
            Input::Object(first, Some(second)) => vec![first, second],
            other => other.into_texts("inputs")?,
        };
        seconds.extend(texts.drain(1..));
        firsts.extend(texts);
    }
    match seconds.len() {
        0 => Ok((classifier.classify(firsts), is_batch)),
        count if count == firsts.len() => {
            Ok((classifier.classify_pairs(firsts.into_iter().zip(seconds)), is_batch))
        }
        _ => Err(invalid("`inputs` has both single texts and pairs; send them in two requests")),
    }
}

async fn labels(
    exchange: &Exchange,
    call: Pending<Vec<Label>>,
    &Parameters { top_k, function_to_apply, .. }: &Parameters,
) -> Result<Vec<Vec<Prediction>>, Refusal> {
    let call = match function_to_apply {
        Some(Function::Softmax) => call.scoring(Scoring::Softmax),
        Some(Function::Sigmoid) => call.scoring(Scoring::Sigmoid),
        Some(Function::None) => call.scoring(Scoring::Logits),
        None => call,
    };
    let rows = exchange.run(top_k.into_iter().fold(call, Pending::top_k)).await?;
    let prediction =
        |label: Label| Prediction::Label { label: label.name.to_string(), score: label.score };
    Ok(rows.into_iter().map(|row| row.into_iter().map(prediction).collect()).collect())
}

async fn entities(
    exchange: &Exchange,
    call: Pending<Vec<Entity>>,
    Parameters { aggregation_strategy, ignore_labels, .. }: Parameters,
) -> Result<Vec<Vec<Prediction>>, Refusal> {
    let aggregation = aggregation_strategy
        .map(|name| name.parse::<Aggregation>())
        .transpose()
        .map_err(invalid)?;
    let ignored = ignore_labels
        .and_then(|labels| labels.into_texts("ignore_labels").ok())
        .unwrap_or_default();
    let rows = exchange.run(aggregation.into_iter().fold(call, Pending::aggregation)).await?;
    let prediction = |Entity { label, score, word, chars, .. }| {
        let label = label.to_string();
        (!ignored.contains(&label)).then_some(Prediction::Entity {
            entity_group: label,
            score,
            word,
            start: chars.start,
            end: chars.end,
        })
    };
    Ok(rows.into_iter().map(|row| row.into_iter().filter_map(prediction).collect()).collect())
}

async fn reply(exchange: Exchange, mut rows: Vec<Vec<Prediction>>, is_batch: bool) -> Answer {
    let count = rows.iter().map(Vec::len).sum();
    let predictions =
        if is_batch { Predictions::Batch(rows) } else { Predictions::One(rows.remove(0)) };
    exchange.reply(count, move || predictions).await
}

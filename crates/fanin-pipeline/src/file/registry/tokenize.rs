//! The keys of the step `tokenize`.

use fanin_models::tokenizer::{Tokenizer, TokenizerBuilder};

use super::{Settings, Step};

pub(super) fn step(node: &mut Settings<'_>) -> anyhow::Result<Step> {
    let read = Tokenizer::builder(node.file("tokenizer")?);
    let builder = options(read.map_err(|cause| node.error_at("tokenizer", cause))?, node)?;
    let takes_pairs = match node.has_table("inputs") {
        true => node.table("inputs")?.is_some_and(|mut inputs| inputs.has("text_pair")),
        false => node.names("inputs")?.len() > 1,
    };
    let program = move |builder: TokenizerBuilder| {
        let tokenizer = builder.build()?;
        anyhow::Ok(if takes_pairs { tokenizer.pair_program() } else { tokenizer.program() })
    };
    Ok(match node.count("pad_to")? {
        Some(length) => program(builder.pad_to(length))?.into(),
        None => Step {
            program: program(builder.clone())?,
            with_length: Some(Box::new(move |length| program(builder.clone().pad_to(length)))),
            inner_model: None,
        },
    })
}

fn options(
    mut builder: TokenizerBuilder,
    node: &mut Settings<'_>,
) -> anyhow::Result<TokenizerBuilder> {
    if let Some(tokens) = node.count("max_length")? {
        builder = builder.max_length(tokens);
    }
    if let Some(truncates) = node.get("truncate")? {
        builder = builder.truncate(truncates);
    }
    if let Some(side) = node.get("truncate_side")? {
        builder = builder.truncate_side(side);
    }
    if let Some(token) = node.get::<String>("pad_token")? {
        builder = builder.pad_token(token);
    }
    if let Some(side) = node.get("pad_side")? {
        builder = builder.pad_side(side);
    }
    Ok(builder.offsets(node.get("offsets")?.unwrap_or(false)))
}

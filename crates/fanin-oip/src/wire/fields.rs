//! Walks protobuf without allocating. Decoded, two bytes of it can become a hundred.

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

pub(crate) const MOST_TENSORS: usize = 1024;
const MOST_FIELDS: usize = 4 * MOST_TENSORS;
/// For all of a message but its tensors' elements.
const MOST_OVERHEAD: usize = 1 << 20;
/// Of the tensors in a request or a response, and of the typed contents in a tensor.
const TENSORS: u32 = 5;
const CONTENTS: u32 = 5;

/// Each field's number and bytes, without its key or length.
pub(super) fn fields(
    mut rest: &[u8],
) -> impl Iterator<Item = anyhow::Result<(u32, WireType, &[u8])>> {
    let mut next = move || {
        let mut ahead = std::mem::take(&mut rest);
        if ahead.is_empty() {
            return Ok(None);
        }
        let (number, wire_type) = decode_key(&mut ahead)?;
        let len = match wire_type {
            WireType::Varint => {
                ahead.iter().position(|byte| byte & 0x80 == 0).map_or(usize::MAX, |last| last + 1)
            }
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => decode_varint(&mut ahead)?.try_into()?,
            WireType::StartGroup | WireType::EndGroup => bail!("field {number} is a group"),
        };
        let (field, after) = ahead.split_at_checked(len).context("the message is cut short")?;
        rest = after;
        Ok(Some((number, wire_type, field)))
    };
    std::iter::from_fn(move || next().transpose())
}

/// `raw` is the number of the field of raw contents, if the message carries tensors.
pub(crate) fn decode_bounded<M: Message + Default>(
    message: Bytes,
    raw: Option<u32>,
) -> anyhow::Result<M> {
    let (mut overhead, mut tensors) = (message.len(), 0);
    for (count, field) in fields(&message).enumerate() {
        ensure!(count < MOST_FIELDS, "the message has over {MOST_FIELDS} fields");
        match field? {
            (number, _, bytes) if raw == Some(number) => overhead -= bytes.len(),
            (TENSORS, _, tensor) if raw.is_some() => {
                tensors += 1;
                ensure!(tensors <= MOST_TENSORS, "the message has over {MOST_TENSORS} tensors");
                for field in fields(tensor).take(MOST_FIELDS) {
                    overhead -= if let (CONTENTS, _, bytes) = field? { bytes.len() } else { 0 };
                }
            }
            _ => {}
        }
    }
    ensure!(
        overhead <= MOST_OVERHEAD,
        "the message has over {MOST_OVERHEAD} bytes beside its tensors"
    );
    Ok(M::decode(message)?)
}

//! gzip and deflate, for the bodies of REST and the messages of gRPC.

use std::io::{self, Read};

use bytes::Bytes;
use flate2::Compression;
use flate2::bufread::{GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};
use http::HeaderValue;

use super::gate::{Gate, Held};
use super::refusal::Refusal;
use crate::wire::sized;

/// How many times as long it takes to compress bytes, or to decompress them, as to copy them.
const COST: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Gzip,
    /// With zlib's header, as both protocols have it.
    Deflate,
}

impl Encoding {
    /// That of a request with this header.
    pub(super) fn of(header: Option<&HeaderValue>) -> Result<Option<Self>, Refusal> {
        let unknown =
            || Refusal::unsupported("a request may be compressed only with gzip or deflate");
        header
            .filter(|it| !it.as_bytes().eq_ignore_ascii_case(b"identity"))
            .map(|it| Self::named(it).ok_or_else(unknown))
            .transpose()
    }

    pub(super) fn named(header: &HeaderValue) -> Option<Self> {
        [Self::Gzip, Self::Deflate]
            .into_iter()
            .find(|it| header.as_bytes().eq_ignore_ascii_case(it.header().as_bytes()))
    }

    pub(super) fn header(self) -> HeaderValue {
        HeaderValue::from_static(match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        })
    }

    pub(super) async fn compress(self, plain: Bytes) -> Result<Vec<u8>, Refusal> {
        let compressed = sized(plain.len().saturating_mul(COST), move || {
            let mut all = Vec::new();
            match self {
                Self::Gzip => GzEncoder::new(&*plain, Compression::fast()).read_to_end(&mut all)?,
                Self::Deflate => {
                    ZlibEncoder::new(&*plain, Compression::fast()).read_to_end(&mut all)?
                }
            };
            io::Result::Ok(all)
        });
        compressed.await.map_err(Refusal::internal)
    }

    /// The result counts against the gate's limits as it grows, so a small message cannot take much memory.
    pub(super) async fn decompress(
        self,
        packed: Bytes,
        gate: &Gate,
        limit: usize,
    ) -> Result<(Bytes, Held), Refusal> {
        const STEP: u64 = 64 << 10;
        // A byte can become a thousand.
        let (most, mut held) = (packed.len().saturating_mul(1000), gate.hold_nothing());
        sized(most, move || {
            let mut reader: Box<dyn Read> = match self {
                Self::Gzip => Box::new(MultiGzDecoder::new(&*packed)),
                Self::Deflate => Box::new(ZlibDecoder::new(&*packed)),
            };
            let mut all = Vec::new();
            loop {
                let read = reader.by_ref().take(STEP).read_to_end(&mut all).map_err(|cause| {
                    Refusal::invalid(format_args!("the request cannot be decompressed: {cause}"))
                })?;
                if all.len() > limit {
                    return Err(Refusal::too_large(format_args!(
                        "decompressed, the request is larger than max ({limit} bytes)"
                    )));
                } else if read == 0 {
                    return Ok((all.into(), held));
                }
                held.grow(read)?;
            }
        })
        .await
    }
}

#[test]
fn the_name_of_an_encoding_may_be_in_any_case() {
    let of = |name| Encoding::of(Some(&HeaderValue::from_static(name)));
    assert!(matches!(of("Identity"), Ok(None)));
    assert!(matches!(of("GZIP"), Ok(Some(Encoding::Gzip))));
    assert!(of("br").is_err());
}

//! From a JPEG or PNG file to upright RGB pixels.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, RgbImage};

use crate::task::invalid;

/// JPEG's own limit. The tables for resizing grow with a side, and are not counted.
const LONGEST_SIDE: u32 = u16::MAX as u32;

fn unreadable(cause: ImageError) -> fanin::Error {
    invalid(format!("it cannot be read as a JPEG or PNG image: {cause}"))
}

fn decoder(file: &[u8]) -> anyhow::Result<impl ImageDecoder> {
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format()?;
    Ok(reader.into_decoder().map_err(unreadable)?)
}

/// Checks the limits, and returns how many bytes [`decode`] will need.
pub(super) fn measure(file: &[u8], max_pixels: u64) -> anyhow::Result<u64> {
    let decoder = decoder(file)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    if !(1..=max_pixels).contains(&pixels) {
        Err(invalid(format!(
            "the image has {width} by {height} pixels, and the limit is {max_pixels} in all"
        )))?;
    }
    if width.max(height) > LONGEST_SIDE {
        Err(invalid(format!(
            "the image has {width} by {height} pixels, and the limit is {LONGEST_SIDE} for a side"
        )))?;
    }
    if is_truncated_jpeg(file) {
        Err(invalid("it cannot be read as a JPEG or PNG image: the file is truncated".into()))?;
    }
    // As decoded, as RGB, and once more when it is turned.
    Ok(decoder.total_bytes().saturating_add(pixels.saturating_mul(6)))
}

/// Alpha is dropped, as transformers drops it.
pub(super) fn decode(file: &[u8]) -> anyhow::Result<RgbImage> {
    let mut decoder = decoder(file)?;
    // A viewer shows an image whose EXIF data is broken as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image =
        DynamicImage::from(DynamicImage::from_decoder(decoder).map_err(unreadable)?.into_rgb8());
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// The decoder would fill the rest of such an image with grey. A thumbnail has an end marker of its own, so the segments
/// before the pixels are passed over by their lengths.
fn is_truncated_jpeg(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let Some(mut rest) = file.strip_prefix(b"\xff\xd8") else { return false };
    while let &[0xff, marker, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        // A marker may follow bytes of padding.
        let length =
            if marker == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == b"\xff\xd9")
}

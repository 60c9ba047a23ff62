//! Resizing, cropping and normalising, as `preprocessor_config.json` says.

use std::fmt;

use anyhow::{Context, bail, ensure};
use fanin::Tensor;
use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;
use serde_json::{Value, json};

const LONGEST_SIDE: u64 = 4096;

pub(crate) struct Preparation {
    resize: Resize,
    /// The height and width of the result, which is cut from the middle.
    pub(crate) size: [usize; 2],
    filter: ResizeAlg,
    /// For each channel, a byte times the first plus the second is the model's input.
    channels: [[f32; 2]; 3],
}

#[derive(Clone, Copy)]
enum Resize {
    /// To this height and width.
    Exactly([usize; 2]),
    ShortestEdge(usize),
}

/// What a processor of transformers does where its file is silent, and whether a lone number is its shortest edge.
fn defaults(processor: &str) -> Option<(Value, bool)> {
    let clip = json!({
        "size": 224, "resample": 3, "do_center_crop": true,
        "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711],
    });
    Some(match processor {
        "vit" | "swin" | "swinv2" => (json!({ "size": 224 }), false),
        "siglip" => (json!({ "size": 224, "resample": 3 }), false),
        "deit" | "beit" => (json!({ "size": 256, "resample": 3, "do_center_crop": true }), false),
        "convnext" | "convnextv2" | "resnet" | "regnet" | "cvt" => {
            (json!({ "size": 384, "crop_pct": 0.875 }), true)
        }
        "mobilenetv1" | "mobilenetv2" => (json!({ "size": 256, "do_center_crop": true }), true),
        "bit" | "clip" | "dinov2" => (clip, true),
        _ => return None,
    })
}

impl Preparation {
    /// An old file does not name its processor, which then follows from the model's type.
    pub(crate) fn new(config: &Value, model_type: &str) -> anyhow::Result<Self> {
        let named =
            config["image_processor_type"].as_str().or(config["feature_extractor_type"].as_str());
        let named = named.unwrap_or(model_type);
        let processor = named.trim_end_matches("Fast").trim_end_matches("ImageProcessor");
        let processor =
            processor.trim_end_matches("FeatureExtractor").replace('_', "").to_lowercase();
        let (defaults, is_by_shortest_edge) = defaults(&processor)
            .with_context(|| format!("fanin does not know how {named:?} prepares an image"))?;
        let get = |key: &str| if config[key].is_null() { &defaults[key] } else { &config[key] };
        ensure!(get("do_resize") != false, "it does not resize images, and a batch needs one size");

        let side = |value: &Value| {
            value.as_u64().filter(|it| (1..=LONGEST_SIDE).contains(it)).map(|it| it as usize)
        };
        let sides = |value: &Value| match side(value) {
            Some(side) => Some([side; 2]),
            None => Some([
                side(value.get("height").unwrap_or(&value[0]))?,
                side(value.get("width").unwrap_or(&value[1]))?,
            ]),
        };
        let shortest = side(&get("size")["shortest_edge"])
            .or(side(get("size")).filter(|_| is_by_shortest_edge));
        let resize = shortest.map(Resize::ShortestEdge).or(sides(get("size")).map(Resize::Exactly));
        let resize = resize.context("its `size` is not one that fanin reads")?;
        let crop = match get("crop_size") {
            Value::Null => [224; 2],
            given => sides(given).context("its `crop_size` is not one that fanin reads")?,
        };
        let share = get("crop_pct").as_f64().filter(|_| !defaults["crop_pct"].is_null());
        let (resize, size) = match (resize, share) {
            // ConvNeXt was trained without a crop from this size on.
            (Resize::ShortestEdge(edge @ 384..), Some(_)) => {
                (Resize::Exactly([edge; 2]), [edge; 2])
            }
            (Resize::ShortestEdge(edge), Some(share @ 0.1..=1.0)) => {
                (Resize::ShortestEdge((edge as f64 / share) as usize), [edge; 2])
            }
            _ if get("do_center_crop") == true => (resize, crop),
            (Resize::Exactly(size), _) => (resize, size),
            (Resize::ShortestEdge(_), _) => {
                bail!("it keeps the proportions of images, and a batch needs one size")
            }
        };
        let [height, width] = resize.of([1; 2]);
        ensure!(size[0] <= height && size[1] <= width, "its `crop_size` is larger than its `size`");

        let three = |key, unless_normalized: f64| {
            let number = |channel: usize| match get(key) {
                _ if get("do_normalize") == false => Some(unless_normalized),
                Value::Null => Some(0.5),
                given => given.as_f64().or(given[channel].as_f64()),
            };
            let [red, green, blue] = [0, 1, 2]
                .map(|it| number(it).with_context(|| format!("`{key}` is not three numbers")));
            anyhow::Ok([red?, green?, blue?])
        };
        let (means, deviations) = (three("image_mean", 0.0)?, three("image_std", 1.0)?);
        let factor = if get("do_rescale") == false {
            1.0
        } else {
            get("rescale_factor").as_f64().unwrap_or(1.0 / 255.0)
        };
        let channels =
            [0, 1, 2].map(|it| [factor, -means[it]].map(|term| (term / deviations[it]) as f32));
        Ok(Self { resize, size, filter: filter(get("resample"))?, channels })
    }

    /// `f32[1, 3, height, width]`. Only the part that the crop keeps is resized, however long the image is.
    pub(super) fn apply(&self, image: &RgbImage) -> anyhow::Result<Tensor> {
        let (given, [height, width]) =
            ([image.height(), image.width()].map(|it| it as usize), self.size);
        let resized = self.resize.of(given);
        let [(top, tall), (left, wide)] = [0, 1].map(|axis| {
            let scaled = |pixels: usize| pixels as f64 * given[axis] as f64 / resized[axis] as f64;
            let start = scaled((resized[axis] - self.size[axis]) / 2);
            (start, scaled(self.size[axis]).min(given[axis] as f64 - start))
        });
        let resize = |source: ImageRef<'_>,
                      [left, top, wide, tall]: [f64; 4],
                      [height, width]: [usize; 2]| {
            let mut result = Image::new(width as u32, height as u32, PixelType::U8x3);
            let options = ResizeOptions::new().resize_alg(self.filter).crop(left, top, wide, tall);
            Resizer::new().resize(&source, &mut result, &options)?;
            anyhow::Ok(result.into_vec())
        };
        let source = ImageRef::new(image.width(), image.height(), image, PixelType::U8x3)?;
        // Pillow resizes across and rounds, and then down. For a narrow image the step between could be huge.
        let result = if given[0] <= LONGEST_SIDE as usize || width <= given[1] {
            let across = resize(source, [left, 0.0, wide, given[0] as f64], [given[0], width])?;
            let across = ImageRef::new(width as u32, image.height(), &across, PixelType::U8x3)?;
            resize(across, [0.0, top, width as f64, tall], self.size)?
        } else {
            resize(source, [left, top, wide, tall], self.size)?
        };

        let plane = |(channel, [factor, shift]): (usize, [f32; 2])| {
            result[channel..].iter().step_by(3).map(move |&byte| f32::from(byte) * factor + shift)
        };
        Ok(Tensor::new(
            [1, 3, height, width],
            self.channels.into_iter().enumerate().flat_map(plane).collect(),
        )?)
    }
}

impl Resize {
    /// The height and width that it gives to an image of these.
    fn of(self, given: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Exactly(size) => size,
            Self::ShortestEdge(edge) => given.map(|side| edge * side / given[0].min(given[1])),
        }
    }
}

/// By Pillow's numbers.
fn filter(resample: &Value) -> anyhow::Result<ResizeAlg> {
    Ok(ResizeAlg::Convolution(match resample.as_u64() {
        Some(0) => return Ok(ResizeAlg::Nearest),
        Some(1) => FilterType::Lanczos3,
        Some(2) => FilterType::Bilinear,
        Some(3) => FilterType::CatmullRom,
        Some(4) => FilterType::Box,
        Some(5) => FilterType::Hamming,
        _ if resample.is_null() => FilterType::Bilinear,
        _ => bail!("its `resample` is {resample}, which is no filter of Pillow"),
    }))
}

impl fmt::Display for Preparation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [height, width] = self.size;
        match self.resize {
            Resize::Exactly(size) if size == self.size => {
                return write!(f, "resized to {width}x{height}");
            }
            Resize::Exactly([height, width]) => write!(f, "resized to {width}x{height}")?,
            Resize::ShortestEdge(edge) => write!(f, "resized to a shortest edge of {edge}")?,
        }
        write!(f, ", and cropped to {width}x{height}")
    }
}

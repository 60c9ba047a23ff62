use std::io::Cursor;

use fanin::Spec;
use fanin_models::{ImageClassifier, Pretrained};
use fanin_onnx::test::ModelBuilder;
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage};
use serde_json::{Value, json};

use crate::support::{Repository, assert_close, assert_invalid, assert_says, executor, reference};

const PATTERN: &[u8] = include_bytes!("data/pattern.png");

/// A model whose logits are the `count` numbers that it is given.
fn echo(preprocessor: Value, count: usize) -> Repository {
    let model = ModelBuilder::new().input("pixel_values", Spec::f32()).operator(
        "Flatten",
        ["pixel_values"],
        "logits",
    );
    let config = json!({ "model_type": "vit", "architectures": ["ViTForImageClassification"], "num_labels": count });
    Repository::empty()
        .with("model.onnx", model.output("logits", Spec::f32()).to_bytes())
        .with_json("config.json", config)
        .with_json("preprocessor_config.json", preprocessor)
}

/// The top and the bottom of each channel, as bytes.
fn halves() -> Repository {
    echo(
        json!({ "size": { "height": 2, "width": 1 }, "resample": 0, "do_rescale": false, "do_normalize": false }),
        6,
    )
}

async fn pixels(model: Pretrained, file: &[u8]) -> fanin::Result<Vec<f32>> {
    let classifier = ImageClassifier::load(&executor(), model.top_k(1000)).await.unwrap();
    let mut labels = classifier.classify([PATTERN, file]).await?.into_vec().remove(1);
    labels.sort_by_key(|label| label.name["LABEL_".len()..].parse::<usize>().unwrap());
    Ok(labels.iter().map(|label| label.logit).collect())
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

#[tokio::test]
async fn images_are_prepared_as_transformers_prepares_them() {
    for case in reference::<Vec<Value>>("/images") {
        let expected: Vec<f32> = serde_json::from_value(case["pixels"].clone()).unwrap();
        let repository = echo(case["config"].clone(), expected.len());
        let ours = pixels(repository.model(), PATTERN).await;
        // One step of a byte.
        assert_close(&ours.unwrap(), &expected, 0.018);
    }
}

#[tokio::test]
async fn grey_alpha_deep_and_cmyk_files_become_rgb() {
    let (repository, colour) =
        (halves(), DynamicImage::from(RgbImage::from_pixel(8, 8, Rgb([200, 100, 50]))));
    let grey = image::GrayImage::from_pixel(3, 5, [77].into());
    for (file, [red, green, blue]) in [
        (encoded(grey.clone(), ImageFormat::Png), [77.0; 3]),
        (encoded(grey, ImageFormat::Jpeg), [77.0; 3]),
        (
            encoded(image::RgbaImage::from_pixel(2, 2, [200, 100, 50, 9].into()), ImageFormat::Png),
            [200.0, 100.0, 50.0],
        ),
        (encoded(colour.to_rgb16(), ImageFormat::Png), [200.0, 100.0, 50.0]),
        (include_bytes!("data/cmyk.jpg").into(), [200.0, 100.0, 50.0]),
    ] {
        assert_close(
            &pixels(repository.model(), &file).await.unwrap(),
            &[red, red, green, green, blue, blue],
            2.0,
        );
    }
}

#[tokio::test]
async fn a_photo_is_turned_upright() {
    let left_is_white = RgbImage::from_fn(32, 16, |x, _| Rgb([if x < 16 { 255 } else { 0 }; 3]));
    // Orientation 6: turn it clockwise.
    let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new(&mut file);
    encoder.set_exif_metadata(exif.into()).unwrap();
    encoder.encode_image(&left_is_white).unwrap();
    let repository = halves();
    assert_close(&pixels(repository.model(), &file).await.unwrap(), &[255.0, 0.0].repeat(3), 2.0);
}

#[tokio::test]
async fn a_file_that_is_broken_or_too_large_is_refused_by_its_place() {
    let (repository, noise) =
        (halves(), RgbImage::from_fn(64, 64, |x, y| Rgb([(x * y * 37) as u8; 3])));
    let [jpeg, png] =
        [ImageFormat::Jpeg, ImageFormat::Png].map(|format| encoded(noise.clone(), format));
    for broken in [&b"GIF89a"[..], b"", &png[..png.len() / 2], &jpeg[..jpeg.len() * 2 / 3]] {
        assert_invalid(
            pixels(repository.model(), broken).await,
            "item 1: it cannot be read as a JPEG or PNG",
        );
    }
    assert_invalid(pixels(repository.model().max_pixels(4095), &jpeg).await, "64 by 64 pixels");

    let cropping = echo(
        json!({ "image_processor_type": "CLIPImageProcessor", "size": 200, "crop_size": 2 }),
        12,
    );
    for (width, height) in [(1, 60_000), (60_000, 1)] {
        let line = encoded(image::GrayImage::new(width, height), ImageFormat::Png);
        assert_eq!(pixels(cropping.model(), &line).await.unwrap().len(), 12);
    }
    let too_long = encoded(image::GrayImage::new(70_000, 1), ImageFormat::Png);
    assert_invalid(pixels(cropping.model(), &too_long).await, "65535 for a side");
    let unknown = echo(json!({ "image_processor_type": "MobileViTImageProcessor" }), 3);
    assert_says(unknown.model().read().await, r#"how "MobileViTImageProcessor" prepares"#);
}

#[tokio::test(start_paused = true)]
async fn large_images_wait_for_memory_that_others_have() {
    let executor = fanin::Executor::builder().use_spawn_blocking(true).memory(12_000_000);
    let executor = executor.device("cpu", fanin_onnx::Embedded::new().threads(1)).build().unwrap();
    let repository = halves();
    let classifier = ImageClassifier::load(&executor, repository.model()).await.unwrap();
    // Each needs 7 MB.
    let file = encoded(image::GrayImage::new(1000, 1000), ImageFormat::Png);

    let others = executor.memory().reserve(8_000_000).await.unwrap();
    let mut call = classifier.classify([file.clone(), file]).into_future();
    assert!(tokio::time::timeout(std::time::Duration::from_secs(1), &mut call).await.is_err());
    drop(others);
    assert_eq!(call.await.unwrap().len(), 2);
}

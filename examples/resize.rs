//! Fork-join inside a node: resizes and normalises a batch of images on all of the pool's threads.
//!
//! ```sh
//! cargo run --release --example resize
//! ```

use std::time::Instant;

use fanin::pool::Grain;
use fanin::{Call, DType, Executor, Graph, Plan, Request, Spec, Tensor};

const SIDE: usize = 224;
/// ImageNet's statistics for red, green and blue.
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// From `u8[batch, height, width, 3]` to the `f32[batch, 3, 224, 224]` that classifiers take.
fn preprocess(images: Tensor, call: &Call) -> anyhow::Result<Tensor> {
    let [batch, height, width, _] = images.dims()?;
    anyhow::ensure!(height > 0 && width > 0, "the images have no pixels: {images}");
    let pixels = images.as_slice::<u8>()?;
    let columns: Vec<_> = (0..SIDE).map(|x| Between::source_of(x, width)).collect();

    let mut output = call.alloc_output(0, DType::F32, [batch, 3, SIDE, SIDE])?;
    let row_cost = Grain::nanos_per_item(SIDE as f64 * 4.0);
    // Each shard borrows the pixels, and gets its own rows of the output to write.
    call.pool()?.parallel_chunks(
        output.as_mut_slice()?,
        SIDE,
        row_cost,
        |shard, rows: &mut [f32]| {
            for (index, row) in shard.range().zip(rows.chunks_mut(SIDE)) {
                let (image, channel, y) = (index / (3 * SIDE), index / SIDE % 3, index % SIDE);
                let pixel =
                    |y, x| f32::from(pixels[((image * height + y) * width + x) * 3 + channel]);
                let lines = Between::source_of(y, height);
                for (value, column) in row.iter_mut().zip(&columns) {
                    let blended = lines.blend(|y| column.blend(|x| pixel(y, x)));
                    *value = (blended / 255.0 - MEAN[channel]) / DEVIATION[channel];
                }
            }
        },
    );
    Ok(output.freeze())
}

/// A position between two pixels of one axis, for bilinear interpolation.
struct Between {
    before: usize,
    after: usize,
    fraction: f32,
}

impl Between {
    /// Where the centre of output pixel `index` falls on an axis of `len` pixels.
    fn source_of(index: usize, len: usize) -> Self {
        let position = ((index as f32 + 0.5) * len as f32 / SIDE as f32 - 0.5).max(0.0);
        let before = position as usize;
        Self { before, after: (before + 1).min(len - 1), fraction: position.fract() }
    }

    fn blend(&self, sample: impl Fn(usize) -> f32) -> f32 {
        sample(self.before) * (1.0 - self.fraction) + sample(self.after) * self.fraction
    }
}

async fn load(threads: usize) -> fanin::Result<Plan> {
    let mut graph = Graph::builder("preprocess");
    let images = graph.input("images", Spec::u8().shape(["batch", "height", "width"]).dim(3));
    let pixels = graph.blocking("resize", images, preprocess);
    graph.output("pixels", pixels);
    Executor::builder().threads(threads).build()?.load(&graph.build()?).await
}

async fn run(plan: &Plan, images: &Tensor) -> fanin::Result<Tensor> {
    plan.run(Request::new().input("images", images.clone())).await?.take("pixels")
}

/// Red grows to the right, green downwards, and blue with the image's number.
fn gradients(batch: usize, height: usize, width: usize) -> anyhow::Result<Tensor> {
    let pixel = |at: usize| {
        [at % width, at / width % height, at / (width * height)].map(|level| level as u8)
    };
    Ok(Tensor::new(
        [batch, height, width, 3],
        (0..batch * height * width).flat_map(pixel).collect(),
    )?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let images = gradients(32, 480, 640)?;
    for threads in [1, std::thread::available_parallelism()?.get()] {
        let plan = load(threads).await?;
        run(&plan, &images).await?;
        let start = Instant::now();
        let pixels = run(&plan, &images).await?;
        println!("{images} to {pixels} in {:.1?} with threads = {threads}", start.elapsed());
    }
    Ok(())
}

#[tokio::test]
async fn gradients_stay_gradients_on_any_number_of_threads() -> anyhow::Result<()> {
    let images = gradients(2, 56, 112)?;
    let pixels = run(&load(4).await?, &images).await?;
    assert_eq!(pixels, run(&load(1).await?, &images).await?);

    // Output pixel (x, y) = (101, 42) of the second image lies at (50.25, 10.125).
    for (channel, level) in [50.25, 10.125, 1.0].into_iter().enumerate() {
        let value = pixels.as_slice::<f32>()?[((3 + channel) * SIDE + 42) * SIDE + 101];
        assert!((value - (level / 255.0 - MEAN[channel]) / DEVIATION[channel]).abs() < 1e-5);
    }
    assert!(run(&load(1).await?, &gradients(1, 0, 5)?).await.is_err());
    Ok(())
}

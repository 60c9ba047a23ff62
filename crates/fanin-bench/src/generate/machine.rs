//! What the machine can do at most.

use std::hint::black_box;
use std::time::Instant;

use memmap2::MmapMut;
use rayon::ThreadPool;
use rayon::prelude::*;
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions};
use rten_simd::SimdOp;
use rten_tensor::Matrix;

/// The most that is read at once.
const BYTES: usize = 1 << 30;

pub struct Machine {
    threads: ThreadPool,
    memory: MmapMut,
}

impl Machine {
    pub fn new(threads: usize) -> anyhow::Result<Self> {
        let mut memory = MmapMut::map_anon(BYTES)?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        bytemuck::cast_slice_mut(&mut memory).fill(1.0_f32);
        Ok(Self { threads: rayon::ThreadPoolBuilder::new().num_threads(threads).build()?, memory })
    }

    /// The seconds to read this many bytes of floats: to multiply them by a vector or to add them up, whichever is
    /// faster.
    pub fn read(&self, bytes: usize) -> f64 {
        const WIDTH: usize = 576;
        let (rows, vector) = (bytes / 4 / WIDTH, [1.0; WIDTH]);
        let floats = &bytemuck::cast_slice::<_, f32>(&self.memory)[..rows * WIDTH];
        let matrix = Matrix::from_data([rows, WIDTH], floats);
        let sum = self.time(|| {
            floats.par_chunks(1 << 18).map(|it| rten_vecmath::Sum::new(it).dispatch()).sum::<f32>()
        });
        sum.min(
            self.time(|| product(Matrix::from_data([1, WIDTH], &vector[..]), matrix.transposed())),
        )
    }

    /// The operations a second of a large matrix product.
    pub fn flops(&self) -> f64 {
        const SIDE: usize = 1536;
        let matrix = Matrix::from_data(
            [SIDE; 2],
            &bytemuck::cast_slice::<_, f32>(&self.memory)[..SIDE * SIDE],
        );
        2.0 * (SIDE as f64).powi(3) / self.time(|| product(matrix, matrix))
    }

    /// The mean of several times, as a contender's is.
    fn time<T: Send>(&self, work: impl Fn() -> T + Sync) -> f64 {
        const REPEATS: u32 = 10;
        let start = Instant::now();
        self.threads.install(|| (0..REPEATS).for_each(|_| drop(black_box(work()))));
        (start.elapsed() / REPEATS).as_secs_f64()
    }
}

fn product(a: Matrix<'_>, b: Matrix<'_>) -> Vec<f32> {
    use rten_tensor::MatrixLayout;
    let (mut out, (a, b)) =
        (vec![0.0; a.rows() * b.cols()], (GemmInputA::Unpacked(a), GemmInputB::Unpacked(b)));
    GemmExecutor::<f32>::new()
        .gemm(&mut out, a, b, GemmOptions::default())
        .expect("the shapes fit");
    out
}

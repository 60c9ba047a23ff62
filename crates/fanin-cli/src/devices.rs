//! `fanin devices`.

use bytesize::ByteSize;
use fanin_pipeline::Engine;

pub fn run() -> anyhow::Result<()> {
    let gpus = fanin_cuda::gpus();
    let mut engines = vec![Engine::Embedded, Engine::Ort, Engine::Cuda];
    let count = gpus.as_ref().map_or(1, Vec::len);
    engines.extend((0..).take(count).map(Engine::OrtCuda));

    let describe = |engine: Engine| {
        let ordinal = match engine {
            Engine::Cuda => 0,
            Engine::OrtCuda(ordinal) => ordinal,
            _ => {
                let cores = std::thread::available_parallelism()?;
                return engine.check().map(|()| format!("the CPU, with {cores} cores"));
            }
        };
        match (&gpus, engine.check()) {
            (Ok(gpus), Ok(())) => {
                let gpu = &gpus[ordinal];
                Ok(format!("GPU {ordinal}: {}, {}", gpu.name, ByteSize(gpu.memory)))
            }
            (Err(cause), _) => Err(anyhow::anyhow!("{cause}")),
            (_, Err(cause)) => Err(cause),
        }
    };
    crate::output::print(engines.into_iter().map(|engine| match describe(engine) {
        Ok(hardware) => format!("{engine:<11} available    {hardware}"),
        Err(cause) => {
            format!("{engine:<11} unavailable  {}", format!("{cause:#}").replace('\n', " "))
        }
    }))
}

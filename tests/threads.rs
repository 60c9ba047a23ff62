//! Which types and futures may cross threads. To lose one would break users' programs.

use std::rc::Rc;
use std::time::Duration;

use fanin::queue::{Batch, Consumer, Producer, Queue, QueueManager};
use fanin::*;

/// Compiles only if every type is `Send` and `Sync`.
macro_rules! shared {
    ($($ty:ty),* $(,)?) => {$(const _: () = is_shared::<$ty>();)*};
}

const fn is_shared<T: Send + Sync>() {}

/// Compiles only if every future is `Send`.
macro_rules! spawnable {
    ($(|$($name:ident: $ty:ty),*| [$($future:expr),* $(,)?])*) => {$(
        const _: fn($($ty),*) = |$($name),*| {$(is_spawnable($future);)*};
    )*};
}

fn is_spawnable(_: impl IntoFuture<IntoFuture: Send>) {}

shared!(
    BufferPool,
    BufferStats,
    DType,
    Dim,
    MemorySpace,
    Number,
    Spec,
    Tensor,
    TensorError,
    TensorMut
);
shared!(
    pool::Pool,
    pool::PoolBuilder,
    pool::Job<u8>,
    pool::JobError,
    pool::LowLatency,
    pool::Placement
);
shared!(
    Graph,
    GraphBuilder,
    graph::NodeBuilder<'_>,
    Value<Rc<u8>>,
    graph::With<Value>,
    Program,
    Signature
);
shared!(Executor, ExecutorBuilder, Limits, Gauges, DeviceStatus, Stuck, Plan, Retired, Sequence);
shared!(Request, Run, Runs<futures::stream::Empty<Request>>, Outputs, Error, Data, Type);
shared!(Call, Reply, DeviceInfo, KernelInfo, LoadContext<'_>, Health, Host, Workers);
shared!(Batching, Retry, layer::Site, layer::ReservedSlot);
shared!(Queue, QueueManager, queue::QueueOptions, Producer, Consumer, queue::Front<'_>, Batch);
shared!(queue::PushError, queue::Unanswered, queue::Upload);
shared!(
    trace::Trace,
    trace::Span,
    trace::Period,
    trace::Summary,
    metrics::Metrics,
    outline::Outline
);
shared!(test::MockDevice, test::MockNode, test::MockUploads, test::Gate, test::Accelerator);
shared!(fanin_onnx::Model, fanin_onnx::Partition, fanin_onnx::Embedded, fanin_onnx::Ort);
shared!(fanin_cuda::Cuda, fanin_cuda::CudaBuilder, fanin_cuda::Code);
shared!(fanin_oip::Server, fanin_oip::ServerBuilder, fanin_oip::GrpcService, fanin_oip::Listeners);
shared!(fanin_oip::Endpoints, fanin_oip::Remote);
shared!(fanin_pipeline::Pipeline, fanin_pipeline::Registry, fanin_pipeline::Draft);
#[cfg(feature = "tract")]
shared!(fanin_onnx::Tract);

const LIMIT: Duration = Duration::ZERO;

spawnable! {
    |pool: &pool::Pool| [pool.shutdown()]
    |executor: &Executor, graph: &Graph| [
        executor.load(graph),
        executor.load_with(graph, Limits::new()),
        executor.shutdown(),
        executor.shutdown_on(CancellationToken::new()),
        executor.shutdown_timeout(LIMIT),
    ]
    |plan: &Plan, graph: &Graph| [plan.sequence(Request::new()), plan.replace(graph), plan.unload()]
    |context: &LoadContext<'_>, graph: &Graph| [context.load_graph(graph)]
    |site: &layer::Site, workers: &Workers, call: Call| [
        site.reserve(&call),
        workers.run(call, |_| Ok(().into())),
    ]
    |manager: &QueueManager, queue: &Queue| [manager.shutdown_timeout(LIMIT), queue.close_timeout(LIMIT)]
    |producer: &Producer, batch: Batch| [
        producer.push(batch.clone()),
        producer.push_timeout(batch, LIMIT),
        producer.stopped(),
    ]
    |consumer: &Consumer| [
        consumer.recv(),
        consumer.recv_timeout(LIMIT),
        consumer.front(),
        consumer.peek_specs(),
    ]
    |server: &fanin_oip::Server| [server.serve(fanin_oip::Listeners::new(), async {}), server.drain()]
    |path: &str| [
        fanin_pipeline::load(path),
        fanin_pipeline::locate(path),
        fanin_pipeline::hub::fetch(path, path),
    ]
}

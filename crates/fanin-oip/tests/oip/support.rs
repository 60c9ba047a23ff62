use std::net::SocketAddr;

use fanin::graph::NodeBuilder;
use fanin::test::MockDevice;
use fanin::{CancellationToken, Executor, Graph, Plan, Program, Request, Spec, Tensor};
use fanin_oip::{Endpoints, Listeners, Server, ServerBuilder};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// The model `echo`, from `x` through the mock's node `inner` to `y`.
pub struct Rig {
    pub mock: MockDevice,
    pub executor: Executor,
    pub server: Server,
}

/// On 127.0.0.1. Dropping it is as killing its process.
pub struct Listening {
    pub http: SocketAddr,
    pub grpc: SocketAddr,
    pub stop: CancellationToken,
    pub task: JoinHandle<()>,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(Server::builder()).await
    }

    pub async fn with(builder: ServerBuilder) -> Self {
        let mock = MockDevice::new();
        let executor =
            Executor::builder().device("mock", mock.clone()).measure(true).build().unwrap();
        let graph = graph(Program::new("anything", ()), |node| node.on("mock"));
        let server = builder.model("echo", executor.load(&graph).await.unwrap()).build().unwrap();
        Self { mock, executor, server }
    }

    pub async fn listen(&self) -> Listening {
        self.listen_on(0).await
    }

    pub async fn listen_on(&self, grpc_port: u16) -> Listening {
        let bind = async |port| TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let (rest, rpc) = (bind(0).await, bind(grpc_port).await);
        let (http, grpc) = (rest.local_addr().unwrap(), rpc.local_addr().unwrap());
        let (server, stop) = (self.server.clone(), CancellationToken::new());
        let stopped = stop.clone().cancelled_owned();
        let task = tokio::spawn(async move {
            server.serve(Listeners::new().http(rest).grpc(rpc), stopped).await
        });
        Listening { http, grpc, stop, task }
    }
}

impl Listening {
    pub fn endpoints(&self) -> Endpoints {
        Endpoints::new([self.grpc.to_string()])
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn graph(program: Program, options: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>) -> Graph {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::any());
    let y = options(graph.node("inner", program)).input(x).output();
    graph.output("y", y);
    graph.build().unwrap()
}

pub async fn connect(endpoints: Endpoints) -> fanin::Result<Plan> {
    connect_with(endpoints, fanin_oip::model("echo"), |node| node).await
}

pub async fn connect_with(
    endpoints: Endpoints,
    program: Program,
    options: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>,
) -> fanin::Result<Plan> {
    let executor = endpoints.add_to(Executor::builder(), "far").unwrap().build()?;
    executor.load(&graph(program, |node| options(node.on("far")))).await
}

pub fn x(tensor: impl Into<Tensor>) -> Request {
    Request::new().input("x", tensor)
}

pub async fn apply(plan: &Plan, tensor: impl Into<Tensor>) -> fanin::Result<Tensor> {
    plan.run(x(tensor)).await?.take("y")
}

/// Waits for other tasks and sockets to bring something about.
pub async fn until(is_so: impl Fn() -> bool) {
    while !is_so() {
        tokio::task::yield_now().await;
    }
}

/// A protobuf field that has a length.
pub fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = vec![number << 3 | 2];
    prost::encode_length_delimiter(bytes.as_ref().len(), &mut field).unwrap();
    [&field, bytes.as_ref()].concat()
}

/// A vector in a request or a response, with these typed contents.
pub fn tensor(name: &str, datatype: &str, len: u8, contents: &[u8]) -> Vec<u8> {
    field(5, [field(1, name), field(2, datatype), field(3, [len]), field(5, contents)].concat())
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

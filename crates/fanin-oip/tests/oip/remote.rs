//! A node on one server.

use std::sync::Arc;
use std::time::Duration;

use fanin::{
    Batching, Call, DType, Error, ErrorKind, Priority, Signature, Spec, Tensor, TensorMut,
};
use fanin_oip::{Endpoints, Server};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;

use crate::support::*;

#[tokio::test]
async fn every_type_and_messages_of_40_mb_come_back_whole() {
    let listening = Rig::new().await.listen().await;
    let plan = connect(listening.endpoints()).await.unwrap();
    let names = "f16 bf16 f32 f64 i8 i16 i32 i64 u8 u16 u32 u64 bool".split(' ');
    let mut tensors: Vec<_> =
        names.map(|name| Tensor::from([1_u8, 0]).cast(name.parse().unwrap()).unwrap()).collect();
    tensors.extend([
        [vec![0xff_u8], vec![]].into(),
        Tensor::scalar(i64::MIN),
        Tensor::new([0, 3], vec![0_u8; 0]).unwrap(),
    ]);
    tensors.push(vec![7_u8; 40_000_000].into());
    for tensor in tensors {
        assert!(apply(&plan, tensor.clone()).await.unwrap() == tensor, "{tensor}");
    }
}

#[tokio::test]
async fn a_message_over_either_sides_limit_gives_both_sizes_and_is_not_transient() {
    let rig = Rig::with(Server::builder().max_message_bytes(2000)).await;
    let listening = rig.listen().await;
    rig.mock.node("inner").reply(|_| Ok(TensorMut::zeros(DType::U8, [4000])?));
    let plan = connect(listening.endpoints().max_message_bytes(3000)).await.unwrap();
    for (len, size, limit) in [(3500, " 35", "3000"), (2500, "(25", "2000"), (1, " 40", "3000")] {
        let error = apply(&plan, vec![0_u8; len]).await.unwrap_err();
        let text = error.to_string();
        assert!(!error.is_transient() && text.contains(size) && text.contains(limit), "{error:?}");
    }
}

#[tokio::test]
async fn deadline_priority_and_cancellation_reach_the_server() {
    let (rig, seen) = (Rig::new().await, Arc::new(Mutex::new(None)));
    let (listening, noted) = (rig.listen().await, seen.clone());
    let plan = connect(listening.endpoints()).await.unwrap();
    rig.mock.node("inner").reply(move |call: &mut Call| {
        *noted.lock() = Some((call.priority(), call.time_left().map(|left| left.as_secs() / 3600)));
        Ok(call.take_input(0)?)
    });
    plan.run(x([1_u8]).priority(Priority::Low).timeout(Duration::from_secs(5 * 3600 + 1800)))
        .await
        .unwrap();
    assert_eq!(*seen.lock(), Some((Priority::Low, Some(5))));

    let (_shut, run) = (rig.mock.node("inner").gate(), plan.run(x([1_u8])));
    until(|| rig.mock.calls().len() == 2).await;
    drop(run);
    until(|| rig.executor.gauges().is_at_rest()).await;
    assert_eq!(rig.executor.metrics().plans[0].failed, [(ErrorKind::Cancelled, 1)]);
}

#[tokio::test]
async fn calls_that_wait_for_a_server_are_batched() {
    let rig = Rig::new().await;
    let (listening, model) = (rig.listen().await, fanin_oip::model("echo"));
    let plan =
        connect_with(listening.endpoints().slots(1), model, |node| node.batch(Batching::new(8)))
            .await
            .unwrap();
    let answers =
        futures::future::try_join_all((0..9_u8).map(|n| apply(&plan, [n]))).await.unwrap();
    assert!(answers.into_iter().eq((0..9_u8).map(|n| Tensor::from([n]))));
    assert_eq!(rig.mock.calls().len(), 2);
}

#[tokio::test]
async fn a_node_that_batches_does_so_with_slots_to_spare_and_full_batches_do_not_wait() {
    let rig = Rig::new().await;
    let (listening, model) = (rig.listen().await, fanin_oip::model("echo"));
    let plan = connect_with(listening.endpoints(), model, |node| node.batch(Batching::new(8)))
        .await
        .unwrap();
    let (gate, runs): (_, Vec<_>) =
        (rig.mock.node("inner").gate(), (0..21_u8).map(|n| plan.run(x([n]))).collect());
    until(|| rig.mock.calls().len() == 4).await;
    gate.open();
    let answers = futures::future::try_join_all(runs).await.unwrap();
    assert!(
        answers.iter().zip(0_u8..).all(|(it, n)| it.tensor("y").unwrap() == &Tensor::from([n]))
    );
    let mut rows: Vec<_> =
        rig.mock.calls().iter().map(|it| it.inputs[0].get::<Tensor>().unwrap().len()).collect();
    rows.sort_unstable();
    assert_eq!(rows, [1, 1, 3, 8, 8]);
}

#[tokio::test]
async fn a_trace_context_reaches_the_servers_nodes_from_a_graph_inside_a_graph() {
    let rig = Rig::new().await;
    let listening = rig.listen().await;
    let inner = graph(fanin_oip::model("echo"), |node| node.on("far"));
    let executor =
        listening.endpoints().add_to(fanin::Executor::builder(), "far").unwrap().build().unwrap();
    let plan = executor.load(&graph(fanin::Program::graph(&inner), |node| node)).await.unwrap();
    rig.mock
        .node("inner")
        .reply(|call| Ok(Tensor::from(vec![format!("{:?}", call.trace_context())])));
    let context = fanin::trace::TraceContext::new(
        &format!("00-{}-{}-01", "a".repeat(32), "b".repeat(16)),
        "k=v",
    );
    let outputs = plan.run(x([1_u8]).trace_context(context.clone().unwrap())).await.unwrap();
    assert_eq!(outputs.tensor("y").unwrap().strings().unwrap(), [format!("{context:?}")]);
}

#[tokio::test]
async fn the_server_has_tls_of_its_own_and_takes_a_new_certificate() {
    let [old, new] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let [(old, old_key), (new, new_key)] =
        [old, new].map(|it| (it.cert.pem(), it.signing_key.serialize_pem()));
    let read = |chain: &str, key: &str| fanin_oip::Tls::new(chain.as_bytes(), key.as_bytes());
    assert!(read(&old, &new_key).unwrap_err().to_string().contains("does not suit"));
    let (tls, listener) =
        (read(&old, &old_key).unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let endpoints = Endpoints::new([format!("https://{}", listener.local_addr().unwrap())]);
    let (listeners, server) =
        (fanin_oip::Listeners::new().grpc(listener).tls(tls.clone()), Rig::new().await.server);
    tokio::spawn(async move { server.serve(listeners, std::future::pending()).await });

    let plan = connect(endpoints.clone().ca_certificate(old.clone())).await.unwrap();
    assert_eq!(apply(&plan, [1_u8]).await.unwrap(), [1_u8].into());
    tls.replace(&read(&new, &new_key).unwrap());
    assert!(connect(endpoints.clone().ca_certificate(old)).await.is_err());
    assert!(
        connect(endpoints.ca_certificate(new)).await.is_ok() && apply(&plan, [1_u8]).await.is_ok()
    );
}

#[tokio::test]
async fn a_busy_server_stays_in_the_rotation() {
    let rig = Rig::new().await;
    let listening = rig.listen().await;
    let plan = connect(listening.endpoints().probe_interval(Duration::ZERO)).await.unwrap();
    rig.mock
        .node("inner")
        .reply(|_| Err::<Tensor, _>(Error::new(ErrorKind::Overloaded, "full").into()));
    for _ in 0..20 {
        assert_eq!(apply(&plan, [1_u8]).await.unwrap_err().kind(), ErrorKind::Overloaded);
    }
}

#[tokio::test]
async fn a_load_that_cannot_work_names_the_endpoint_and_no_secret() {
    let mut listening = Rig::with(Server::builder().bearer_token("sesame")).await.listen().await;
    let (right, address) =
        (listening.endpoints().bearer_token("sesame"), listening.grpc.to_string());
    let fails = async |endpoints: Endpoints, name, cause| {
        let shown = format!("{endpoints:?} {:?}", endpoints.devices());
        let error = connect_with(endpoints, fanin_oip::model(name), |node| node).await.unwrap_err();
        let text = format!("{error:?} {shown}");
        assert!(
            text.contains(&address) && text.contains(cause) && !text.contains("sesam"),
            "{text}"
        );
    };
    fails(listening.endpoints().bearer_token("sesam"), "echo", "access is refused").await;
    fails(right.clone(), "absent", r#"there is no model "absent""#).await;
    listening.stop.cancel();
    (&mut listening.task).await.unwrap();
    fails(right, "echo", "cannot reach it").await;
    for bad in [
        "http://user:sesame@127.0.0.1:1",
        "ftp://127.0.0.1:1",
        "127.0.0.1:1/v2",
        "127.0.0.1:99999",
        "",
    ] {
        assert!(!format!("{:#}", fanin_oip::Remote::new(bad).unwrap_err()).contains("sesame"));
    }
}

#[tokio::test]
async fn a_typed_reply_is_read_and_a_wrong_one_names_the_endpoint() {
    let (reply, listener) =
        (Arc::new(Mutex::new(Vec::new())), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (address, canned) = (listener.local_addr().unwrap().to_string(), reply.clone());
    let answer = async move |uri: http::Uri| {
        let message = match uri.path().rsplit('/').next() {
            Some("ModelInfer") => canned.lock().clone(),
            Some("ModelReady") => vec![1 << 3, 1],
            _ => Vec::new(),
        };
        let trailers = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let body = http_body_util::Full::<bytes::Bytes>::from(framed(&message));
        axum::body::Body::new(http_body_util::BodyExt::with_trailers(
            body,
            std::future::ready(Some(Ok(trailers))),
        ))
    };
    let routes = axum::Router::new().fallback(answer).into();
    tokio::spawn(
        tonic::transport::Server::builder()
            .add_routes(routes)
            .serve_with_incoming(TcpIncoming::from(listener)),
    );

    let endpoints = Endpoints::new([&address]);
    assert!(
        connect(endpoints.clone()).await.unwrap_err().to_string().contains("declare its signature")
    );
    let signature = Signature::new().input("x", Spec::any()).output("y", Spec::i64().dim(2));
    let plan = connect_with(endpoints, fanin_oip::model("m").with_signature(signature), |it| it)
        .await
        .unwrap();
    *reply.lock() =
        [tensor("other", "BOOL", 0, &[]), tensor("y", "INT64", 2, &field(3, [4, 5]))].concat();
    assert_eq!(apply(&plan, [1_u8]).await.unwrap(), [4_i64, 5].into());
    for (wrong, cause) in [
        (tensor("z", "INT64", 2, &field(3, [4, 5])), r#"no output "y""#),
        (tensor("y", "INT32", 2, &field(2, [4, 5])), "expected i64[2], got i32[2]"),
        (tensor("y", "INT64", 1, &field(3, [4])), "expected i64[2], got i64[1]"),
        ([tensor("y", "INT64", 2, &[]), field(6, [0; 15])].concat(), "needs 16 bytes"),
    ] {
        *reply.lock() = wrong;
        let error = apply(&plan, [1_u8]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidReply);
        assert!(
            error.to_string().contains(&address) && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_service_mounts_in_a_tonic_server_that_is_reached_over_tls() {
    use tonic::transport::{Identity, ServerTlsConfig};
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(ours.cert.pem(), ours.signing_key.serialize_pem()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoints = Endpoints::new([format!("https://{}", listener.local_addr().unwrap())]);
    let server = tonic::transport::Server::builder()
        .tls_config(tls)
        .unwrap()
        .add_service(Rig::new().await.server.grpc());
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));

    let plan = connect(endpoints.clone().ca_certificate(ours.cert.pem())).await.unwrap();
    assert_eq!(apply(&plan, [1_u8]).await.unwrap(), [1_u8].into());
    let error = connect(endpoints.ca_certificate(other.cert.pem())).await.unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
}

#[tokio::test]
async fn the_tenant_reaches_the_server_and_what_it_has_done_without_comes_back() {
    let mut rig = Rig::new().await;
    let mut degrading = fanin::Graph::builder("degrading");
    let input = degrading.input("x", Spec::any());
    let extra = degrading.node("extra", fanin::Program::new("anything", ())).on("mock");
    let extra = extra.optional().input(input).output();
    let either = degrading.first_present("either", [extra, input]);
    degrading.output("y", either);
    let served = rig.executor.load(&degrading.build().unwrap()).await.unwrap();
    rig.server = Server::builder().model("echo", served).build().unwrap();
    rig.mock.node("extra").reply(|call| Err::<(), _>(anyhow::anyhow!("{:?}", call.tenant())));
    let listening = rig.listen().await;
    let plan = connect(listening.endpoints()).await.unwrap();

    let outputs = plan.run(x([1_u8]).tenant("Zoë & co")).await.unwrap();
    let failure = outputs.failures()[0].to_string();
    assert!(failure.ends_with(r#"model "echo": node "extra": Some("Zoë & co")"#), "{failure}");
    let error = plan.run(x([1_u8]).tenant("two\nlines")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn calls_that_cannot_be_joined_or_are_urgent_do_not_wait_for_a_batch() {
    let rig = Rig::new().await;
    let (listening, model) = (rig.listen().await, fanin_oip::model("echo"));
    let plan = connect_with(listening.endpoints(), model, |node| node.batch(Batching::new(32)))
        .await
        .unwrap();
    let ragged = |len| x(Tensor::new([1, len], vec![0_u8; len]).unwrap());
    let (gate, mut runs): (_, Vec<_>) =
        (rig.mock.node("inner").gate(), (1..=16).map(|len| plan.run(ragged(len))).collect());
    // Four wait, in case their like comes.
    until(|| rig.mock.calls().len() == 12).await;
    runs.push(plan.run(ragged(3).priority(Priority::High)));
    until(|| rig.mock.calls().len() == 13).await;
    gate.open();
    futures::future::try_join_all(runs).await.unwrap();
}

#[test]
fn a_plan_outlasts_the_runtime_that_loaded_it() {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let lasting = runtime();
    let listening = lasting.block_on(async { Rig::new().await.listen().await });
    let plan = runtime().block_on(connect(listening.endpoints())).unwrap();
    assert_eq!(lasting.block_on(apply(&plan, [1_u8])).unwrap(), [1_u8].into());
}

//! Servers that die, drain and come back.

use std::time::Duration;

use fanin::{ErrorKind, Plan, Retry};
use fanin_oip::Endpoints;

use crate::support::*;

async fn group(servers: [&Listening; 2]) -> Plan {
    let endpoints =
        Endpoints::new(servers.map(|it| it.grpc.to_string())).probe_interval(Duration::ZERO);
    connect_with(endpoints, fanin_oip::model("echo"), |node| node.retry(Retry::new(3)))
        .await
        .unwrap()
}

fn is_lost(plan: &Plan, replica: usize) -> bool {
    plan.executor().devices()[replica].fault.is_some()
}

#[tokio::test]
async fn calls_in_a_server_that_dies_go_to_the_other_and_it_rejoins() {
    let rigs = [Rig::new().await, Rig::new().await];
    let (first, second) = (rigs[0].listen().await, rigs[1].listen().await);
    let (plan, port) = (group([&first, &second]).await, first.grpc.port());
    let (gate, runs) = (rigs[0].mock.node("inner").gate(), [(); 8].map(|()| plan.run(x([1_u8]))));
    until(|| !rigs[0].mock.calls().is_empty()).await;
    drop(first);
    futures::future::try_join_all(runs).await.unwrap();
    until(|| is_lost(&plan, 0)).await;
    assert_eq!(rigs[1].mock.calls().len(), 8);

    gate.open();
    let (_again, before) = (rigs[0].listen_on(port).await, rigs[0].mock.calls().len());
    until(|| !is_lost(&plan, 0)).await;
    apply(&plan, [1_u8]).await.unwrap();
    assert_eq!(rigs[0].mock.calls().len(), before + 1);
}

#[tokio::test]
async fn a_replica_that_is_down_at_load_joins_later() {
    let rig = Rig::new().await;
    let (mut down, up) = (Rig::new().await.listen().await, rig.listen().await);
    down.stop.cancel();
    (&mut down.task).await.unwrap();
    let plan = group([&down, &up]).await;
    assert!(is_lost(&plan, 0) && apply(&plan, [1_u8]).await.is_ok());
    let _again = rig.listen_on(down.grpc.port()).await;
    until(|| !is_lost(&plan, 0)).await;
}

#[tokio::test]
async fn a_server_that_drains_leaves_the_rotation_and_still_answers_what_it_has() {
    let rig = Rig::new().await;
    let mut listening = rig.listen().await;
    let plan = connect(listening.endpoints().probe_interval(Duration::ZERO)).await.unwrap();
    let (gate, accepted) = (rig.mock.node("inner").gate(), plan.run(x([1_u8])));
    until(|| rig.mock.calls().len() == 1).await;
    listening.stop.cancel();
    until(|| is_lost(&plan, 0)).await;
    assert_eq!(apply(&plan, [2_u8]).await.unwrap_err().kind(), ErrorKind::DeviceLost);
    gate.open();
    accepted.await.unwrap();
    (&mut listening.task).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_server_that_accepts_and_never_answers_fails_the_load() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let error =
        connect(Endpoints::new([silent.local_addr().unwrap().to_string()])).await.unwrap_err();
    assert!(error.to_string().contains("cannot reach it"), "{error}");
}

#[tokio::test]
async fn probes_get_through_while_calls_fill_every_stream() {
    let rig = Rig::new().await;
    let listening = rig.listen().await;
    let plan =
        connect(listening.endpoints().slots(300).probe_interval(Duration::ZERO)).await.unwrap();
    apply(&plan, [1_u8]).await.unwrap();
    let (gate, runs) = (rig.mock.node("inner").gate(), [(); 300].map(|()| plan.run(x([1_u8]))));
    until(|| rig.mock.calls().len() > 256).await;
    listening.stop.cancel();
    until(|| is_lost(&plan, 0)).await;
    gate.open();
    assert_eq!(futures::future::join_all(runs).await.iter().flatten().count(), 256);
}

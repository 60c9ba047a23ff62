//! `grpc.health.v1.Health`, which Kubernetes and load balancers probe. It tells whether the server is ready.

use std::time::Duration;

use futures::stream;

use super::framing::{Framing, Response};
use crate::server::Server;
use crate::server::refusal::Refusal;
use crate::wire::extensions::HealthResponse;
use crate::wire::{SERVICE, clip};

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;
const SERVICE_UNKNOWN: i32 = 3;

/// How often a watch looks at the devices. It hears of a drain at once.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

fn status(server: &Server, service: &str) -> i32 {
    match service {
        "" | SERVICE if server.is_ready() => SERVING,
        "" | SERVICE => NOT_SERVING,
        _ => SERVICE_UNKNOWN,
    }
}

pub(super) fn check(server: &Server, service: &str) -> Result<HealthResponse, Refusal> {
    match status(server, service) {
        SERVICE_UNKNOWN => {
            Err(Refusal::not_found(format_args!("there is no service {:?}", clip(service))))
        }
        status => Ok(HealthResponse { status }),
    }
}

/// Sends the status, and then each change, until the server drains.
pub(super) fn watch(server: Server, service: String, framing: Framing) -> Response {
    framing.respond(stream::unfold(
        (server, service, None),
        move |(server, service, told)| async move {
            loop {
                let (is_draining, status) =
                    (server.0.draining.is_cancelled(), status(&server, &service));
                if told != Some(status) {
                    return Some((
                        framing.frame(HealthResponse { status }).await,
                        (server, service, Some(status)),
                    ));
                } else if is_draining {
                    return None;
                }
                _ = tokio::time::timeout(WATCH_INTERVAL, server.0.draining.cancelled()).await;
            }
        },
    ))
}

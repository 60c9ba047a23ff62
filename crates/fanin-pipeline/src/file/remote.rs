//! The device kind and the step for servers of the Open Inference Protocol.

use std::sync::Arc;

use fanin::{Device, Program};
use fanin_oip::Endpoints;
use toml::Spanned;

use super::Settings;

pub(super) fn program(node: &mut Settings<'_>) -> anyhow::Result<Program> {
    let name: String = node.require("name")?;
    Ok(fanin_oip::model_version(&name, &node.get::<String>("version")?.unwrap_or_default()))
}

pub(super) fn devices(device: &mut Settings<'_>) -> anyhow::Result<Vec<Arc<dyn Device>>> {
    if !device.has("endpoints") {
        return Err(device.missing(&["endpoints"]));
    }
    let mut endpoints =
        Endpoints::new(device.names("endpoints")?.into_iter().map(Spanned::into_inner));
    let header: Option<String> = device.get("token_header")?;
    if let Some(variable) = device.get::<String>("token_env")? {
        // The name is not repeated, in case it is the token itself.
        let token = std::env::var(variable).ok().filter(|token| !token.trim().is_empty());
        let token = token.ok_or_else(|| {
            device.error_at("token_env", "`token_env` names no variable that is set")
        })?;
        endpoints = match header {
            Some(header) => endpoints.header(header, token.trim()),
            None => endpoints.bearer_token(token.trim()),
        };
    } else if header.is_some() {
        return Err(device.missing(&["token_env"]));
    }
    if device.has("ca_certificate") {
        let pem = std::fs::read(device.file("ca_certificate")?);
        endpoints = endpoints
            .ca_certificate(pem.map_err(|cause| device.error_at("ca_certificate", cause))?);
    }
    let endpoints = device.count("slots")?.into_iter().fold(endpoints, Endpoints::slots);
    let most = device.size("max_message_bytes")?.map(|it| it.try_into().unwrap_or(usize::MAX));
    let endpoints = most.into_iter().fold(endpoints, Endpoints::max_message_bytes);
    let endpoints =
        device.duration("probe_interval")?.into_iter().fold(endpoints, Endpoints::probe_interval);
    let endpoints =
        device.duration("probe_timeout")?.into_iter().fold(endpoints, Endpoints::probe_timeout);
    Ok(endpoints.devices()?.into_iter().map(|remote| Arc::new(remote) as _).collect())
}

//! Exports the spans of requests, runs and nodes over OTLP, as OpenTelemetry's variables say.

use anyhow::Context;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

const NAME: &str = "fanin";

/// Sends the spans that are left when it is dropped.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    pub fn new() -> anyhow::Result<Self> {
        let exporter = SpanExporter::builder().build().context("cannot export spans over OTLP")?;
        let of_environment = Resource::builder().build();
        let name = of_environment.get(&"service.name".into());
        let resource = match name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
            true => Resource::builder().with_service_name(NAME).build(),
            false => of_environment,
        };
        Ok(Self(
            SdkTracerProvider::builder()
                .with_resource(resource)
                .with_batch_exporter(exporter)
                .build(),
        ))
    }

    /// Takes fanin's own spans, with the warnings in them.
    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let is_exported = filter_fn(|it| {
            it.target().starts_with(NAME) && (it.is_span() || *it.level() <= Level::WARN)
        });
        let layer = tracing_opentelemetry::layer().with_tracer(self.0.tracer(NAME));
        let layer = layer.with_location(false).with_threads(false).with_tracked_inactivity(false);
        layer.with_filter(is_exported.with_max_level_hint(Level::DEBUG))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        // It logs its own errors.
        _ = self.0.shutdown();
    }
}

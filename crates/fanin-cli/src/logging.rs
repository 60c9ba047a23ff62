//! Where logs and spans go.

use std::io;

use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use crate::output;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Log more, and more again with -vv. Without it, RUST_LOG decides.
    #[arg(long, short, global = true, action = clap::ArgAction::Count, help_heading = "Logging")]
    verbose: u8,

    /// With json, each log and each message on standard error is a JSON object on a line.
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        help_heading = "Logging"
    )]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Sends the spans that are left when it is dropped, which must be before the runtime stops.
pub struct Logging {
    #[cfg(feature = "otlp")]
    _exporter: Option<crate::otlp::Exporter>,
}

/// Needs a runtime. Logs work even if it fails.
pub fn start(options: &Options) -> anyhow::Result<Logging> {
    let filter = match (options.verbose, std::env::var("RUST_LOG")) {
        (0, Ok(given)) if !given.is_empty() => given,
        (0, _) => "error,fanin=warn".into(),
        (1, _) => "warn,fanin=info".into(),
        _ => "info,fanin=debug,onnxruntime=debug".into(),
    };
    let filter = EnvFilter::new(format!("{filter},{}=info", output::MESSAGES));
    let logs = fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let logs = match options.log_format {
        Format::Text => logs.with_ansi(output::has_colour()).boxed(),
        Format::Json => {
            output::log_messages();
            logs.json().flatten_event(true).with_current_span(false).boxed()
        }
    };
    let subscriber = tracing_subscriber::registry().with(logs.with_filter(filter));

    #[cfg(feature = "otlp")]
    {
        let exporter = wants_otlp().then(crate::otlp::Exporter::new).transpose();
        match &exporter {
            Ok(Some(exporter)) => subscriber.with(exporter.layer()).init(),
            _ => subscriber.init(),
        }
        Ok(Logging { _exporter: exporter? })
    }
    #[cfg(not(feature = "otlp"))]
    {
        subscriber.init();
        if wants_otlp() {
            output::warning(
                "no spans are exported, as this program was built without `--features otlp`",
            );
        }
        Ok(Logging {})
    }
}

/// Whether OpenTelemetry's variables ask for spans to be exported.
fn wants_otlp() -> bool {
    let read = |name: &str| std::env::var(name).unwrap_or_default().to_lowercase();
    let has_endpoint = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        .iter()
        .any(|it| !read(it).is_empty());
    read("OTEL_SDK_DISABLED") != "true"
        && match &*read("OTEL_TRACES_EXPORTER") {
            "" => has_endpoint,
            exporters => exporters.split(',').any(|it| it.trim() == "otlp"),
        }
}

//! A subscriber for the whole process, which is why this file has one test.

use std::sync::{Arc, Mutex};

use fanin::{Executor, Graph, Request};
use tracing::{Event, Instrument, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Logs the names of the spans around each event.
struct Scopes(Arc<Mutex<Vec<Vec<&'static str>>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Scopes {
    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let spans = context.event_scope(event).into_iter().flatten();
        self.0.lock().unwrap().push(spans.map(|span| span.name()).collect());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn at_info_a_kernels_events_are_in_its_own_callers_span_alone() -> anyhow::Result<()> {
    let scopes = Arc::default();
    tracing_subscriber::registry().with(LevelFilter::INFO).with(Scopes(Arc::clone(&scopes))).init();
    let mut graph = Graph::builder("test");
    let first = graph.task("first", (), async |(), _| {
        tokio::task::yield_now().await;
        tracing::info!("in a task");
        Ok(())
    });
    let second = graph.blocking("second", first, |(), _| {
        tracing::info!("on a thread");
        Ok(())
    });
    graph.output("done", second);
    let plan = Executor::builder().build()?.load(&graph.build()?).await?;

    async { plan.run(Request::new()).await }.instrument(tracing::info_span!("caller")).await?;
    plan.run(Request::new()).await?;
    assert_eq!(*scopes.lock().unwrap(), [&["caller"][..], &["caller"], &[], &[]]);
    Ok(())
}

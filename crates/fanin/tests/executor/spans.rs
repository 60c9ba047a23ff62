//! Spans nest under the caller's, even when only the caller has a subscriber.

use std::sync::{Arc, Mutex};

use fanin::Tensor;
use tracing::field::Field;
use tracing::instrument::WithSubscriber;
use tracing::span::{Attributes, Id};
use tracing::{Dispatch, Event, Instrument, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry, filter};

use crate::support::*;

/// Logs the spans around each event, and each span as it closes.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<String>>>);

struct Label(String);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut label = attributes.metadata().name().to_owned();
        attributes.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if field.name() != "otel.name" {
                label += &format!(" {value:?}");
            }
        });
        context.span(id).unwrap().extensions_mut().insert(Label(label.replace('"', "")));
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let spans = context.event_scope(event).into_iter().flat_map(|scope| scope.from_root());
        let labels: Vec<_> =
            spans.map(|span| span.extensions().get::<Label>().unwrap().0.clone()).collect();
        self.0.lock().unwrap().push(labels.join(" > "));
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        self.0.lock().unwrap().push(format!("closed {}", context.span(&id).unwrap().name()));
    }
}

/// Runs an async and a blocking node, each with one event, on tasks that an untraced run started.
async fn trace(dispatch: impl FnOnce(Recorder) -> Dispatch) -> Vec<String> {
    let graph = from_x_to_y(|graph, x| {
        let first = graph.task("first", x, async |x: Tensor, _| {
            tokio::task::yield_now().await;
            tracing::error!("in a task");
            Ok(x)
        });
        graph.blocking("second", first, |x: Tensor, _| {
            tracing::error!("on a thread");
            Ok(x)
        })
    });
    let rig = Rig::new(&graph).await;
    let recorder = Recorder::default();
    let dispatch = dispatch(recorder.clone());
    // With two subscribers alive, tracing asks each thread's own before it disables a call site.
    let _second = Dispatch::new(Registry::default());
    rig.plan.warm(1).unwrap();

    let caller = async {
        async { rig.plan.run(x(1.0).id(7)).await }.instrument(tracing::error_span!("caller")).await
    };
    caller.with_subscriber(dispatch).await.unwrap();
    rig.assert_healthy().await;
    recorder.0.lock().unwrap().clone()
}

#[tokio::test(flavor = "multi_thread")]
async fn run_and_node_spans_nest_under_the_callers_and_close_with_the_run() {
    let mut log = trace(|recorder| Registry::default().with(recorder).into()).await;
    assert_eq!(log.split_off(4), ["closed run", "closed caller"]);
    log.sort();
    assert_eq!(
        log,
        [
            "caller > run test 7 > node first",
            "caller > run test 7 > node second",
            "closed node",
            "closed node"
        ]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn at_info_fanin_has_no_spans_and_events_still_belong_to_the_caller() {
    let usual = filter::LevelFilter::INFO;
    let log = trace(|recorder| Registry::default().with(recorder).with(usual).into()).await;
    assert_eq!(log, ["caller", "caller", "closed caller"]);
}

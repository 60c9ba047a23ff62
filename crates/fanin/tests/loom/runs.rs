//! A run's life cycle, and its mailboxes.

use std::sync::Arc;

use loom::thread::{JoinHandle, spawn};

use crate::lifecycle::Lifecycle;
use crate::mailbox::Mailbox;
use crate::model;

/// The errors are words.
type Run = Lifecycle<(), &'static str, ()>;

fn race<T: 'static, R: 'static>(
    shared: &Arc<T>,
    act: impl FnOnce(&T) -> R + 'static,
) -> JoinHandle<R> {
    let shared = shared.clone();
    spawn(move || act(&shared))
}

#[test]
fn exactly_one_of_two_errors_and_a_result_answers() {
    model(|| {
        let run = Arc::new(Run::new(()));
        assert!(run.transition_to_running());
        let failing = ["deadline", "kernel"]
            .map(|error| race(&run, move |run| run.transition_to_failed(&error).map(|()| error)));
        let has_succeeded = run.transition_to_answered().is_some();
        let winners: Vec<_> = failing.into_iter().filter_map(|it| it.join().unwrap()).collect();
        assert_eq!(winners.len() + usize::from(has_succeeded), 1);
        assert_eq!(run.failure(), winners.first().copied());
    });
}

#[test]
fn a_node_that_stops_for_a_failure_cannot_hide_its_cause() {
    model(|| {
        let run = Arc::new(Run::new(()));
        let node =
            race(&run, |run| run.has_failed().then(|| run.transition_to_failed(&"cancelled")));
        assert!(run.transition_to_failed(&"cause").is_some());
        node.join().unwrap();
        assert_eq!(run.failure(), Some("cause"));
    });
}

#[test]
fn a_run_whose_caller_has_heard_of_its_failure_never_starts() {
    model(|| {
        let run = Arc::new(Run::new(()));
        let admitting = race(&run, |run| run.transition_to_sequence(()));
        assert!(run.transition_to_failed(&"dropped").is_some());
        let had_started = run.with_versions(|_| ()).is_some();
        assert_eq!(admitting.join().unwrap(), had_started);
        assert!(!run.transition_to_running());
    });
}

#[test]
fn the_last_parent_wakes_the_node_which_finds_every_input_and_leaves_none() {
    model(|| {
        let mailbox = Arc::new(Mailbox::<Vec<u8>, &str>::new());
        mailbox.collect(Some("first run"));
        let parents = [1, 2]
            .map(|value| race(&mailbox, move |it| it.arrive(3, true, |inputs| inputs.push(value))));
        let for_order_alone = mailbox.arrive(3, true, |_| {});
        let arrivals =
            parents.map(|parent| parent.join().unwrap()).into_iter().chain([for_order_alone]);
        assert_eq!(arrivals.flatten().collect::<Vec<_>>(), [Some("first run")]);

        let mut inputs = mailbox.collect(Some("next run"));
        inputs.sort_unstable();
        assert_eq!(inputs, [1, 2]);
        assert_eq!(mailbox.arrive(2, true, |inputs| inputs.push(3)), None);
        // A run that has failed is cleared away, and the node stays parked.
        assert_eq!(mailbox.collect(None), [3]);
        assert_eq!(mailbox.arrive(1, true, |_| {}), Some(Some("next run")));
    });
}

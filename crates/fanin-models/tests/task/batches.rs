//! Which texts reach the device together.

use std::sync::Arc;
use std::time::Duration;

use fanin::test::{Gate, MockDevice};
use fanin::{Call, ErrorKind, Tensor};
use fanin_models::Embedder;
use futures::future::join_all;
use parking_lot::Mutex;

use crate::exports::export;
use crate::support::{Repository, executor_with};

/// The shape of each call, and its real tokens.
type Calls = Arc<Mutex<Vec<([usize; 2], i64)>>>;

/// Each number of a text's vector is its count of tokens.
async fn counting(model: fanin_models::Pretrained, width: usize) -> (Embedder, Calls, Gate) {
    let (mock, calls) = (MockDevice::new().slots(1), Calls::default());
    let seen = calls.clone();
    mock.node("model").reply(move |call: &mut Call| {
        let (shape @ [rows, length], mask) =
            (call.input(1)?.dims()?, call.input(1)?.as_slice::<i64>()?);
        seen.lock().push((shape, mask.iter().sum()));
        let counts =
            mask.chunks(length).flat_map(|row| vec![row.iter().sum::<i64>() as f32; width]);
        Ok(Tensor::new([rows, width], counts.collect())?)
    });
    let gate = mock.node("model").gate();
    (Embedder::load(&executor_with(mock), model).await.unwrap(), calls, gate)
}

/// A text of this many tokens.
fn text(tokens: usize) -> String {
    "a".repeat(tokens - 2)
}

#[tokio::test(start_paused = true)]
async fn a_large_request_is_cut_by_its_tokens_and_answered_in_order() {
    let repository = Repository::bert();
    let (embedder, calls, gate) = counting(repository.model().batch_tokens(100), 8).await;
    gate.open();
    let lengths: Vec<_> = (0..300).map(|index| 2 + index * 7 % 39).collect();
    let vectors = embedder.embed(lengths.iter().copied().map(text)).await.unwrap();
    assert!(vectors.iter().map(|vector| vector[0] as usize).eq(lengths.iter().copied()));
    let calls = calls.lock();
    assert!(
        calls.iter().all(|&(_, tokens)| tokens <= 100) && calls.len() < vectors.token_count() / 75,
        "{calls:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn requests_that_wait_share_batches_whatever_their_lengths() {
    let repository = Repository::bert();
    let (embedder, calls, gate) = counting(repository.model().batch_tokens(100), 8).await;
    let lengths = [5, 40, 3, 37, 20];
    let answers =
        tokio::spawn(join_all(lengths.map(|length| embedder.embed([text(length)]).into_future())));
    tokio::time::sleep(Duration::from_secs(1)).await;
    gate.open();
    assert!(answers.await.unwrap().into_iter().map(|it| it.unwrap()[0][0] as usize).eq(lengths));
    assert_eq!(*calls.lock(), [([1, 5], 5), ([4, 40], 100)]);
}

#[tokio::test(start_paused = true)]
async fn for_an_export_one_long_text_makes_no_other_row_long() {
    let repository = export(fanin::Spec::i64().shape(["batch", "sequence"]));
    let (embedder, calls, gate) = counting(repository.model(), 1).await;
    gate.open();
    let lengths = (0..500).map(|index| if index == 250 { 40 } else { 4 });
    let vectors = embedder.embed(lengths.clone().map(text)).await.unwrap();
    assert!(vectors.iter().map(|vector| vector[0] as usize).eq(lengths));
    let computed: usize = calls.lock().iter().map(|([rows, length], _)| rows * length).sum();
    assert_eq!(computed, vectors.token_count());
}

#[tokio::test(start_paused = true)]
async fn a_call_that_expires_in_the_queue_reaches_no_device() {
    let repository = Repository::bert();
    let (embedder, calls, gate) = counting(repository.model(), 8).await;
    let first = tokio::spawn(embedder.embed(["a"]).into_future());
    gate.reached(1).await;
    let late = embedder.embed(["late"]).timeout(Duration::from_millis(50)).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
    gate.open();
    first.await.unwrap().unwrap();
    assert_eq!(calls.lock().len(), 1);
}

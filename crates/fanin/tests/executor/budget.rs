//! The memory budget: who gets it, who waits and who is refused.

use std::pin::pin;
use std::sync::Arc;

use fanin::{
    Call, DType, Device, ErrorKind, Executor, Graph, Kernel, KernelInfo, LoadContext, MemoryBudget,
    MemoryReservation, Program, Reply, Request, async_trait,
};
use futures::FutureExt;

fn budget(limit: u64) -> MemoryBudget {
    Executor::builder().memory(limit).build().unwrap().memory().clone()
}

fn reserved(budget: &MemoryBudget, bytes: u64) -> MemoryReservation {
    budget.reserve(bytes).now_or_never().expect("the bytes are free").unwrap()
}

#[test]
fn reservations_grow_to_the_limit_and_go_back() {
    let budget = budget(100);
    let mut call = budget.empty_reservation();
    assert!(call.try_grow(60) && call.try_grow(40));
    assert!(!call.try_grow(1) && !call.try_grow(u64::MAX));
    call.shrink(30);
    assert_eq!((call.bytes(), budget.used()), (70, 70));
    drop(call);
    assert_eq!(budget.used(), 0);
}

#[test]
fn a_call_that_can_never_fit_fails_at_once_with_the_figures() {
    let budget = budget(4 << 20);
    let _weights = budget.hold(1 << 20).unwrap();
    let error = budget.reserve(7 << 19).now_or_never().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    for part in ["3.5 MiB", "3.0 MiB", "4.0 MiB", "ExecutorBuilder::memory"] {
        assert!(error.to_string().contains(part), "{error}");
    }
    assert_eq!(budget.hold(7 << 19).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_waiter_outlasts_older_calls_and_goes_before_newer_ones() {
    let budget = budget(100);
    let mut older = reserved(&budget, 30);
    let (mut large, mut small) = (pin!(budget.reserve(90)), pin!(budget.reserve(20)));
    assert!(large.as_mut().now_or_never().is_none());
    assert!(small.as_mut().now_or_never().is_none());
    assert!(!budget.empty_reservation().try_grow(1));
    assert!(older.try_grow(10));

    drop(older);
    let large = large.now_or_never().unwrap().unwrap();
    assert!(small.as_mut().now_or_never().is_none());
    drop(large);
    assert_eq!(small.now_or_never().unwrap().unwrap().bytes(), 20);
}

#[test]
fn a_waiter_that_gives_up_lets_the_others_in() {
    let budget = budget(100);
    let _older = reserved(&budget, 30);
    assert!(budget.reserve(90).now_or_never().is_none());
    assert!(budget.empty_reservation().try_grow(70));
}

#[test]
fn a_waiter_fails_once_a_program_holds_what_it_waits_for() {
    let budget = budget(100);
    let _older = reserved(&budget, 30);
    let mut large = pin!(budget.reserve(90));
    assert!(large.as_mut().now_or_never().is_none());
    let _weights = budget.hold(20).unwrap();
    assert_eq!(large.now_or_never().unwrap().unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn contending_calls_all_get_their_turn() {
    let budget = budget(100);
    let calls = [10, 35, 60, 100].map(|bytes| {
        let budget = budget.clone();
        tokio::spawn(async move {
            for _ in 0..2000 {
                let _reserved = budget.reserve(bytes).await.unwrap();
                assert!(budget.used() <= 100);
                tokio::task::yield_now().await;
            }
        })
    });
    futures::future::try_join_all(calls).await.unwrap();
    assert_eq!(budget.used(), 0);
}

/// Loads programs whose payload is their size.
struct Holder;

struct Held {
    info: KernelInfo,
    _weights: MemoryReservation,
}

#[async_trait]
impl Device for Holder {
    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let _weights = context.memory().hold(*program.payload().unwrap())?;
        Ok(Arc::new(Held { info: KernelInfo::new(), _weights }))
    }
}

#[async_trait]
impl Kernel for Held {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, _: Call) -> anyhow::Result<Reply> {
        Ok(fanin::Tensor::from([0_i64]).into())
    }
}

#[tokio::test]
async fn devices_share_the_budget_and_each_shows_what_it_holds() {
    let executor = Executor::builder().memory(100).device("a", Holder).device("b", Holder);
    let executor = executor.build().unwrap();
    let load = async |device, bytes: u64| {
        let mut graph = Graph::builder("held");
        let value = graph.node("model", Program::new("weights", bytes)).on(device).output();
        graph.output("value", value);
        executor.load(&graph.build().unwrap()).await
    };
    let _plans = [load("a", 60).await.unwrap(), load("b", 30).await.unwrap()];
    assert_eq!(load("b", 11).await.unwrap_err().kind(), ErrorKind::OutOfMemory);

    let held: Vec<_> = executor.devices().iter().map(|device| device.memory_held).collect();
    assert_eq!(held, [60, 30]);
    let text = fanin::metrics::prometheus(&[executor.metrics()]);
    assert!(text.contains("fanin_device_memory_held_bytes{device=\"a\"} 60"), "{text}");
    assert!(text.contains("fanin_memory_limit_bytes 100"), "{text}");
    assert!(text.contains("fanin_memory_used_bytes 90"), "{text}");

    executor.shutdown().await;
    assert_eq!(executor.memory().used(), 0);
}

#[tokio::test]
async fn a_large_output_counts_while_it_lives_and_one_past_the_budget_is_refused() {
    const MIB: usize = 1 << 20;
    let mut graph = Graph::builder("zeros");
    let len = graph.input_value::<usize>("len");
    let zeros = graph.task("zeros", len, async |len: usize, call| {
        Ok(call.alloc_output(0, DType::U8, [len])?.freeze())
    });
    graph.output("zeros", zeros);
    let executor = Executor::builder().memory(64 << 20).build().unwrap();
    let plan = executor.load(&graph.build().unwrap()).await.unwrap();
    let run = |bytes: usize| plan.run(Request::new().value(len, bytes));

    let kept = run(3 * MIB).await.unwrap();
    assert_eq!(executor.memory().used(), 3 << 20);
    for bytes in [62 * MIB, 1 << 40] {
        assert_eq!(run(bytes).await.unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    drop(kept);
    assert_eq!(executor.memory().used(), 0);

    let _large_call = reserved(executor.memory(), 64 << 20);
    assert_eq!(run(MIB).await.unwrap().tensor("zeros").unwrap().len(), MIB);
}

#[test]
fn executors_can_share_a_budget() {
    let first = budget(100);
    let second = Executor::builder().share_memory(&first).build().unwrap();
    let _weights = first.hold(60).unwrap();
    assert_eq!((second.memory().limit(), second.memory().used()), (100, 60));
}

#[tokio::test]
async fn a_buffer_that_only_other_requests_keep_out_is_worth_a_retry() {
    const MIB: u64 = 1 << 20;
    let executor = Executor::builder().memory(64 * MIB).build().unwrap();
    let budget = executor.memory();
    let refusal = |bytes| budget.hold_buffer(bytes).unwrap_err().kind();

    let mut call = budget.reserve(60 * MIB).await.unwrap();
    assert_eq!([40 * MIB, 65 * MIB].map(refusal), [ErrorKind::Overloaded, ErrorKind::OutOfMemory]);

    // An output stays in the budget after its call.
    let output = call.pass_to(vec![0_u8; 16].into(), 60 * MIB);
    drop(call);
    assert_eq!([8 * MIB, 40 * MIB].map(refusal), [ErrorKind::Overloaded, ErrorKind::OutOfMemory]);
    drop(output);
    assert_eq!(budget.used(), 0);
}

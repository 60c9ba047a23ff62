//! The scheduler, with a mock decoder under paused time.

use std::sync::Arc;
use std::time::Duration;

use fanin::metrics::Reading;
use fanin::{
    Call, Device, Error, ErrorKind, Executor, Graph, Kernel, KernelInfo, LoadContext, Plan,
    Priority, Program, Reply, Request, RunStream, TenantLimits, Tensor, async_trait,
};
use futures::StreamExt;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::decoder::Piece;
use super::*;
use crate::tokenizer::TokenBytes;

const VOCABULARY: u32 = 26;
/// A step with this token fails, and one with the next gives that sequence NaN.
const POISON: u32 = 100;
const NOT_A_NUMBER: u32 = 101;

/// Its next token follows from all that a sequence's pages hold. A step takes 10 ms, or 1 ms for each token.
#[derive(Clone, Default)]
struct Mock(Arc<Mutex<Log>>);

#[derive(Default)]
struct Log {
    pages: Vec<[u32; PAGE_TOKENS]>,
    /// For each step, how many tokens each sequence had in it.
    steps: Vec<Vec<usize>>,
}

fn next_token(tokens: &[u32]) -> u32 {
    (tokens.iter().fold(7_u32, |hash, &token| (hash ^ token).wrapping_mul(0x0100_0193)) >> 8)
        % VOCABULARY
}

fn alone(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(&tokens)));
    tokens.split_off(prompt.len())
}

#[async_trait]
impl Decoder for Mock {
    async fn step(&self, _: &Call, pieces: &[&Piece]) -> fanin::Result<Vec<Tensor>> {
        let counts: Vec<_> = pieces.iter().map(|piece| piece.tokens.len()).collect();
        let (millis, mut logits) = (counts.iter().sum::<usize>().max(10), Vec::new());
        for &Piece { cached, ref tokens, ref pages, wants_logits } in pieces.iter().copied() {
            let memory = &mut self.0.lock().pages;
            memory.resize(memory.len().max(pages.iter().max().unwrap() + 1), [0; PAGE_TOKENS]);
            for (at, &token) in (cached..).zip(tokens) {
                memory[pages[at / PAGE_TOKENS]][at % PAGE_TOKENS] = token;
            }
            let all: Vec<_> =
                pages.iter().flat_map(|&id| memory[id]).take(cached + tokens.len()).collect();
            let best = if all.contains(&NOT_A_NUMBER) { f32::NAN } else { 1.0 };
            let logit = |token| if token == next_token(&all) { best } else { 0.0 };
            logits.extend(
                wants_logits.then(|| Tensor::from((0..VOCABULARY).map(logit).collect::<Vec<_>>())),
            );
        }
        self.0.lock().steps.push(counts);
        sleep(Duration::from_millis(millis as u64)).await;
        match pieces.iter().any(|piece| piece.tokens.contains(&POISON)) {
            true => Err(Error::new(ErrorKind::KernelFailed, "poisoned")),
            false => Ok(logits),
        }
    }
}

struct Loader(Mock, Limits);

struct Generating(Scheduler, KernelInfo);

#[async_trait]
impl Device for Loader {
    async fn load(
        &self,
        _: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let stepper = Stepper::new(Box::new(self.0.clone()), context.workers()?);
        Ok(Arc::new(Generating(Scheduler::new(stepper, self.1), KernelInfo::new())))
    }
}

#[async_trait]
impl Kernel for Generating {
    fn info(&self) -> &KernelInfo {
        &self.1
    }

    async fn call(&self, mut call: Call) -> anyhow::Result<Reply> {
        let (job, pieces) = (call.take_value(0)?, call.emitter(1)?);
        Ok(Reply::value(self.0.generate(&call, job, pieces).await?))
    }
}

fn graph(mock: &Mock, limits: Limits) -> Graph {
    let mut graph = Graph::builder("mock");
    let (job, pieces) = (graph.input_value::<Job>("job"), graph.channel::<String>("pieces"));
    let program = Program::around(
        "scheduler",
        &Graph::builder("none").build().unwrap(),
        Loader(mock.clone(), limits),
    );
    let answer =
        graph.node("answer", program).input(job).emits(pieces).output_value::<Completion>();
    graph.output("answer", answer);
    graph.build().unwrap()
}

fn limits(pages: usize, step_tokens: usize) -> Limits {
    Limits { pages, step_tokens, takes_pieces: true }
}

fn prompt(seed: u32, len: usize) -> Vec<u32> {
    alone(&[1000 + seed], len - 1).into_iter().chain([seed % VOCABULARY]).collect()
}

fn request(prompt: &[u32], count: usize) -> Request {
    let by_id = (b'a'..=b'z').map(|letter| vec![letter]).collect();
    let vocabulary = Arc::new(TokenBytes { by_id, starts_with_space: false });
    let job = Job {
        prompt: prompt.into(),
        longest: prompt.len() + count,
        sampler: Sampler::new(&GenerationOptions::new(), prompt, None),
        transcript: Transcript::new(vocabulary, Vec::new(), Vec::new(), false),
    };
    Request::new().value("job", job)
}

struct Fixture {
    executor: Executor,
    plan: Plan,
    mock: Mock,
    start: Instant,
}

impl Fixture {
    async fn new(limits: Limits) -> Self {
        let executor = Executor::builder().use_spawn_blocking(true).measure(true);
        let (executor, mock) = (
            executor.tenant("heavy", TenantLimits::new().weight(3)).build().unwrap(),
            Mock::default(),
        );
        let plan = executor.load(&graph(&mock, limits)).await.unwrap();
        Self { executor, plan, mock, start: Instant::now() }
    }

    fn stream(&self, request: Request) -> RunStream<String> {
        self.plan.run_streaming(request, "pieces")
    }

    /// Starts after `delay` ms, checks the tokens, and says at how many ms they were there.
    async fn check(
        &self,
        delay: u64,
        prompt: &[u32],
        count: usize,
        change: impl Fn(Request) -> Request,
    ) -> (u128, Completion) {
        sleep(Duration::from_millis(delay)).await;
        let completion: Completion =
            self.plan.run(change(request(prompt, count))).await.unwrap().take("answer").unwrap();
        assert_eq!(completion.token_ids, alone(prompt, count));
        (self.start.elapsed().as_millis(), completion)
    }

    fn steps(&self) -> Vec<Vec<usize>> {
        self.mock.0.lock().steps.clone()
    }

    fn reading(&self, series: &str) -> Reading {
        let plans = self.executor.metrics().plans;
        let mut nodes = plans.iter().flat_map(|plan| &plan.nodes);
        nodes.find_map(|node| node.reading(&format!("fanin_generation_{series}"))).unwrap().clone()
    }

    async fn assert_drains(self) {
        self.executor.shutdown().await;
        assert_eq!(self.reading("cache_used_pages"), Reading::Number(0));
    }
}

fn same(request: Request) -> Request {
    request
}

#[tokio::test(start_paused = true)]
async fn sequences_join_and_leave_between_steps() {
    let (it, a, b) = (Fixture::new(limits(8, 64)).await, prompt(1, 5), prompt(2, 3));
    let (first, second) = tokio::join!(it.check(0, &a, 6, same), it.check(15, &b, 2, same));
    assert_eq!(it.steps(), [&[5][..], &[1], &[1, 3], &[1, 1], &[1], &[1]]);
    assert_eq!((first.0, second.0, second.1.finish_reason), (60, 40, FinishReason::Length));

    let sums = ["first_token_seconds", "token_gap_seconds", "batch_size"].map(|name| {
        match it.reading(name) {
            Reading::Histogram(histogram) => (histogram.count(), histogram.sum()),
            other => panic!("{other:?}"),
        }
    });
    assert_eq!(sums, [(2, 0.025), (6, 0.06), (6, 8.0)]);
    let text = fanin::metrics::prometheus(&[it.executor.metrics()]);
    assert!(
        text.contains("fanin_generation_cache_pages{plan=\"mock\",node=\"answer\"} 8\n"),
        "{text}"
    );
    it.assert_drains().await;
}

#[tokio::test(start_paused = true)]
async fn a_long_prompt_at_most_triples_the_gaps_of_others_and_is_reused_by_its_tenant() {
    let (it, short, long) = (Fixture::new(limits(80, 128)).await, prompt(1, 5), prompt(2, 1000));
    let (streamed, read) =
        tokio::join!(it.check(0, &short, 99, same), it.check(35, &long, 1, same));
    assert!(it.steps().iter().all(|step| step.iter().sum::<usize>() <= 30), "{:?}", it.steps());
    assert!(read.0 < 1200 && read.0 < streamed.0, "{read:?}");

    assert_eq!(it.check(0, &long, 1, same).await.1.cached_tokens, 992);
    assert_eq!(it.check(0, &[&long[..100], &short].concat(), 1, same).await.1.cached_tokens, 96);
    assert_eq!(it.check(0, &long[..64], 1, same).await.1.cached_tokens, 32);
    assert_eq!(it.check(0, &long, 1, |it| it.tenant("other")).await.1.cached_tokens, 0);
    it.assert_drains().await;
}

#[tokio::test(start_paused = true)]
async fn prompts_that_arrive_together_read_their_prefix_once() {
    let it = Fixture::new(limits(80, 64)).await;
    let prompts: Vec<_> = (0..4).map(|seed| [prompt(9, 128), prompt(seed, 5)].concat()).collect();
    join_all(prompts.iter().map(|prompt| it.check(0, prompt, 1, same))).await;
    assert_eq!(it.steps().concat().iter().sum::<usize>(), 128 + 4 * 5);
}

#[tokio::test(start_paused = true)]
async fn a_full_cache_sets_sequences_aside_and_loses_none() {
    let it = Fixture::new(limits(4, 64)).await;
    let prompts: Vec<_> = (0..4).map(|seed| prompt(seed, 30)).collect();
    let ends =
        join_all(prompts.iter().zip(0..).map(|(prompt, delay)| it.check(delay, prompt, 70, same)))
            .await;
    assert!(
        ends.is_sorted_by_key(|(time, _)| *time)
            && it.reading("set_aside_total") != Reading::Number(0)
    );

    let error = it.plan.run(request(&prompt(0, 128), 1)).await.unwrap_err();
    assert!(
        error.to_string().contains("has 128 tokens, and the cache has room for 128"),
        "{error}"
    );
    let cut: Completion =
        it.plan.run(request(&prompt(0, 120), 99)).await.unwrap().take("answer").unwrap();
    assert_eq!((cut.token_ids.len(), cut.finish_reason), (8, FinishReason::Length));
    it.assert_drains().await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_pauses_only_its_own_sequence_and_yields_its_pages() {
    let (it, slow) = (Fixture::new(limits(4, 64)).await, prompt(1, 20));
    let stream = it.stream(request(&slow, 100));
    sleep(Duration::from_secs(5)).await;
    assert_eq!(it.steps().len(), 32 + 1 + 4);
    assert_eq!(it.check(0, &prompt(2, 10), 110, same).await.0, 5000 + 1100);

    let text: String = stream.map(Result::unwrap).collect().await;
    assert!(text.bytes().map(|letter| u32::from(letter - b'a')).eq(alone(&slow, 100)));
    it.assert_drains().await;
}

#[tokio::test(start_paused = true)]
async fn the_call_that_drives_may_leave_or_expire_in_the_middle_of_a_step() {
    let (it, kept) = (Fixture::new(limits(8, 64)).await, prompt(3, 2));
    let dropped = it.stream(request(&prompt(1, 2), 200));
    sleep(Duration::from_millis(1)).await;
    let expiring = it.plan.run(request(&prompt(2, 2), 200).timeout(Duration::from_millis(54)));
    let drop_it = async {
        sleep(Duration::from_millis(24)).await;
        drop(dropped);
    };
    let (expired, (time, _), ()) = tokio::join!(expiring, it.check(1, &kept, 8, same), drop_it);
    assert_eq!((expired.unwrap_err().kind(), time), (ErrorKind::DeadlineExceeded, 90));
    assert_eq!(it.steps().iter().map(Vec::len).collect::<Vec<_>>(), [1, 3, 3, 2, 2, 2, 1, 1, 1]);

    // A step that nobody waits for any more is given up.
    let last = it.stream(request(&prompt(4, 60), 9));
    sleep(Duration::from_millis(5)).await;
    drop(last);
    it.executor.shutdown().await;
    assert_eq!(it.start.elapsed(), Duration::from_millis(95));
}

#[tokio::test(start_paused = true)]
async fn one_bad_request_fails_alone() {
    let it = Fixture::new(limits(16, 64)).await;
    let prompts: Vec<_> = (0..5).map(|seed| prompt(seed, 4)).collect();
    let bad = [POISON, NOT_A_NUMBER].map(async |token| {
        sleep(Duration::from_millis(25)).await;
        it.plan.run(request(&[1, token], 5)).await.unwrap_err().to_string()
    });
    let (errors, _) = tokio::join!(
        join_all(bad),
        join_all(prompts.iter().map(|it_is| it.check(0, it_is, 9, same)))
    );
    assert!(errors[0].contains("poisoned") && errors[1].contains("not finite"), "{errors:?}");
    it.assert_drains().await;
}

#[tokio::test(start_paused = true)]
async fn a_higher_priority_or_another_tenant_does_not_wait_for_a_flood() {
    let (it, tokens) = (Fixture::new(limits(4, 8)).await, prompt(1, 2));
    let flood = join_all((0..30).map(|_| it.check(0, &tokens, 25, |it| it.tenant("flood"))));
    let urgent = it.check(105, &tokens, 3, |it| it.tenant("flood").priority(Priority::High));
    let (_, urgent, other) =
        tokio::join!(flood, urgent, it.check(305, &tokens, 3, |it| it.tenant("other")));
    assert_eq!((urgent.0, other.0), (140, 340));
    it.assert_drains().await;
}

#[tokio::test(start_paused = true)]
async fn tenants_share_by_weight_and_a_low_priority_is_not_starved() {
    let (it, tokens) = (Fixture::new(limits(16, 8)).await, prompt(1, 1));
    let of = |tenant| {
        join_all(
            (0..12)
                .map(|_| it.check(0, &tokens, 10, move |it| it.tenant(tenant)))
                .collect::<Vec<_>>(),
        )
    };
    let ends = <[_; 2]>::from(tokio::join!(of("light"), of("heavy")));
    assert_eq!(ends.map(|ends| ends.iter().filter(|(time, _)| *time <= 320).count()), [3, 9]);

    let it = Fixture::new(limits(16, 2)).await;
    let high = join_all((0..40).map(|_| it.check(0, &tokens, 1, |it| it.priority(Priority::High))));
    let low = it.check(1, &tokens, 1, |it| it.priority(Priority::Low));
    assert_eq!(tokio::join!(high, low).1.0, 10 + 16 * 10 + 10);
}

#[tokio::test(start_paused = true)]
async fn tenants_take_turns_when_only_one_sequence_fits() {
    let it = Fixture::new(limits(4, 128)).await;
    let prompts: Vec<_> = (0..10).map(|seed| prompt(seed, 70)).collect();
    let flood =
        join_all(prompts.iter().map(|prompt| it.check(0, prompt, 4, |it| it.tenant("flood"))));
    let (_, other) = tokio::join!(flood, it.check(5, &prompts[0], 4, |it| it.tenant("other")));
    assert_eq!(other.0, 300);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_set_aside_in_vain_or_again_and_again() {
    let (it, prompts) = (
        Fixture::new(limits(8, 64)).await,
        [(1, 130), (2, 2), (3, 100)].map(|(seed, len)| prompt(seed, len)),
    );
    // The third comes before the second, but cannot start until the first has ended.
    let (first, second, _) = tokio::join!(
        it.check(0, &prompts[0], 28, same),
        it.check(1, &prompts[1], 20, same),
        it.check(200, &prompts[2], 2, |it| it.tenant("other")),
    );
    assert!(second.0 < first.0 && it.reading("set_aside_total") == Reading::Number(0));

    let it = Fixture::new(limits(8, 64)).await;
    let slow =
        it.stream(request(&prompts[0], 100)).then(|_| sleep(Duration::from_millis(200))).count();
    assert_eq!(tokio::join!(slow, it.check(1000, &prompts[2], 100, same)).0, 100);
    assert_eq!(it.reading("set_aside_total"), Reading::Number(1));
}

#[tokio::test(start_paused = true)]
async fn sequences_end_on_their_version_through_a_replacement_and_a_shutdown() {
    let (it, tokens, newer) = (Fixture::new(limits(8, 64)).await, prompt(1, 2), Mock::default());
    let operator = async {
        sleep(Duration::from_millis(25)).await;
        it.plan.replace(&graph(&newer, limits(8, 64))).await.unwrap().await;
        assert_eq!(it.start.elapsed(), Duration::from_millis(100));
        it.executor.shutdown().await;
        it.start.elapsed().as_millis()
    };
    let (old, new, drained) =
        tokio::join!(it.check(0, &tokens, 10, same), it.check(50, &tokens, 20, same), operator);
    assert_eq!((old.0, new.0, drained), (100, 250, 250));
    assert_eq!((it.steps().len(), newer.0.lock().steps.len()), (10, 20));
}

#[tokio::test(start_paused = true)]
async fn any_traffic_equals_decoding_each_sequence_alone_and_frees_every_page() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let limits = Limits {
            takes_pieces: seed % 5 > 0,
            ..limits(random.usize(5..12), random.usize(2..70))
        };
        let it = &Fixture::new(limits).await;
        let client = |mut random: fastrand::Rng| async move {
            let shared = prompt(random.u32(..2), 90);
            let tokens =
                [&shared[..random.usize(..90)], &prompt(random.u32(..3), random.usize(1..10))]
                    .concat();
            let (count, read) = (
                random.usize(1..60),
                if random.u8(..4) == 0 { random.usize(..30) } else { usize::MAX },
            );
            let priority = [Priority::Low, Priority::Normal, Priority::High][random.usize(..3)];
            let request = request(&tokens, count)
                .priority(priority)
                .tenant(["light", "heavy"][random.usize(..2)]);
            sleep(Duration::from_millis(random.u64(..1500))).await;
            let stream = it.stream(request);
            sleep(Duration::from_millis(random.u64(..2) * random.u64(..3000))).await;
            let text: String = stream.take(read).map(Result::unwrap).collect().await;
            let expected = alone(&tokens, count.min(read));
            assert!(
                text.bytes().map(|letter| u32::from(letter - b'a')).eq(expected),
                "seed {seed}"
            );
        };
        join_all((0..12).map(|_| client(random.fork()))).await;
        it.executor.shutdown().await;
        assert_eq!(it.reading("cache_used_pages"), Reading::Number(0), "seed {seed}");
        assert!(it.mock.0.lock().pages.len() <= limits.pages, "seed {seed}");
        let fits = |step: &Vec<usize>| step.iter().sum::<usize>() <= limits.step_tokens;
        assert!(!limits.takes_pieces || it.steps().iter().all(fits), "seed {seed}");
    }
}

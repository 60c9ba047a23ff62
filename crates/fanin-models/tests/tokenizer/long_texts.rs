//! Reading only part of a text must give what tokenising all of it and then cutting does.

use std::fmt::Debug;
use std::path::Path;

use fanin::ErrorKind;
use fanin_models::tokenizer::{Side, Tokenizer, TokenizerBuilder};
use rand::prelude::*;
use serde_json::json;
use tokenizers::{
    Encoding, PostProcessor, PostProcessorWrapper, TruncationDirection, TruncationParams,
};

use crate::families;
use crate::support::{builder, save, words};

/// What texts are made of. Each comes alone and in long runs.
const BITS: [&str; 36] = [
    "a",
    "b",
    "ab",
    "cat",
    "A",
    "test",
    "'s",
    "'",
    ".",
    "1",
    "12",
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u{a0}",
    "\u{3000}",
    "\u{200b}",
    "\u{1}",
    "\u{301}",
    "é",
    "ﬁ",
    "中",
    "文",
    "。",
    "😀",
    "☃",
    "<s>",
    "</s>",
    "<mask>",
    "[SEP]",
    "xy",
    "the cat sat ",
];

fn random_text(random: &mut StdRng, bytes: usize) -> String {
    // Few kinds of bit make long words and texts without spaces.
    let kinds = random.random_range(1..=BITS.len());
    let bits: Vec<_> = BITS.sample(random, kinds).collect();
    let runs = *[0.0, 0.002, 0.1].choose(random).unwrap();
    let mut text = String::new();
    while text.len() < bytes {
        let longest = if random.random_bool(runs) { bytes / 3 + 1 } else { 1 };
        let bit = bits.choose(random).unwrap();
        text += &bit.repeat(random.random_range(1..=longest.div_ceil(bit.len())));
    }
    text
}

/// Shows only the first difference, as there may be thousands of tokens.
fn assert_same<T: PartialEq + Debug>(ours: &[T], theirs: &[T], what: &str) {
    for index in 0..ours.len().max(theirs.len()) {
        assert_eq!(ours.get(index), theirs.get(index), "{what}, at {index}");
    }
}

/// A tokenizer of ours beside the library's own.
struct Comparison {
    ours: TokenizerBuilder,
    plain: tokenizers::Tokenizer,
    whole: tokenizers::Tokenizer,
}

impl Comparison {
    fn new(path: &Path) -> Self {
        let mut whole = tokenizers::Tokenizer::from_file(path).unwrap();
        whole.with_padding(None).with_truncation(None).unwrap();
        let mut plain = whole.clone();
        plain.with_post_processor(None::<PostProcessorWrapper>);
        Self { ours: Tokenizer::builder(path).unwrap(), plain, whole }
    }

    fn expected(&self, texts: &[String], max_length: usize, side: Side) -> Encoding {
        let special =
            self.whole.get_post_processor().map_or(0, |it| it.added_tokens(texts.len() == 2));
        let direction = match side {
            Side::Left => TruncationDirection::Left,
            Side::Right => TruncationDirection::Right,
        };
        let cut =
            TruncationParams { max_length: max_length - special, direction, ..Default::default() };
        let mut encodings = texts.iter().map(|text| self.plain.encode(&**text, false).unwrap());
        let (mut first, mut second) =
            tokenizers::truncate_encodings(encodings.next().unwrap(), encodings.next(), &cut)
                .unwrap();
        first.take_overflowing();
        if let Some(second) = &mut second {
            second.take_overflowing();
            second.set_type_ids(vec![1; second.len()]);
        }
        self.whole.post_process(first, second, true).unwrap()
    }

    fn check(&self, texts: &[String], max_length: usize, side: Side, offsets: bool, case: &str) {
        let ours = self.ours.clone().max_length(max_length).truncate_side(side).offsets(offsets);
        let ours = ours.build().unwrap();
        let tokens = match texts {
            [first, second] => ours.encode_pair(first, second),
            _ => ours.encode(&texts[0]),
        };
        let case = format!("{case}, cut on the {side:?} at {max_length}");
        let tokens = tokens.unwrap_or_else(|error| panic!("{case}: {error}"));
        let expected = self.expected(texts, max_length, side);
        assert_same(tokens.ids(), expected.get_ids(), &format!("the ids of {case}"));
        assert_same(tokens.type_ids(), expected.get_type_ids(), &format!("the types of {case}"));
        if let Some(offsets) = tokens.offsets() {
            let offsets: Vec<_> = offsets.iter().map(|bytes| (bytes.start, bytes.end)).collect();
            assert_same(&offsets, expected.get_offsets(), &format!("the offsets of {case}"));
        }
    }

    /// `FANIN_CASES` asks for more than `cases`.
    fn check_random_texts(&self, name: &str, cases: u64, has_offsets: bool) {
        let cases = std::env::var("FANIN_CASES").map_or(cases, |cases| cases.parse().unwrap());
        for seed in 0..cases {
            let random = &mut StdRng::seed_from_u64(seed);
            // One in eight is long enough for an excerpt to drop its start.
            let (bytes, longest) = if seed % 8 == 0 { (30_000, 12_000) } else { (4_000, 80) };
            let text = |_| {
                let bytes = random.random_range(0..bytes);
                random_text(random, bytes)
            };
            let texts: Vec<_> = (0..if seed % 3 == 0 { 2 } else { 1 }).map(text).collect();
            let side = *[Side::Left, Side::Right].choose(random).unwrap();
            let (max_length, offsets) = (random.random_range(5..longest), random.random_bool(0.7));
            self.check(
                &texts,
                max_length,
                side,
                offsets && has_offsets,
                &format!("{name}, seed {seed}"),
            );
        }
    }
}

#[test]
fn random_texts_give_the_tokens_of_the_whole() {
    for (name, file) in families::all() {
        Comparison::new(&save(&file, &json!({})).1).check_random_texts(name, 40, true);
    }
}

#[tokio::test]
#[ignore = "downloads tokenizers; see tests/interop/run"]
async fn real_tokenizers_have_their_limits_and_give_the_tokens_of_the_whole() {
    for (repository, max_length, pad_id) in [
        ("sentence-transformers/all-MiniLM-L6-v2", 256, 0),
        ("intfloat/e5-small-v2", 512, 0),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", 512, 0),
        ("FacebookAI/roberta-base", 512, 1),
        ("FacebookAI/xlm-roberta-base", 512, 1),
        ("openai-community/gpt2", 1024, 0),
    ] {
        let path = fanin_models::hub::fetch(repository, "tokenizer.json").await.unwrap();
        let comparison = Comparison::new(&path);
        let tokenizer = comparison.ours.clone().build().unwrap();
        assert_eq!((tokenizer.max_length(), tokenizer.pad_id()), (Some(max_length), pad_id));
        // The library shifts XLM-R's offsets when a string starts with a character that is dropped.
        comparison.check_random_texts(repository, 40, !repository.contains("xlm"));
    }
}

#[test]
fn what_is_at_the_far_end_of_a_long_run_counts() {
    let word = "a".repeat(700) + &"\u{1}".repeat(700);
    for (name, file) in families::all() {
        let comparison = Comparison::new(&save(&file, &json!({})).1);
        for (before, run, after) in [
            ("a", " ", "<mask>"),
            ("</s>", " ", "b"),
            ("c", "\u{1}", "at"),
            ("", "a", " b"),
            ("\u{1}", &word, " b"),
            ("", "1", ""),
            ("1", "1", ""),
            ("", "xy", "x"),
            ("xy", "xy", "x"),
            ("", "'s", ""),
        ] {
            let text = [format!("{before}{}{after}", run.repeat(7_001 / run.len()))];
            for side in [Side::Left, Side::Right] {
                comparison.check(&text, 8, side, true, &format!("{name}, a run of {run:?}"));
            }
        }
    }
}

/// Each of these texts is far over the size that is tokenised in one go, so it would be refused if it were.
#[test]
fn a_huge_text_gives_the_tokens_of_a_smaller_one_like_it() {
    let both = &[Side::Left, Side::Right][..];
    for (file, run, sides) in [
        (words(json!({})), "red boat ", both),
        (families::bert(), " \n", both),
        (families::bert(), "abc", both),
        (families::bert(), "中文", both),
        (families::xlm_r(), " ", both),
        (families::xlm_r(), "中文。", both),
        (families::roberta(), " ", both),
        (families::roberta(), "a", &[Side::Right]),
    ] {
        let builder = builder(&file, &json!({})).max_length(12);
        for &side in sides {
            let tokenizer = builder.clone().truncate_side(side).build().unwrap();
            let tokens = |repeats| tokenizer.encode(&format!("cat {} test", run.repeat(repeats)));
            assert_eq!(tokens(3_000_000).unwrap(), tokens(60).unwrap(), "{run:?} on the {side:?}");
        }
    }
}

#[test]
fn a_pattern_that_spans_words_sees_the_whole_text_or_refuses_it() {
    let tags = json!({"type": "Replace", "pattern": {"Regex": "<[^>]*>"}, "content": ""});
    let tokenizer = builder(&words(json!({"normalizer": tags})), &json!({})).max_length(1);
    let tokenizer = tokenizer.build().unwrap();
    let tokens = |repeats| tokenizer.encode(&format!("<{}> boat", "red ".repeat(repeats)));
    assert_eq!(tokens(1_000).unwrap().ids(), [5]);
    let error = tokens(1_000_000).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("tokenizer.json cannot divide"), "{error}");
}

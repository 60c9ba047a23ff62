//! The series that the scheduler records.

use fanin::metrics::Series;

macro_rules! series {
    ($($constant:ident: $kind:ident $name:literal, $help:literal;)*) => {$(
        pub(super) static $constant: Series = Series::$kind(concat!("fanin_generation_", $name), $help);
    )*};
}

series! {
    FIRST_TOKEN: seconds "first_token_seconds", "From when a prompt is tokenised to its first token.";
    TOKEN_GAP: seconds "token_gap_seconds", "From one token of a sequence to its next.";
    BATCH_SIZE: sizes "batch_size", "How many sequences shared a step.";
    STEP_TOKENS: sizes "step_tokens", "How many tokens a step computed.";
    PROMPT_TOKENS: counter "prompt_tokens_total", "Tokens of prompts that have been read.";
    REUSED_TOKENS: counter "reused_tokens_total", "Those of them that were found in the cache.";
    SET_ASIDE: counter "set_aside_total", "Times that a sequence gave up its pages, to be recomputed.";
    PAGES: gauge "cache_pages", "The pages that the cache may have.";
    USED_PAGES: gauge "cache_used_pages", "Pages that sequences hold.";
    IDLE_PAGES: gauge "cache_idle_pages", "Pages that are kept for their prefix.";
}

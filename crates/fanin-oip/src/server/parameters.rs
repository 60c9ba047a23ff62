//! The parameters of a request or a tensor that the server refuses, since to ignore them would give a wrong answer.

/// Triton's, for which 0, `false` and an empty string say that there is no sequence.
const OF_SEQUENCES: [&str; 3] = ["sequence_id", "sequence_start", "sequence_end"];

const OTHERS: [&str; 16] = [
    // Triton's. The second names memory that is not the client's.
    "classification",
    "shared_memory_region",
    // What other servers take for generation and embedding, and fanin only on the routes of other APIs.
    "dimensions",
    "frequency_penalty",
    "max_new_tokens",
    "max_tokens",
    "normalize",
    "presence_penalty",
    "repetition_penalty",
    "sampling_parameters",
    "seed",
    "stop",
    "temperature",
    "top_k",
    "top_p",
    "truncate",
];

/// `is_zero` says that its value is 0, `false` or an empty string.
pub(super) fn is_refused(name: &str, is_zero: bool) -> bool {
    OTHERS.contains(&name) || (!is_zero && OF_SEQUENCES.contains(&name))
}

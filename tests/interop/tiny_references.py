"""Writes what transformers and Pillow make of the tiny models and images in fanin-models' tests.

It needs torch, transformers and Pillow, so `run` does not call it.

Usage: tiny_references.py crates/fanin-models/tests/task/data
"""

import json
import sys
import tempfile
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

FOLDER = Path(sys.argv[1])
TEXTS = [
    "a cat",
    "",
    "[PAD] Écu: 猫",
    "the quick brown fox jumps over the lazy dog " * 2,
]
PAIR = ["who", "the miller"]
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", ".", ":"]
VOCABULARY = SPECIAL + [
    token for letter in ascii_lowercase for token in (letter, f"##{letter}")
]
PROCESSORS = [
    {"image_processor_type": "ViTImageProcessor", "size": {"height": 3, "width": 4}},
    {
        "image_processor_type": "ConvNextImageProcessor",
        "size": 4,
        "crop_pct": 0.6,
        "resample": 3,
    },
    {"image_processor_type": "CLIPImageProcessor", "size": 5, "crop_size": 4},
    {
        "image_processor_type": "DeiTImageProcessor",
        "size": 6,
        "crop_size": 3,
        "image_std": 0.25,
    },
]
DECODER_PROMPT = (
    "The miller's daughter counted seventy sacks of flour, and then she counted again."
)
LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 64}
TUNED = {"beta_fast": 4, "mscale": 2, "mscale_all_dim": 1, "truncate": False}
DECODERS: list[tuple[str, dict[str, Any]]] = [
    ("Llama", {}),
    ("Llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    ("Llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("Llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    ("Llama", {"rope_scaling": {"rope_type": "llama3", **TRAINED, **LLAMA3}}),
    ("Qwen2", {"tie_word_embeddings": True, "rope_theta": 500.0}),
    ("Qwen2", {"rope_scaling": {"type": "yarn", **TRAINED}}),
    ("Qwen3", {}),
    (
        "Qwen3",
        {
            "attention_bias": True,
            "rope_scaling": {"rope_type": "yarn", **TRAINED, **TUNED},
        },
    ),
]


def tiny_model(family: str, head: str) -> Any:
    """The model that `fanin_models::test::TinyModel` writes."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    inner = "hidden_dim" if family == "DistilBert" else "intermediate_size"
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(VOCABULARY),
        pad_token_id=1,
        max_position_embeddings=40,
        layer_norm_eps=1e-5,
        num_labels=3,
        **sizes,
        **{inner: 12},
    )
    return with_weights(getattr(transformers, family + head)(config))


def with_weights(model: Any) -> Any:
    for name, weight in model.named_parameters():
        seed = 0
        for byte in name.encode():
            seed = (seed * 31 + byte) % 1009
        index = torch.arange(weight.numel()).reshape(weight.shape)
        centre = 1 if name.lower().endswith("norm.weight") else 0
        weight.copy_(
            centre + (seed + 37 * index + 11 * index * index) % 101 / 100 - 0.5
        )
    return model.eval()


def rounded(numbers: Any) -> Any:
    return np.asarray(numbers, dtype=np.float64).round(6).tolist()


def answers(family: str, tokenizer: Any) -> dict[str, Any]:
    tokenizer.model_max_length = 38 if family in ("Roberta", "MPNet") else 40

    def run(head: str, *texts: str) -> Any:
        inputs = tokenizer(*texts, truncation=True, return_tensors="pt")
        if family in ("DistilBert", "MPNet"):
            del inputs["token_type_ids"]
        return tiny_model(family, head)(**inputs)[0][0]

    hidden = [run("Model", text) for text in TEXTS]
    return {
        "mean": rounded([tokens.mean(0) for tokens in hidden]),
        "cls": rounded([tokens[0] for tokens in hidden]),
        "last-token": rounded([tokens[-1] for tokens in hidden]),
        "logits": rounded([run("ForSequenceClassification", text) for text in TEXTS]),
        "pair": rounded(run("ForSequenceClassification", *PAIR)),
    }


def entities(tokenizer: Any) -> dict[str, Any]:
    model = tiny_model("Bert", "ForTokenClassification")
    model.config.id2label = {0: "O", 1: "B-X", 2: "I-X"}
    tokenizer.model_max_length = 40
    text = "é ada: lives in old lisbon. by the sea"
    find = transformers.pipeline("token-classification", model, tokenizer=tokenizer)
    spans = {
        way: [
            [entity["start"], entity["end"], rounded(entity["score"])]
            for entity in find(text, aggregation_strategy=way)
        ]
        for way in ("simple", "first")
    }
    return {"text": text, **spans}


def decoder(family: str, settings: dict[str, Any]) -> dict[str, Any]:
    """For the model that `fanin_models::test::TinyDecoder` writes."""
    config = getattr(transformers, f"{family}Config")(
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        vocab_size=260,
        max_position_embeddings=256,
        **json.loads(json.dumps(settings)),
    )
    model = with_weights(getattr(transformers, f"{family}ForCausalLM")(config))
    ids, logits = list(DECODER_PROMPT.encode()), []
    for _ in range(20):
        logits.append(model(torch.tensor([ids])).logits[0, -1])
        ids.append(int(logits[-1].argmax()))
    first = rounded(logits[0][:12])
    return {
        "family": family,
        "settings": settings,
        "logits": first,
        "greedy": ids[-20:],
    }


def images() -> list[dict[str, Any]]:
    rows, columns, channels = np.indices((9, 13, 3))
    pixels = (rows * 29 + columns * columns * 7 + channels * 83) % 256
    image = Image.fromarray(pixels.astype(np.uint8))
    image.save(FOLDER / "pattern.png")
    Image.new("RGB", (8, 8), (200, 100, 50)).convert("CMYK").save(
        FOLDER / "cmyk.jpg", quality=100
    )

    def prepare(config: dict[str, Any]) -> Any:
        processor = getattr(transformers, config["image_processor_type"]).from_dict(
            dict(config)
        )
        return rounded(processor(image)["pixel_values"][0].ravel())

    return [{"config": config, "pixels": prepare(config)} for config in PROCESSORS]


torch.set_grad_enabled(False)
with tempfile.NamedTemporaryFile("w") as file:
    file.write("\n".join(VOCABULARY))
    file.flush()
    bert = transformers.BertTokenizerFast(file.name)
references = {
    "made_with": f"transformers {transformers.__version__}",
    "texts": TEXTS,
    "pair": PAIR,
    "families": {
        name: answers(name, bert) for name in ("Bert", "Roberta", "DistilBert", "MPNet")
    },
    "entities": entities(bert),
    "images": images(),
    "decoders": {
        "prompt": DECODER_PROMPT,
        "cases": [decoder(*case) for case in DECODERS],
    },
}
(FOLDER / "references.json").write_text(json.dumps(references) + "\n")

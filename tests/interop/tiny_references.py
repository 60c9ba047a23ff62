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
    model = getattr(transformers, family + head)(config).eval()
    for name, weight in model.named_parameters():
        seed = 0
        for byte in name.encode():
            seed = (seed * 31 + byte) % 1009
        index = torch.arange(weight.numel()).reshape(weight.shape)
        centre = 1 if name.lower().endswith("norm.weight") else 0
        weight.copy_(
            centre + (seed + 37 * index + 11 * index * index) % 101 / 100 - 0.5
        )
    return model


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
}
(FOLDER / "references.json").write_text(json.dumps(references) + "\n")

"""Checks `fanin serve` on published models with the clients of OpenAI, Cohere and Hugging Face.

Usage: clients.py FANIN
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal

import cohere
import numpy as np
import openai
import pydantic
from huggingface_hub import InferenceClient

REFERENCE_FILE = Path(__file__).parent.parent / "data" / "task-references.json"
REFERENCES = json.loads(REFERENCE_FILE.read_text(encoding="utf-8"))
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = REFERENCES["embed"]["texts"]
VECTORS = np.array(REFERENCES["embed"]["vectors"][EMBEDDER])
RERANK, CLASSIFY, ENTITIES = (
    REFERENCES[task] for task in ("rerank", "classify", "entities")
)
GENERATOR, CHATS = next(iter(REFERENCES["generate"].items()))
TOKEN = "sesame"


def fails_with(kind: type[Exception], call, *arguments, **keywords) -> str:
    try:
        call(*arguments, **keywords)
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__}")


def check_openai(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=TOKEN)
    create = client.embeddings.create
    for options in [{}, {"encoding_format": "float"}]:
        reply = create(model=EMBEDDER, input=TEXTS, **options)
        np.testing.assert_allclose(
            [it.embedding for it in reply.data], VECTORS, atol=5e-4
        )
    short = create(model=EMBEDDER, input=TEXTS[0], dimensions=64)
    expected = VECTORS[0, :64] / np.linalg.norm(VECTORS[0, :64])
    np.testing.assert_allclose(short.data[0].embedding, expected, atol=5e-4)
    assert short.usage.prompt_tokens == 11
    assert (
        next(iter(client.models.list())).id
        == client.models.retrieve(EMBEDDER).id
        == EMBEDDER
    )

    assert EMBEDDER in fails_with(openai.NotFoundError, create, model="ada", input="a")
    assert "384" in fails_with(
        openai.BadRequestError, create, model=EMBEDDER, input="a", dimensions=999
    )
    stranger = client.with_options(api_key="wrong").embeddings.create
    fails_with(openai.AuthenticationError, stranger, model=EMBEDDER, input="a")


class Animal(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=8)


def check_generation(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=TOKEN)
    chat = client.chat.completions
    question = {"model": GENERATOR, "messages": CHATS[0]["messages"], "max_tokens": 24}
    reply = chat.create(**question, temperature=0)
    assert reply.choices[0].message.content == CHATS[0]["text"]
    assert reply.usage.prompt_tokens == CHATS[0]["prompt_tokens"]
    with chat.stream(**question, stop=["Amazon R"]) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert streamed.message.content == CHATS[0]["text"].split("Amazon R")[0]
    assert streamed.finish_reason == "stop"
    assert isinstance(
        chat.parse(**question, response_format=Animal).choices[0].message.parsed, Animal
    )

    pieces = client.completions.create(
        model=GENERATOR, prompt="1, 2, 3,", max_tokens=6, stream=True
    )
    assert "".join(it.choices[0].text for it in pieces) == " 4, 5,"
    too_long = {**question, "messages": [{"role": "user", "content": "word " * 9000}]}
    assert "8192" in fails_with(
        openai.BadRequestError, chat.create, **too_long, stream=True
    )
    assert "logprobs" in fails_with(
        openai.BadRequestError, chat.create, **question, logprobs=True
    )


def check_cohere(url: str) -> None:
    scores = 1 / (1 + np.exp(-np.array(RERANK["logits"])))
    question = {key: RERANK[key] for key in ("model", "query", "documents")}
    first, second = (it(TOKEN, base_url=url) for it in (cohere.Client, cohere.ClientV2))
    for client in (first, second):
        results = client.rerank(**question, top_n=3).results
        assert [it.index for it in results] == list(np.argsort(-scores)[:3])
        ours = [it.relevance_score for it in results]
        np.testing.assert_allclose(ours, np.sort(scores)[::-1][:3], atol=5e-4)
        fails_with(
            cohere.NotFoundError, client.rerank, **{**question, "model": "rerank-v3.5"}
        )
    best = first.rerank(**question, return_documents=True).results[0]
    assert best.document.text == RERANK["documents"][best.index]


def check_hugging_face(url: str) -> None:
    def client(path: str) -> InferenceClient:
        return InferenceClient(f"{url}{path}", token=TOKEN)

    embedder = client(f"/models/{EMBEDDER}")
    for each in (embedder, client("/embed")):
        np.testing.assert_allclose(
            each.feature_extraction(TEXTS[3]), VECTORS[3:4], atol=5e-4
        )
    assert embedder.feature_extraction(TEXTS[0], dimensions=8, truncate=True).shape == (
        1,
        8,
    )
    cosines = client("").sentence_similarity(TEXTS[0], TEXTS)
    np.testing.assert_allclose(cosines, VECTORS @ VECTORS[0], atol=1e-3)
    # The client asks for these two only if it is told the provider.
    endpoint = InferenceClient(embedder.model, provider="hf-inference", token=TOKEN)
    assert endpoint.get_endpoint_info()["max_input_length"] == 256
    assert endpoint.health_check()

    for path in (f"/models/{CLASSIFY['model']}", f"/predict?model={CLASSIFY['model']}"):
        labels = client(path).text_classification(CLASSIFY["text"])
        assert [it.label for it in labels] == [it["label"] for it in CLASSIFY["labels"]]
        assert abs(labels[0].score - CLASSIFY["labels"][0]["score"]) < 1e-4
    find = client(f"/models/{ENTITIES['model']}").token_classification
    spans = [(it.entity_group, it.start, it.end) for it in find(ENTITIES["text"])]
    assert spans == [
        (it["entity_group"], it["start"], it["end"]) for it in ENTITIES["spans"]
    ]
    words = [it.word for it in find(ENTITIES["text"], aggregation_strategy="first")]
    assert words == ["Lake Geneva", "Nestlé"]


models = [EMBEDDER, RERANK["model"], CLASSIFY["model"], ENTITIES["model"], GENERATOR]
command = [sys.argv[1], "serve", "--http", "0", *(f"hf:{model}" for model in models)]
server = subprocess.Popen(
    command, stderr=subprocess.PIPE, env={**os.environ, "FANIN_TOKEN": TOKEN}
)
try:
    line = server.stderr.readline().decode()
    assert "serving" in line, line
    for check in (check_openai, check_generation, check_cohere, check_hugging_face):
        check(line.split()[-1])
    server.send_signal(signal.SIGTERM)
    assert server.wait(60) == 0
finally:
    server.kill()
print("clients: ok")

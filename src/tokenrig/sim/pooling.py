"""Embeddings and rerank, as vLLM speaks them."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import encode

from tokenrig.sim.api import Ask, Count, Usage, WholeWriter, decode
from tokenrig.sim.connection import ApiError

_DIMENSIONS = 64


class _EmbeddingsBody(Struct):
    input: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    model: str | None = None


class _RerankBody(Struct):
    query: str
    documents: Annotated[list[str], Meta(min_length=1)]
    model: str | None = None
    top_n: Count | None = None


def parse_embeddings(raw: bytearray, model: str) -> Ask:
    body = decode(raw, _EmbeddingsBody)
    single = isinstance(body.input, str) or isinstance(body.input[0], int)
    inputs: list[Any] = [body.input] if single else list(body.input)
    texts = [" ".join(map(str, item)) if isinstance(item, list) else str(item) for item in inputs]

    def results() -> list[dict[str, Any]]:
        return [{"object": "embedding", "index": k, "embedding": _vector(text)} for k, text in enumerate(texts)]

    return _ask(body.model, texts, _Writer(body.model or model, "data", results))


def parse_rerank(raw: bytearray, model: str) -> Ask:
    body = decode(raw, _RerankBody)
    pairs = [f"{body.query} {document}" for document in body.documents]

    def results() -> list[dict[str, Any]]:
        scores = sorted(((random.Random(pair).random(), k) for k, pair in enumerate(pairs)), reverse=True)
        return [{"index": k, "relevance_score": score} for score, k in scores[: body.top_n]]

    return _ask(body.model, pairs, _Writer(body.model or model, "results", results))


def _ask(model: str | None, texts: list[str], writer: WholeWriter) -> Ask:
    if not all(text.strip() for text in texts):
        raise ApiError(400, "An input cannot be empty.", "input")
    return Ask(model, " ".join(texts).split(), "", 1, False, writer, pooled=True)


def _vector(text: str) -> list[float]:
    source = random.Random(text)
    return [round(source.uniform(-1, 1), 6) for _ in range(_DIMENSIONS)]


@dataclass(frozen=True, slots=True)
class _Writer:
    model: str
    key: str
    results: Callable[[], list[dict[str, Any]]]

    def whole(self, text: str, reason: str, usage: Usage | None) -> bytes:
        body: dict[str, Any] = {"object": "list", "model": self.model, self.key: self.results() if text else []}
        if usage:
            body["usage"] = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
        return encode(body)

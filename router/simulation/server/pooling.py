"""Embeddings, reranking and detokenizing. Their answers depend on the input, but take none of the engine's time."""

import hashlib
import struct
from collections.abc import Callable

import msgspec

from router.simulation.server import bodies, text
from router.simulation.server.refusal import bad_parameter
from router.simulation.server.wire import Json

_DIMENSIONS = 8
ModelOf = Callable[[str | None], str]


class _Embed(msgspec.Struct):
    input: str | list[str]
    model: str | None = None


class _Rerank(msgspec.Struct):
    query: str
    documents: list[str]
    model: str | None = None


class _Detokenize(msgspec.Struct):
    tokens: list[int]


def embedding(words: str) -> list[float]:
    return [byte / 256 for byte in hashlib.shake_128(words.encode()).digest(_DIMENSIONS)]


def embed(data: bytes, model_of: ModelOf) -> Json:
    request = bodies.decode(data, _Embed)
    inputs = [request.input] if isinstance(request.input, str) else request.input
    vectors = [{"index": n, "object": "embedding", "embedding": embedding(each)} for n, each in enumerate(inputs)]
    return {"object": "list", "model": model_of(request.model), "data": vectors, "usage": _usage(inputs)}


def rerank(data: bytes, model_of: ModelOf) -> Json:
    """A document scores by its share of the query's words."""
    request = bodies.decode(data, _Rerank)
    wanted = set(request.query.split())
    scores = [len(wanted & set(document.split())) / max(len(wanted), 1) for document in request.documents]
    results = [
        {"index": index, "document": {"text": request.documents[index]}, "relevance_score": scores[index]}
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])
    ]
    return {"model": model_of(request.model), "results": results, "usage": _usage(request.documents)}


def detokenize(data: bytes) -> Json:
    try:
        return {"prompt": text.decode(text.from_ids(bodies.decode(data, _Detokenize).tokens))}
    except struct.error:
        raise bad_parameter("tokens", "Token ids must be within the vocabulary.") from None


def _usage(inputs: list[str]) -> Json:
    tokens = sum(len(text.encode(each)) for each in inputs) // text.TOKEN_BYTES
    return {"prompt_tokens": tokens, "total_tokens": tokens}

"""Before measuring: what the server is, which fields it takes, and how it counts a prompt."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from tokroof.bench.address import KEY_VARIABLE
from tokroof.bench.client import Client
from tokroof.bench.prompts import MIN_WORDS, Ruler, prompt
from tokroof.bench.record import Identity, Timing
from tokroof.bench.stream import Failure
from tokroof.errors import InputError
from tokroof.units import GIB

# By `owned_by` in /v1/models: the engine, then the page and the key that hold its version.
_ENGINES = {
    "vllm": ("vllm", "/version", "version"),
    "sglang": ("sglang", None, None),
    "tensorrt_llm": ("trtllm", "/version", "version"),
    "llamacpp": ("llamacpp", "/props", "build_info"),
    "library": ("ollama", "/api/version", "version"),
}
_REJECTED = ("http_400", "http_422")
_FIXES = {
    "connection": "Check the URL and that the server is up.",
    "redirect": "Redirects aren't followed; give the final URL.",
    "no_stream": "Check the URL; the API must be OpenAI-compatible, with streaming.",
    **dict.fromkeys(("http_401", "http_403"), f"Put the server's key in {KEY_VARIABLE}."),
    **dict.fromkeys(("http_404", "http_405"), "Check the URL, --model and --endpoint."),
    **dict.fromkeys((*_REJECTED, "http_413"), "Check --input, --output, --model and --endpoint."),
}


def refuse_if_hopeless(client: Client, cause: str | None, detail: object) -> None:
    """Stop on a failure that every request would share. Overload and faults are measured."""
    if cause in _FIXES:
        said = f": {str(detail).rstrip('.')}" if detail else ""
        raise InputError(f"{client.address.api} failed ({cause}{said}). {_FIXES[cause]}")


def _positive(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value < 2**53 else None


async def _listed_models(client: Client, required: bool) -> dict[str, dict[str, Any]]:
    try:
        listed = (await client.data(f"{client.address.api}/models")).get("data")
    except Failure as failure:
        if required and failure.cause not in ("http_404", "http_405"):
            refuse_if_hopeless(client, failure.cause, failure.detail)
        return {}
    entries = listed if isinstance(listed, list) else []
    return {e["id"]: e for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str)}


async def identify(client: Client, model: str | None) -> tuple[str, Identity, list[str]]:
    """The model's name for requests, what the server says of itself, and any warning."""
    quote = client.address.quote
    models = await _listed_models(client, required=not model)
    names = quote(", ".join(models))
    if not model:
        if len(models) != 1:
            found = f"several models ({names})" if models else "no model"
            raise InputError(
                f"{client.address.api}/models lists {found}; check the URL, or name one with "
                "--model.",
                field="model",
            )
        (model,) = models
    entry = models.get(model) or models.get(f"{model}:latest")
    warnings = []
    if models and not entry:  # llama-server answers to any name
        warnings.append(f"The server doesn't list {quote(model)}; it may have run {names}.")
    entry = entry or next(iter(models.values()), {})
    engine, page, key = _ENGINES.get(str(entry.get("owned_by")), (None, None, None))
    facts: dict[Any, Any] = {}
    if page:
        with contextlib.suppress(Failure):
            facts = await client.data(client.address.root + page)
    size = _positive(entry["meta"].get("size")) if isinstance(entry.get("meta"), dict) else None
    identity = Identity(
        model=quote(model),
        engine=engine,
        engine_version=quote(facts[key]) if facts.get(key) else None,
        weights_gib=size / GIB if size else None,
        max_seqs=_positive(facts.get("total_slots")),
    )
    return model, identity, warnings


@dataclass(frozen=True)
class Sender:
    """Sends fresh prompts in the form that this server takes."""

    client: Client
    fields: dict[str, Any]
    ruler: Ruler

    async def send(self, input_tokens: int, output_tokens: int, origin_s: float = 0) -> Timing:
        """One request, as near to these lengths as the server allows."""
        text = prompt(self.ruler.words(input_tokens))
        body = self.fields | {"stream": True, "max_tokens": output_tokens}
        if self.client.address.endpoint == "chat":
            body["messages"] = [{"role": "user", "content": text}]
        else:
            body["prompt"] = text
        return await self.client.generate(body, input_tokens, origin_s)


async def _probe(sender: Sender, tokens: int) -> Timing:
    timing = await sender.send(tokens, 1)
    if timing.failure in (None, "timeout", *_FIXES):
        return timing
    return await sender.send(tokens, 1)  # a busy server gets a second chance


async def prepare(client: Client, model: str, engine: str | None) -> Sender:
    """Find, with a few one-token requests, the fields that the server takes and its `Ruler`."""
    plain: dict[str, Any] = {"model": model, "temperature": 0}
    if engine == "llamacpp":  # or it would reuse the chat template's tokens
        plain["cache_prompt"] = False
    counted = plain | {"stream_options": {"include_usage": True}}
    sizes = 2 * MIN_WORDS, 10 * MIN_WORDS
    for fields in (counted | {"ignore_eos": True}, counted, plain):  # strict APIs refuse extras
        sender = Sender(client, fields, Ruler())
        short = await _probe(sender, sizes[0])
        if short.failure not in _REJECTED:
            break
    refuse_if_hopeless(client, short.failure, short.detail)
    if not short.usage or not (long := await _probe(sender, sizes[1])).usage:
        return sender
    few, many = map(sender.ruler.words, sizes)
    ruler = Ruler.through((few, short.input_tokens), (many, long.input_tokens))
    return replace(sender, ruler=ruler)

"""`vllm bench serve`, and SGLang's client, which descends from it.

Their `backend` is the kind of API that the client spoke, so it says nothing of the engine.
"""

import math
import re
from typing import Any

from tokroof.benchmark.importers.fields import Fields, Findings, offered_load
from tokroof.benchmark.measurements import Point, Stated

# The printed labels, and the JSON keys that they stand for.
_LABELS = {
    "successful requests": "completed",
    "failed requests": "failed",
    "traffic request rate": "request_rate",
    "request rate configured (rps)": "request_rate",
    "burstiness factor": "burstiness",
    "traffic ramp-up strategy": "ramp_up_strategy",
    "maximum request concurrency": "max_concurrency",
    "max request concurrency": "max_concurrency",
    "max reqeuest concurrency": "max_concurrency",  # as some SGLang releases spell it
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "total generated tokens (retokenized)": "total_output_tokens_retokenized",
    "output token throughput (tok/s)": "output_throughput",
    "peak output token throughput (tok/s)": "peak",  # listed so that it isn't taken for the mean
    "mean ttft (ms)": "mean_ttft_ms",
    "median ttft (ms)": "median_ttft_ms",
    "mean tpot (ms)": "mean_tpot_ms",
    "mean e2e latency (ms)": "mean_e2e_latency_ms",
}
_LINE = re.compile(rf"({'|'.join(map(re.escape, _LABELS))}) ?: ?([^\s|\"]+)")
_SETTINGS = ("request_rate", "burstiness", "ramp_up_strategy", "max_concurrency")
_MODEL = re.compile(r"\bmodel='([^']{1,300})'")
_EVEN_BURSTINESS = 100  # gaps then vary by a tenth or less


def read_text(text: str, found: Findings) -> None:
    """Each printed block, with the settings that were printed above it."""
    run = found.at_line({}, 1)
    for number, line in enumerate(text.split("\n"), start=1):
        lower = " ".join(line.lower().split())
        match = _LINE.search(lower) if ":" in lower else None
        key = _LABELS[match[1]] if match else None
        model = _MODEL.search(line) if "namespace(" in lower else None
        # Settings come before a block's figures, so one after them starts the next block.
        again = key == "completed" and key in run.data
        if again or ((model or key in _SETTINGS) and "total_output_tokens" in run.data):
            read_json(run, found)
            run = found.at_line({}, number)
        if model:
            run.data["model_id"] = model[1]
        elif match:
            run.data[key] = match[2]
    if {"completed", "total_output_tokens", "mean_tpot_ms"} & set(run.data):
        read_json(run, found)


def _load(run: Fields, found: Findings, requests: int, in_flight: float | None) -> dict[str, Any]:
    if run.get("ramp_up_strategy"):
        found.warnings.append("A run ramped its rate up, so it has no single load.")
        return {}
    rate = run.number("request_rate", limit=math.inf)
    cap = run.count("max_concurrency")
    if rate == math.inf and not cap:
        return {"batch": requests}
    shape = run.number("burstiness", limit=math.inf) or 1
    arrivals = "poisson" if shape == 1 else "even" if shape >= _EVEN_BURSTINESS else "gamma"
    return offered_load(found, None if rate == math.inf else rate, cap, in_flight, arrivals)


def _setup(run: Fields) -> Stated:
    server = run.at("server_info")  # SGLang's client asks an SGLang server for its arguments
    if not server.get("model_path"):
        return Stated(model=run.text("model_id"))
    kv_dtype = server.text("kv_cache_dtype")
    budget = server.get("chunked_prefill_size")
    gpus = (server.count("tp_size") or 0) * (server.count("pp_size") or 1)
    return Stated(
        model=server.text("model_path"),
        engine="sglang",
        engine_version=server.text("version"),
        gpu_count=gpus if gpus and server.count("dp_size") in (None, 1) else None,
        weights=server.text("quantization"),
        kv_dtype=None if kv_dtype == "auto" else kv_dtype,
        token_budget=None if budget == -1 else server.count("chunked_prefill_size") or None,
        max_seqs=server.count("max_running_requests") or None,
    )


def read_json(run: Fields, found: Findings) -> None:
    """One run. Lengths come from the totals: SGLang's `random_input_len` is twice its mean."""
    sglang = run.get("total_output_tokens_retokenized", "mean_e2e_latency_ms") is not None
    tool = "sglang" if sglang else "vllm"
    if run.count("completed") == 0:
        found.add(tool, None)
        return
    completed = round(run.need("completed", whole=True))
    generated = run.need("total_output_tokens", whole=True)
    outputs = generated / completed
    failed = run.count("failed")
    if failed is None and (sent := run.count("num_prompts")):
        failed = max(sent - completed, 0)
    requests = completed + (failed or 0)
    duration_s = run.positive("duration")
    total_tok_s = run.positive("output_throughput") or (duration_s and generated / duration_s)

    ttft_ms, tpot_ms = run.positive("mean_ttft_ms", "median_ttft_ms"), run.positive("mean_tpot_ms")
    if ttft_ms and not run.get("mean_ttft_ms"):
        found.warnings.append("TTFT is the median: the file has no mean.")
    e2e_ms = run.positive("mean_e2e_latency_ms")
    if not tpot_ms and e2e_ms and ttft_ms and e2e_ms > ttft_ms and outputs > 1:
        tpot_ms = (e2e_ms - ttft_ms) / (outputs - 1)
        found.warnings.append("The file has no TPOT; it is worked out from latency and TTFT.")
    if not (total_tok_s or tpot_ms or ttft_ms):
        raise run.error("it holds no speed; give the tool's whole, unedited result.")
    in_flight = None
    if duration_s and ttft_ms:  # Little's law
        in_flight = completed / duration_s * (ttft_ms + (tpot_ms or 0) * (outputs - 1)) / 1e3
    point = Point(
        input_tokens=run.need("total_input_tokens", whole=True) / completed,
        output_tokens=outputs,
        **_load(run, found, requests, in_flight),
        requests=requests,
        failed=failed,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        total_tok_s=total_tok_s,
        setup=_setup(run),
    )
    found.add(tool, point)

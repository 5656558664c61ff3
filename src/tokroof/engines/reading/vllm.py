"""What vLLM's flags and start-up log say."""

import math
import re

from tokroof.core.specs.setup import DSPARK, EAGLE3, MTP
from tokroof.engines.reading.dialect import (
    Dialect,
    Found,
    check_dspark,
    plain,
    read_draft,
    read_limits,
    read_ranks,
)
from tokroof.engines.reading.log_lines import LogLine
from tokroof.engines.reading.settings import Settings
from tokroof.engines.releases import find_release

_DRAFTS = {r"\w*mtp": MTP, "eagle3": EAGLE3, "dspark": DSPARK, "draft_model|": None}
_CONCURRENCY_ROUNDING = 0.005  # it is logged to two places


class Reader(Dialect):
    name = "vllm"
    LOG_LINES = (
        LogLine("vLLM API server version ", r"(?P<version>\d[\w.]*)", starts="server"),
        LogLine("non-default args: {", r"(?P<chosen>.*)", starts="server"),
        LogLine("args: Namespace(", r"(?P<listed>.*max_model_len.*)", starts="server"),
        LogLine("LLM engine (v", r"(?P<version>\d[\w.]*)[^)]{0,99}\) with config: (?P<listed>.*)"),
        LogLine("Using max model len ", r"(?P<max_context>\d+)", keeps_first=True),
        LogLine("enabled with max_num_batched_tokens=", r"(?P<token_budget>\d+)", keeps_first=True),
        LogLine("KV cache size: ", r"(?P<logged_tokens>[\d,]+) tokens"),
        LogLine("# GPU blocks: ", r"(?P<logged_blocks>\d+)"),
        LogLine(
            "Maximum concurrency for ",
            r"(?P<max_context>[\d,]+) tokens per request: (?P<concurrency>\d{1,9}\.\d+)x",
        ),
    )

    def is_whole_flag(self, flag: str) -> bool:
        return find_release(self.name).has_flag(f"--{plain(flag)}")

    def read(self, settings: Settings, found: Found) -> None:
        read_limits(settings, found)
        options = found.options
        ranks = settings.count("dp") or 1
        read_ranks(found, ranks)
        if settings.switch("expert_parallel"):
            options["ep"] = (options["tp"] or 1) * ranks
        elif ranks > 1:  # every expert is sliced over all the ranks' GPUs
            options["ep"] = 1
        options["eager"] = settings.switch("eager") or None
        options["text_only"] = settings.switch("text_only") or _has_no_media(settings) or None
        if settings.switch("chunked_prefill") is False:
            found.unmodelled.append(f"whole prefills ({settings.given['chunked_prefill'].flag})")
        self._read_draft(settings, found)
        check_dspark(settings, found, self.name)
        self._read_capacity(settings, found)
        limit = settings.given.get("max_context")
        found.fields["needs_full_context"] = limit is None or limit.value == "None"

    def _read_draft(self, settings: Settings, found: Found) -> None:
        if settings.text("speculation"):
            raise settings.wrong("speculation", "valid JSON")
        method, draft = settings.text("draft_method"), settings.text("draft")
        tokens = settings.count("draft_tokens")
        # With no method, vLLM tells it from the draft's checkpoint.
        if not method and (named := re.search(f"{EAGLE3}|{DSPARK}", (draft or "").lower())):
            found.options |= {"draft": named[0], "draft_tokens": tokens}
        elif not method and tokens and draft in (None, settings.text("model")):
            found.options |= {"draft": MTP, "draft_tokens": tokens}
        elif not method and draft == "[ngram]":
            found.unmodelled.append(f"this kind of speculation ({settings.given['draft'].flag})")
        else:
            read_draft(settings, found, _DRAFTS)

    def _read_capacity(self, settings: Settings, found: Found) -> None:
        """Up to 0.20, the logged tokens understate a model with windows or recurrent states."""
        tokens, length = settings.count("logged_tokens"), found.options["max_context"]
        if blocks := settings.count("logged_blocks"):
            tokens = tokens or blocks * (settings.count("block-size") or 16)
        found.fields["kv_capacity_tokens"] = found.options["kv_capacity"] = tokens
        concurrency = float(settings.text("concurrency") or 0)
        if not (concurrency and length):
            return
        if not math.isclose((tokens or 0) / length, concurrency, abs_tol=2 * _CONCURRENCY_ROUNDING):
            found.options["kv_capacity"] = round(concurrency * length)
            found.notes.append(
                f"The cache holds {concurrency:g} requests of {length:,} tokens, by the log's "
                "maximum concurrency, which counts this model's layers better than its tokens do."
            )


def _has_no_media(settings: Settings) -> bool:
    """Whether --limit-mm-per-prompt leaves the towers out, as JSON or as image=0,video=0."""
    limits = [settings.text(key) for key in settings.under("limit-mm-per-prompt")]
    if pairs := settings.text("media_limits"):
        limits += [pair.partition("=")[2] for pair in pairs.split(",")]
    return bool(limits) and all(limit == "0" for limit in limits)

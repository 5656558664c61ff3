"""Reasons to doubt a measurement."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from tokroof.benchmark.options import BenchOptions
from tokroof.benchmark.record import LEAST_PREFIX_HIT, Level, Timing, describe_load
from tokroof.units import plural, show_number

_BUSY_CPU = 0.85
_MAX_LAG_MS = 5
_INSTANT_TPOT_S = 5e-5
_INPUT_TOLERANCE, _OUTPUT_TOLERANCE = 0.1, 0.02  # shares of the lengths asked for


def _about_replies(replies: Sequence[Timing], options: BenchOptions) -> Iterator[str]:
    counted = [reply for reply in replies if reply.usage]
    if len(counted) < len(replies):
        yield (
            f"The server sent no usage for {len(replies) - len(counted):,} of {len(replies):,} "
            "replies, so their input length is a guess and their chunks were counted as tokens. "
            "If a chunk holds several, the real speed is higher."
        )
    inputs = fmean(reply.input_tokens for reply in replies)
    if abs(inputs - options.input_tokens) > max(_INPUT_TOLERANCE * options.input_tokens, 2):
        reason = (
            "its template and tokenizer lengthen them"
            if inputs > options.input_tokens
            else "it may have cut them to its context length"
        )
        yield (
            f"The server counted {inputs:,.0f} tokens in a prompt, not {options.input_tokens:,}: "
            f"{reason}."
        )
    outputs = fmean(reply.output_tokens for reply in replies)
    if abs(outputs - options.output_tokens) > _OUTPUT_TOLERANCE * options.output_tokens:
        yield (
            f"The server ignored the output length: replies averaged {show_number(outputs)} "
            f"{'tokens' if counted else 'chunks'}, not {options.output_tokens:,}. It may not "
            "support ignore_eos, or its context may be full."
        )
    instant = sum(
        (reply.end_s or 0) - (reply.first_s or 0) < _INSTANT_TPOT_S * (reply.output_tokens - 1)
        for reply in replies
    )
    if instant > len(replies) / 2:
        yield (
            "Replies arrived all at once, so TTFT is too high and TPOT too low. Turn off "
            "buffering in any proxy on the way."
        )


def _about_level(level: Level) -> Iterator[str]:
    if level.stopped == "time_limit":
        yield "--time-limit ended the level before all of its requests were sent."
    if level.stopped == "interrupt":
        yield "requests in flight were dropped, so total tok/s is too low."
    elif level.users and level.requests < level.users:
        yield f"only {plural(level.requests, 'request')} ran; raise --requests to reach that load."
    if (level.prefix_hit or 0) >= LEAST_PREFIX_HIT:
        yield (
            f"the prefix cache served {level.prefix_hit:.0%} of the prompt tokens, so TTFT is "
            "low. Try a longer --input or --endpoint completions."
        )
    if level.client_cpu > _BUSY_CPU or level.client_lag_ms > _MAX_LAG_MS:
        yield (
            f"this client may be the bottleneck: it used {level.client_cpu:.0%} of a core and ran "
            f"{show_number(level.client_lag_ms)} ms late. Run it on an idle machine."
        )
    if level.preemptions:
        yield f"the server's KV cache filled, causing {plural(level.preemptions, 'preemption')}."


def doubts(levels: Sequence[Level], options: BenchOptions) -> list[str]:
    """The warnings for a run."""
    by_cause: dict[str | None, list[Timing]] = defaultdict(list)
    for level in levels:
        for timing in level.timings:
            by_cause[timing.failure].append(timing)
    replies = by_cause.pop(None, [])
    warnings = [
        f"{plural(len(failed), 'request')} failed with {cause}, left out of the latencies"
        + (f": {failed[0].detail.rstrip('.')}." if failed[0].detail else ".")
        for cause, failed in by_cause.items()
    ]
    if replies:
        warnings += _about_replies(replies, options)
    for level in levels:
        load = describe_load(level.users, level.rate)
        warnings += (f"At {load}, {doubt}" for doubt in _about_level(level))
    return warnings

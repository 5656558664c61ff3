"""A diagnosis in words."""

import shlex

from tokroof.analysis.diagnosis.judge import Diagnosis
from tokroof.analysis.diagnosis.verdict import CheckedPoint
from tokroof.core.specs.load import Load
from tokroof.core.uncertainty import BASES
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.report.estimate import fix_blocks, hardware, shortfall, software, span
from tokroof.units import plural, show_ms, show_number

_SPEEDS = {"user_tok_s": "tok/s a user", "total_tok_s": "tok/s in total"}
_LABELS = _SPEEDS | {"ttft_ms": "first token"}
_METRIC_OF = {"user_tok_s": "tpot_ms"}
_HEADINGS = {
    "slow": "Slow",
    "normal": "Normal",
    "fast": "Faster than expected",
    "impossible": "Impossible as described",
}


def short_load(load: Load) -> str:
    """`8 users, 512+256`, for a table's cell."""
    who = f"{load.rate:.3g}/s" if load.rate else plural(load.users or 1, "user")
    who = f"batch {load.batch:,}" if load.batch else who
    depth = f" at {load.context_tokens}" if load.context_tokens else ""
    return f"{who}, {load.input_tokens}+{load.output_tokens}{depth}"


def _record(p: CheckedPoint) -> dict[str, object]:
    names = "input_tokens", "output_tokens", "context_tokens", "users", "rate", "batch", "verdict"
    row = {name: getattr(p, name) for name in (*names, "ttft_verdict", "share_of_limit")}
    for metric in ("ttft_ms", "tpot_ms", *_SPEEDS):
        low, high = p.ranges.get(metric, (None, None))
        name = f"expected_{metric}"
        row |= {metric: p.measured.get(metric), name: p.expected.get(metric)}
        row |= {f"{name}_low": low, f"{name}_high": high}
    return row


def _summary(result: Diagnosis) -> str:
    p = result.points[result.point]
    if not (result.speed and result.measured_tok_s):
        return "Only prompts were measured, so this rests on the time to first token."
    words = f"{show_number(result.measured_tok_s)} {_SPEEDS[result.speed]} at {p.load.describe()}."
    if result.expected_tok_s and result.limit_tok_s and result.share_of_limit:
        share = result.share_of_limit
        reached = (
            f"{show_number(share)} times" if share > 1.5 else f"{share:.{int(share < 0.02)}%} of"
        )
        words += (
            f" Expected {show_number(result.expected_tok_s)} (80% range "
            f"{span(p.estimate, result.speed)}). The measured speed is {reached} the hardware's "
            f"limit of {show_number(result.limit_tok_s)}."
        )
    return words


def _points_grid(result: Diagnosis) -> Grid:
    rows = []
    for p in result.points:
        for index, metric in enumerate(name for name in _LABELS if name in p.measured):
            show = show_ms if metric == "ttft_ms" else show_number
            slowness = p.slowness.get(_METRIC_OF.get(metric, metric), 0)
            mark = "slow" if slowness > 1 else "fast" if slowness < -1 else ""
            cells = [_LABELS[metric], show(p.measured[metric]), span(p.estimate, metric), mark]
            rows.append(["" if index else short_load(p.load), *cells])
    return Grid(["Load, in+out", "", "Measured", "Expected", ""], rows, "llrrl")


def _cause_blocks(result: Diagnosis) -> list[Block]:
    blocks: list[Block] = [Text("Likely causes", "heading")]
    if not any(cause.explains for cause in result.causes):
        blocks.append(
            Text(
                "No one fault reproduces these figures: there may be two, or the server may "
                "differ from its description. The nearest:"
            )
        )
    for number, cause in enumerate(result.causes, start=1):
        detail = f" ({cause.detail})" if cause.detail else ""
        gives = f" would give {show_number(cause.tok_s)} tok/s" if cause.tok_s else ""
        blocks.append(Text(f"{number}. {cause.title}{detail}{gives}. {cause.check}"))
    if result.fits and len(result.points) == 1 and result.causes and result.causes[0].weight < 0.8:
        blocks.append(
            Text(
                "One load can't tell these apart. For more: tokroof bench URL --users 1,8,32 "
                "--out run.json, then --results run.json."
            )
        )
    return blocks


def _change_blocks(result: Diagnosis) -> list[Block]:
    if not result.changes:
        return [Text("No change of format, cache, limits or GPU count would gain 5% here.")]
    rows = [
        [c.change, shlex.join(c.args), f"+{c.gain - 1:.0%}", show_number(c.tok_s), c.costs or ""]
        for c in result.changes
    ]
    return [Grid(["What would help most", "Flags", "Gain", "tok/s", "Costs"], rows, "llrrl")]


def _too_fast_blocks(result: Diagnosis) -> list[Block]:
    e, blocks = result.estimate, []
    if result.plausible_users:
        users = result.plausible_users
        blocks.append(f"It would be an ordinary total for about {users:,} users: --users {users}.")
    blocks.append(
        "Speculative decoding (--draft) or prefix caching (--prefix-hit) can pass the limit. So "
        f"can weights smaller than {e.weights} (--weights), a smaller cache type (--kv-dtype) or "
        "more GPUs (--gpu-count)."
        if result.verdict == "impossible"
        else "Check for smaller weights (--weights), speculative decoding (--draft) and prefix "
        "caching (--prefix-hit). If there are none, tokroof calibrate will learn this speed."
    )
    return [Text(words) for words in blocks]


def diagnose_document(result: Diagnosis) -> Document:
    """The answer of `diagnose`."""
    e = result.estimate
    blocks: list[Block] = [Text(software(e)), Text(_HEADINGS[result.verdict], "heading")]
    if not result.fits:
        blocks.append(Text(f"It doesn't fit as described: {shortfall(e)}"))
    blocks.append(Text(_summary(result)))
    if result.speed and result.ttft_verdict:
        why = " Look for a queue, a proxy or a slow network." * (
            result.ttft_verdict == "slow" and result.verdict != "slow"
        )
        blocks.append(
            Text(f"The time to first token, judged apart, is {result.ttft_verdict}.{why}")
        )
    if len(result.points) > 1 or "ttft_ms" in result.points[0].measured:
        blocks.append(_points_grid(result))
    if result.verdict == "slow":
        blocks += _cause_blocks(result)
    elif result.verdict == "normal":
        blocks += _change_blocks(result) if result.speed else []
    elif result.fits:
        blocks += _too_fast_blocks(result)
    if not result.fits:
        blocks += fix_blocks(e)
    basis = result.points[result.point].estimate.basis
    notes = [*([f"The expected range's basis: {BASES[basis]}."] if basis else []), *result.notes]
    blocks += footnotes(notes, result.warnings)
    return Document(f"{e.model} on {hardware(e)}", blocks, [_record(p) for p in result.points])

"""A diagnosis in words."""

import dataclasses
import shlex
from typing import NamedTuple

from tokroof.analysis.diagnosis.causes import ADAPTERS, Cause
from tokroof.analysis.diagnosis.judge import Diagnosis
from tokroof.analysis.diagnosis.verdict import CheckedPoint
from tokroof.core.remarks import remark
from tokroof.core.specs.load import Load
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.report.estimate import fix_blocks
from tokroof.report.phrases import basis_words, hardware, shortfall, software, span
from tokroof.report.production import headroom_blocks, health_blocks
from tokroof.units import show_ms, show_number

_SPEEDS = {"user_tok_s": "tok/s a user", "total_tok_s": "tok/s in total"}
_LABELS = _SPEEDS | {"ttft_ms": "first token"}
_COMPARED = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "total_tok_s": "tok/s in total"}
_UNCHANGED = 0.005
_METRIC_OF = {"user_tok_s": "tpot_ms"}
_HEADINGS = {
    "slow": "Slow",
    "normal": "Normal",
    "fast": "Faster than expected",
    "impossible": "Impossible as described",
}
_GREAT_GAIN = 2  # a change that costs nothing and gains this much goes in the headline
_CLEAR_CAUSE = 0.8  # a cause of this weight stands out from the others


class LoadWords(NamedTuple):
    """A load in three short pieces."""

    who: str  # "8 users"
    lengths: str  # "512+256"
    cached: str  # "at 4096", or nothing


def load_words(load: Load) -> LoadWords:
    """The pieces that a table's cell and a chart's axis are made of."""
    if load.batch:
        who = f"batch {load.batch:,}"
    else:
        who = f"{load.rate:.3g}/s" if load.rate else load.describe_senders()
    cached = f"at {load.context_tokens}" if load.context_tokens else ""
    return LoadWords(who, f"{load.input_tokens}+{load.output_tokens}", cached)


def short_load(load: Load) -> str:
    """`8 users, 512+256`, for a table's cell."""
    who, lengths, cached = load_words(load)
    return f"{who}, {lengths} {cached}".rstrip()


def _record(point: CheckedPoint) -> dict[str, object]:
    names = "input_tokens", "output_tokens", "context_tokens", "users", "rate", "batch", "verdict"
    row = {name: getattr(point, name) for name in (*names, "ttft_verdict", "share_of_limit")}
    for metric in ("ttft_ms", "tpot_ms", *_SPEEDS):
        low, high = point.ranges.get(metric, (None, None))
        name = f"expected_{metric}"
        row |= {metric: point.measured.get(metric), name: point.expected.get(metric)}
        row |= {f"{name}_low": low, f"{name}_high": high}
    return row | {"people": point.people}


def _share_of(share: float) -> str:
    """`68% of`, `0.4% of` or `3.10 times`."""
    if share > 1.5:
        return f"{show_number(share)} times"
    return f"{share:.1%} of" if share < 0.02 else f"{share:.0%} of"


def _expected(point: CheckedPoint, metric: str) -> str:
    """The point's range, which is wider than its estimate's where the load is in doubt."""
    return span(dataclasses.replace(point.estimate, ranges=point.ranges), metric)


def headline(result: Diagnosis) -> str:
    """The verdict, with whatever else a reader must not miss."""
    if result.verdict == "invalid":
        return "Not a valid run"
    words, point = _HEADINGS[result.speed_verdict], result.points[result.point]
    is_fine = result.speed_verdict in ("normal", "fast")
    troubles = [finding.title[0].lower() + finding.title[1:] for finding in result.findings]
    if result.spilled:
        troubles.append("part of the model is off the GPU")
    if result.speed and result.ttft_verdict == "slow" and is_fine:
        troubles.append("slow to the first token")
    if result.verdict != result.speed_verdict:  # it is overloaded
        words = f"Slow: {_and(troubles)}, though its decode speed is {words.lower()}"
    elif troubles:
        words += f"{' decode speed, but' if is_fine else ':'} {_and(troubles)}"
    elif result.changes and (best := result.changes[0]).gain >= _GREAT_GAIN and not best.costs:
        words += f" for this set-up, but {best.change} would be {best.gain:.1f} times as fast"
    elif is_fine and point.estimate.deployment.host:
        words += " for a model that is partly on the CPU"
    elif result.speed_verdict == "slow" and point.slowness.get("total_tok_s", 0) < -1:
        words += " for each user, but faster than expected in total"
    if result.other_reading:
        words += ", unless it was measured in another way"
    continued = words[0].lower() + words[1:]
    if result.regressed:
        return f"Regressed from the baseline. Against the prediction: {continued}"
    if result.conflicts:
        return f"Uncertain, since the results are of another set-up. As described here: {continued}"
    return words


def _and(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _summary(result: Diagnosis) -> str:
    point = result.points[result.point]
    if not (result.speed and result.measured_tok_s):
        return "Only prompts were measured, so the verdict is on the time to first token."
    measured = f"{show_number(result.measured_tok_s)} {_SPEEDS[result.speed]}"
    words = f"Measured {measured} ({point.load.describe()})."
    if not (result.expected_tok_s and result.expected_range and result.share_of_limit):
        return words
    words += (
        f" Expected {show_number(result.expected_tok_s)} (80% range "
        f"{_expected(point, result.speed)}){' if the GPU held it all' * result.spilled}."
    )
    low, high = result.expected_range
    if result.speed_verdict == "normal" and not low <= result.measured_tok_s <= high:
        side = "slow" if result.measured_tok_s < low else "fast"
        words += f" It is too near that range to be called {side}."
    limit = f"{show_number(result.limit_tok_s or 0)} tok/s"
    if result.share_of_limit > 1 and point.verdict != "impossible":
        return f"{words} It is past {limit}, the hardware's limit if the set-up is as described."
    share = _share_of(result.share_of_limit)
    return f"{words} The measured speed is {share} the hardware's limit of {limit}."


def _points_grid(result: Diagnosis) -> Grid:
    rows = []
    for point in result.points:
        for index, metric in enumerate(name for name in _LABELS if name in point.measured):
            show = show_ms if metric == "ttft_ms" else show_number
            slowness = point.slowness.get(_METRIC_OF.get(metric, metric), 0)
            mark = "slow" if slowness > 1 else "fast" if slowness < -1 else ""
            cells = [
                _LABELS[metric],
                show(point.measured[metric]),
                _expected(point, metric),
                mark,
            ]
            rows.append(["" if index else short_load(point.load), *cells])
    return Grid(["Load, in+out", "", "Measured", "Expected", ""], rows, "llrrl")


def _cause_words(cause: Cause) -> str:
    detail = f" ({cause.detail})" if cause.detail else ""
    gives = f" would give {show_number(cause.tok_s)} tok/s" if cause.tok_s else ""
    return f"{cause.title}{detail}{gives if cause.modelled else ': not modelled'}. {cause.check}"


def _cause_blocks(result: Diagnosis) -> list[Block]:
    blocks: list[Block] = [Text("Likely causes", "heading")]
    if not result.causes:
        return [Text("No fault that tokroof can try explains any of the gap.")]
    ranked = [cause for cause in result.causes if cause.name != ADAPTERS]
    adapters = [Text(_cause_words(cause)) for cause in result.causes if cause.name == ADAPTERS]
    is_clear = result.causes[0].weight >= _CLEAR_CAUSE
    blocks += [] if is_clear else adapters  # they can't be ranked, and are the quickest to rule out
    if ranked and not (result.spilled or any(cause.explains for cause in ranked)):
        blocks.append(
            Text(
                "No one fault reproduces these figures: there may be two, or the server may "
                "differ from its description. The nearest:"
            )
        )
    for number, cause in enumerate(ranked, start=1):
        blocks.append(Text(f"{number}. {_cause_words(cause)}"))
    blocks += adapters if is_clear else []
    if result.spilled and ranked[0].modelled and not ranked[0].explains:
        template = (
            "That isn't the measured speed. It depends on the context ({max_context}), the format "
            "({weights}) and the RAM ({ram_type}); set any that is wrong."
        )
        blocks.append(Text(remark(template)))
    if result.fits and len(result.points) == 1 and not (result.activity or is_clear):
        advice = remark(
            "One load can't tell these apart. Measure more with tokroof bench URL --users "
            "1,8,32 --out run.json, then give {results} run.json."
        )
        blocks.append(Text(advice))
    return blocks


def _change_blocks(result: Diagnosis) -> list[Block]:
    if not result.changes:
        return [Text("No change of format, cache, limits or GPU count would gain 5% here.")]
    rows = [
        [
            change.change,
            ", ".join(
                filter(None, (shlex.join(change.args), *map("drop {}".format, change.dropped)))
            ),
            f"+{change.gain - 1:.0%}",
            show_number(change.tok_s),
            change.costs or "",
        ]
        for change in result.changes
    ]
    return [Grid(["What would help most", "Flags", "Gain", "tok/s", "Costs"], rows, "llrrl")]


def _too_fast_blocks(result: Diagnosis) -> list[Block]:
    lines = []
    if count := result.plausible_users:
        ordinary = "It would be an ordinary total for about {count:,} users: {users} {count}."
        lines.append(remark(ordinary, count=count))
    speculation = result.estimate.deployment.speculation
    if speculation and speculation.is_guessed and result.verdict != "impossible":
        advice = remark(
            "The draft's accept length was a guess, and repetitive or random prompts raise it. "
            "Set {accept_length} to what the server logs."
        )
    elif result.verdict == "impossible":
        advice = remark(
            "Speculative decoding ({draft}) or prefix caching ({prefix_hit}) can pass the limit. "
            "So can weights smaller than {format} ({weights}), a smaller cache type ({kv_dtype}) "
            "or more GPUs ({gpu_count}).",
            format=result.estimate.weights,
        )
    else:
        advice = remark(
            "Check for smaller weights ({weights}), speculative decoding ({draft}) and prefix "
            "caching ({prefix_hit}). If there are none, tokroof calibrate will learn this speed."
        )
    return [Text(line) for line in (*lines, advice)]


def _baseline_blocks(result: Diagnosis) -> list[Block]:
    rows = []
    for figure in result.baseline:
        show = show_ms if figure.metric.endswith("_ms") else show_number
        change = f"{abs(figure.worse_by):.0%} {'worse' if figure.worse_by > 0 else 'better'}"
        rows.append(
            [
                short_load(figure.load),
                _COMPARED[figure.metric],
                show(figure.before),
                show(figure.after),
                change if abs(figure.worse_by) >= _UNCHANGED else "the same",
                "regressed" * figure.regressed,
            ]
        )
    said = "Some figures are" if result.regressed else "Nothing is"
    return [
        Text(f"{said} worse than the baseline by over {100 * (result.tolerance or 0):.3g}%."),
        Grid(["Load, in+out", "", "Baseline", "Now", "Change", ""], rows, "llrrrl"),
    ]


def _verdict_blocks(result: Diagnosis) -> list[Block]:
    blocks: list[Block] = []
    if not result.fits:
        blocks.append(Text(f"It doesn't fit as described. {shortfall(result.estimate)}"))
    blocks += _baseline_blocks(result) if result.baseline else []
    blocks += health_blocks(result) if result.activity else []
    blocks.append(Text(_summary(result)))
    if result.speed and result.ttft_verdict:
        line = f"Taken alone, the time to first token is {result.ttft_verdict}."
        if result.ttft_verdict == "slow" and result.verdict != "slow" and not result.activity:
            line += " Look for a queue, a proxy or a slow network."
        blocks.append(Text(line))
        blocks += (Text(f"Or: {_cause_words(cause)}") for cause in result.ttft_causes)
    if name := result.plausible_weights:
        template = "If the weights were quantised, it would be normal with {weights} {name}."
        blocks.append(Text(remark(template, name=name)))
    if len(result.points) > 1 or "ttft_ms" in result.points[0].measured:
        blocks.append(_points_grid(result))
    blocks += headroom_blocks(result)
    if result.speed_verdict == "slow":
        blocks += _cause_blocks(result)
    elif result.speed_verdict == "normal":
        blocks += _change_blocks(result) if result.speed else []
    elif result.fits:
        blocks += _too_fast_blocks(result)
    return blocks if result.fits else blocks + fix_blocks(result.estimate)


def diagnose_document(result: Diagnosis) -> Document:
    """The answer of `diagnose`."""
    estimate = result.estimate
    doubts = [*filter(None, [result.other_reading]), *result.conflicts]
    blocks: list[Block] = [
        Text(software(estimate if result.spilled else result.points[result.point].estimate)),
        Text(headline(result), "heading"),
        *(Text(doubt, "warning") for doubt in doubts),
    ]
    if result.invalid:
        why = result.invalid[0].upper() + result.invalid[1:]
        blocks.append(Text(f"{why}. Its speeds say nothing of the server, so measure it again."))
    else:
        blocks += _verdict_blocks(result)
        basis = result.points[result.point].estimate.basis
        notes = [f"The expected range is based on {basis_words(basis)}."] if basis else []
        warnings = [warning for warning in result.warnings if warning not in doubts]
        blocks += footnotes([*notes, *result.notes], warnings)
    return Document(
        f"{estimate.model} on {hardware(estimate)}",
        blocks,
        [_record(point) for point in result.points],
    )

"""The models that fit a machine, in words."""

from collections import Counter
from collections.abc import Sequence

from tokroof.analysis.fits import SYSTEM_BYTES, Fit, Fits
from tokroof.engines.launch import launch
from tokroof.errors import UnsupportedError
from tokroof.report.document import Block, Document, Grid, Text, footnotes, stacked_rows
from tokroof.report.estimate import has_narrow_cache
from tokroof.units import GIB, plural, show_bytes, show_ms, show_number

SHOWN = 10
_CSV_COLUMNS = (
    "model",
    "parameters",
    "active_parameters",
    "engine",
    "weights",
    "kv_dtype",
    "weight_bytes",
    "max_context",
    "user_tok_s",
    "prompt_s",
    "usable",
    "like",
)


def _tokens(count: int) -> str:
    return f"{count // 1024:,}k" if count >= 1024 else str(count)


def _billions(parameters: int) -> str:
    billions = parameters / 1e9
    return f"{billions:.1f}" if billions < 9.95 else f"{billions:.0f}"


def _size(fit: Fit) -> str:
    """`35/3.5B` for a model with experts: all its parameters, and those that a token uses."""
    sizes = dict.fromkeys((fit.parameters, fit.active_parameters))
    return "/".join(map(_billions, sizes)) + "B"


def _model_rows(fit: Fit, alike: int) -> list[Sequence[str]]:
    return stacked_rows(
        [fit.model, f"  and {alike} of its size" if alike else ""],
        [_size(fit)],
        [fit.weights, f"{fit.kv_dtype} KV" if has_narrow_cache(fit.estimate) else ""],
        [show_number(fit.weight_bytes / GIB)],
        [show_number(fit.user_tok_s)],
        [show_ms(fit.prompt_s * 1e3)],
        [_tokens(fit.max_context)],
    )


def _headline(words: str, fit: Fit) -> Text:
    low, high = map(show_number, fit.user_tok_s_range)
    cache = f" with a {fit.kv_dtype} cache" if has_narrow_cache(fit.estimate) else ""
    return Text(
        f"{words}: {fit.model} in {fit.weights}{cache}, {show_number(fit.user_tok_s)} tok/s "
        f"({low} to {high})."
    )


def _answer(result: Fits) -> list[Block]:
    usable = [fit for fit in result.models if fit.usable]
    speed = f"{result.usable_tok_s:g} tok/s"
    if not usable:
        fastest = max(result.models, key=lambda fit: fit.user_tok_s)
        return [_headline(f"None reaches {speed}. The fastest", fastest)]
    blocks: list[Block] = [_headline(f"Largest at {speed} or more", usable[0])]
    dense = next((fit for fit in usable if fit.active_parameters == fit.parameters), usable[0])
    if dense is not usable[0]:
        blocks.append(_headline("Largest without experts", dense))
    if offloaded := result.offloaded:
        flags = f"--cpu-experts {offloaded.estimate.deployment.setup.cpu_experts}"
        blocks.append(_headline(f"Largest with experts on the CPU ({flags})", offloaded))
    return blocks


def _left_out(result: Fits, shown: list[Fit]) -> str:
    slow = [fit for fit in result.models if not fit.usable and fit not in shown]
    others = len(result.models) - len(shown) - len(slow)
    largest = ""
    if slow:
        largest = f" (the largest is {slow[0].model}, at {show_number(slow[0].user_tok_s)} tok/s)"
    counts = {
        "smaller or near-identical": others,
        f"too slow{largest}": len(slow),
        "too large": len(result.too_large),
        "made for a shorter context": len(result.too_short),
    }
    words = "; ".join(f"{count} {why}" for why, count in counts.items() if count)
    if not words:
        return ""
    hint = " --all lists all that fit." if others or slow else ""
    return f"Not listed: {words}.{hint}"


def _offloading(fit: Fit) -> str:
    host = fit.estimate.deployment.host
    return (
        "Offloading is a guess that no measurement has checked. It assumes a "
        f"{host.name if host else 'CPU'} with {show_bytes(SYSTEM_BYTES)} of free memory; "
        "for another CPU, see tokroof estimate --host."
    )


def _start(fit: Fit) -> list[Block]:
    try:
        started = launch(fit.estimate)
    except UnsupportedError:
        return []
    words = Text(f"Start {fit.model} with:")
    return [words, Text(started.command, "code"), *map(Text, started.notes)]


def fits_document(result: Fits, *, show_all: bool = False) -> Document:
    """The answer of `fits`."""
    name = f"{result.gpu_count} x {result.gpu_name}" if result.gpu_count > 1 else result.gpu_name
    memory = "" if "GB" in name else f", {result.memory_gb:g} GB"
    title = f"{name}{memory}: one user, {plural(result.context_tokens, 'token')} of context"
    if not result.models:
        none = Text("No built-in model fits; try a shorter --context.")
        return Document(title, [none, *footnotes([_left_out(result, []), *result.notes], ())])
    distinct = [fit for fit in result.models if not fit.like and (fit.usable or not result.largest)]
    shown = list(result.models) if show_all else distinct[:SHOWN]
    alike = Counter(fit.like for fit in result.models)
    rows = [row for fit in shown for row in _model_rows(fit, 0 if show_all else alike[fit.model])]
    header = ["Model", "Size", "Format", "GiB", "tok/s", "TTFT", "Max len"]
    has_experts = any(fit.active_parameters != fit.parameters for fit in shown)
    notes = [
        f"Each runs on {shown[0].estimate.deployment.engine.title} in the widest format that fits "
        "and is fast enough, down to 4 bits. The speed and the time to first token (TTFT) are for "
        "a full context. Max len is the longest context that fits.",
        "Where a model has two sizes, the second is what one token uses." if has_experts else "",
        _left_out(result, shown),
        _offloading(result.offloaded) if result.offloaded else "",
        *result.notes,
    ]
    blocks = [
        *_answer(result),
        Grid(header, rows, "lrl"),
        *_start(shown[0]),
        *footnotes([note for note in notes if note], ()),
    ]
    records = [{key: getattr(fit, key) for key in _CSV_COLUMNS} for fit in result.models]
    return Document(title, blocks, records)

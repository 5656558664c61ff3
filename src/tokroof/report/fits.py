"""The models that fit a machine, in words."""

from collections import Counter

from tokroof.analysis.fits import SYSTEM_BYTES, Fit, Fits
from tokroof.engines.launch import launch
from tokroof.errors import UnsupportedError
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.units import plural, show_bytes, show_ms, show_number

SHOWN = 10
_RECORD = (
    "model", "parameters", "active_parameters", "engine", "weights", "kv_dtype", "weight_bytes",
    "max_context", "user_tok_s", "prompt_s", "usable", "like",
)  # fmt: skip


def _tokens(count: int) -> str:
    return f"{count // 1024:,}k" if count >= 1024 else str(count)


def _size(fit: Fit) -> str:
    sizes = dict.fromkeys((fit.parameters, fit.active_parameters))
    return "/".join(f"{size / 1e9:.{int(size < 9.95e9)}f}" for size in sizes) + "B"


def _format(fit: Fit) -> str:
    return fit.weights + "*" * (fit.estimate.deployment.cache.element_bytes < 2)


def _headline(words: str, fit: Fit) -> Text:
    low, high = map(show_number, fit.user_tok_s_range)
    cache = f" with a {fit.kv_dtype} cache" if _format(fit).endswith("*") else ""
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
    if more := result.offloaded:
        d = more.estimate.deployment
        flags = f"--cpu-experts {d.setup.cpu_experts}"
        blocks.append(
            _headline(
                f"Largest with experts on the CPU ({flags}; no measurement has checked it)", more
            )
        )
    return blocks


def _left_out(result: Fits, shown: list[Fit]) -> str:
    slow = [fit for fit in result.models if not fit.usable and fit not in shown]
    others = len(result.models) - len(shown) - len(slow)
    largest = (
        slow and f" (the largest is {slow[0].model}, at {show_number(slow[0].user_tok_s)} tok/s)"
    )
    counts = {
        "smaller or near-identical": others,
        f"too slow{largest}": len(slow),
        "too large": len(result.too_large),
        "made for a shorter context": len(result.too_short),
    }
    words = "; ".join(f"{count} {why}" for why, count in counts.items() if count)
    return words and f"Not listed: {words}.{' --all lists all that fit.' * bool(others or slow)}"


def _offloading(fit: Fit) -> str:
    host = fit.estimate.deployment.host
    return (
        f"Offloading is a guess: a {host.name if host else 'CPU'} with "
        f"{show_bytes(SYSTEM_BYTES)} of free memory; see tokroof estimate --host."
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
    rows = [
        [
            fit.model + (f" +{alike[fit.model]}" if alike[fit.model] and not show_all else ""),
            _size(fit),
            _format(fit),
            show_bytes(fit.weight_bytes),
            show_number(fit.user_tok_s),
            show_ms(fit.prompt_s * 1e3),
            _tokens(fit.max_context),
        ]
        for fit in shown
    ]
    header = ["Model", "Size", "Format", "Weights", "tok/s", "Prompt", "Up to"]
    first = shown[0].estimate
    notes = [
        f"Each runs on {first.deployment.engine.title} in the widest format, of 4 bits or more, "
        "that fits and is fast enough. tok/s: with the context full. Prompt: the wait to read one "
        "that fills it. Up to: the longest context that fits."
        + " Size: in all/active." * any("/" in row[1] for row in rows)
        + " +N: more of about that size." * any(" +" in row[0] for row in rows)
        + " * An 8-bit cache." * any(row[2].endswith("*") for row in rows),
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
    records = [{key: getattr(fit, key) for key in _RECORD} for fit in result.models]
    return Document(title, blocks, records)

"""llama-bench in its four formats, and llama-batched-bench's table."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tokroof.benchmark.importers.fields import Fields, Findings
from tokroof.benchmark.measurements import Point, Stated
from tokroof.inputs.tables import column_key
from tokroof.units import GIB, MIB

# Markdown's short column titles, as `column_key` gives them, and the JSON keys they stand for.
_TITLES = {
    "model": "model_type",
    "backend": "backends",
    "ngl": "n_gpu_layers",
    "fa": "flash_attn",
    "nubatch": "n_ubatch",
    "nbatch": "n_batch",
    "typek": "type_k",
    "typev": "type_v",
    "threads": "n_threads",
    "sm": "split_mode",
    "nkvo": "no_kv_offload",
    "ncpumoe": "n_cpu_moe",
    "ot": "tensor_buft_overrides",
    "dev": "devices",
    "maingpu": "main_gpu",
    "mmap": "use_mmap",
    "dio": "use_direct_io",
}
_OTHER_FLAGS = (
    "n_batch",
    "n_threads",
    "type_v",
    "split_mode",
    "tensor_split",
    "devices",
    "main_gpu",
    "n_cpu_moe",
    "no_kv_offload",
    "tensor_buft_overrides",
    "use_mmap",
    "use_direct_io",
    "no_op_offload",
    "no_host",
    "poll",
    "cpu_mask",
)
_COUNTS = ("n_prompt", "n_gen", "n_depth", "model_size", "model_n_params", "n_ubatch")
_TEST = re.compile(r"(?:pp(\d+))?\+?(?:tg(\d+))?(?:@d(\d+))?")
_SIZE = re.compile(r"([\d.,]+) ?(gib|mib|b|m)")
_SCALES = {"gib": GIB, "mib": MIB, "b": 1e9, "m": 1e6}
_WEIGHTS = re.compile(
    r"\b((?:[it]?q\d|mxfp|nvfp|bf16|f16|f32)\w*)(?: - (small|medium|large)| (mix))?"
)
_DEVICE = re.compile(r"\bDevice (\d{1,3}): ([^,]{1,100}),|ggml_vulkan: (\d{1,3}) = ([^(|]{1,100})")
_BUILD = re.compile(r"\bbuild: \w{1,40} \((\d{1,9})\)")


def _type_name(name: str | None) -> str | None:
    return name and {"f16": "fp16", "f32": "fp32"}.get(name.lower(), name.lower())


def _weights(label: str) -> str | None:
    """`llama 8B Q4_K - Medium` is q4_k_m."""
    if not (match := _WEIGHTS.search(label.lower())):
        return None
    if match[3]:
        return "iq3_m"  # labelled `IQ3_S mix`
    graded = match[2] and (match[1], match[2]) != ("q2_k", "medium")
    return f"{match[1]}_{match[2][0]}" if graded else _type_name(match[1])


def _setup(row: Fields) -> Stated:
    label = row.text("model_type") or ""
    # -1 leaves the number of layers to llama.cpp.
    layers = None if row.text("n_gpu_layers") == "-1" else row.count("n_gpu_layers")
    listed = (row.text("backends") or "").lower().replace("mtl", "metal").split(",")
    backend = next((name for name in listed if name not in ("blas", "rpc")), "cpu")
    gpus = [name.strip() for name in (row.text("gpu_info") or "").split(",") if name.strip()]
    if layers == 0 or backend == "cpu":
        backend, gpus = "cpu", []
    if len(gpus) > 1 and (
        row.text("split_mode") == "none" or row.text("devices") not in (None, "auto")
    ):
        count = None  # it lists the machine's GPUs, not those in use
    else:
        count = len(gpus) or None
    build, size = row.count("build_number") or 0, row.positive("model_size")
    flash = (row.text("flash_attn") or "").lower().removesuffix(".0")
    flags = " ".join(f"{key}={value}" for key in _OTHER_FLAGS if (value := row.text(key)))
    return Stated(
        model=re.split(r"[/\\]", row.text("model_filename") or label)[-1] or None,
        parameters=row.positive("model_n_params"),
        engine="llamacpp",
        engine_version=f"b{build}" if build > 1 else None,  # 0 or 1 if built outside git
        gpu=", ".join(dict.fromkeys(gpus)) or None,
        gpu_count=count,
        weights=_weights(label),
        weights_gib=size and size / GIB,
        kv_dtype=_type_name(row.text("type_k")),
        backend=backend or None,
        flash_attention={"1": True, "true": True, "0": False, "false": False}.get(flash),
        token_budget=row.count("n_ubatch") or None,
        gpu_layers=layers,
        flags=flags.replace("=True", "=1").replace("=False", "=0") or None,
    )


def read_json(row: Fields, found: Findings) -> None:
    """One test. `avg_ts` counts prompt and generated tokens, so a test of both has no TPOT."""
    prompt, generated = row.count("n_prompt") or 0, row.count("n_gen") or 0
    if not prompt and not generated:
        raise row.error("it has neither n_prompt nor n_gen; give llama-bench's unedited output.")
    seconds = (prompt + generated) / row.need("avg_ts")
    point = Point(
        input_tokens=prompt or 1,
        output_tokens=generated or 1,
        context_tokens=row.count("n_depth") or 0,
        batch=1,
        ttft_ms=None if generated else 1e3 * seconds,
        tpot_ms=None if prompt else 1e3 * seconds / generated,
        total_tok_s=generated / seconds or None,
        setup=_setup(row),
    )
    found.add("llama-bench", point)


def _read_batched(row: Fields, found: Findings) -> None:
    prompt, generated, batch = (round(row.need(key, whole=True)) for key in ("pp", "tg", "b"))
    if row.count("nkv") not in (None, batch * (prompt + generated)):
        raise row.error("its prompt is shared (-pps), which isn't modelled; run it without.")
    prefill_s, step_s = batch * prompt / row.need("sppts"), batch / row.need("stgts")
    point = Point(
        input_tokens=prompt,
        output_tokens=generated,
        batch=batch,
        ttft_ms=1e3 * prefill_s,
        tpot_ms=1e3 * step_s,
        total_tok_s=batch * generated / (prefill_s + generated * step_s),
        setup=Stated(engine="llamacpp"),
    )
    found.add("llama-batched-bench", point)


def _as_json(row: Fields) -> Fields:
    """A Markdown row under the JSON's keys."""
    data = {_TITLES.get(title, title): cell for title, cell in row.data.items()}
    test = _TEST.fullmatch("".join(data["test"].lower().split()))
    if not test:
        raise row.error(f"the test is {data['test'][:40]!r}; it should look like pp512 or tg128.")
    data["n_prompt"], data["n_gen"], data["n_depth"] = test.groups()
    data["avg_ts"] = re.split(r"[^\d.,]", data.get("ts", ""))[0]
    for title, key in (("size", "model_size"), ("params", "model_n_params")):
        if size := _SIZE.fullmatch(data.get(title, "").lower()):
            data[key] = Fields({title: size[1]}, row.where).need(title) * _SCALES[size[2]]
    return Fields(data, row.where)


def _may_be_titles(line: str) -> bool:
    return "t/s" in line and ("test" in line or "tg" in line)


def _is_row(cells: list[str], titles: list[str]) -> bool:
    """Logs and other tables have bars too."""
    if "test" in titles:
        return any(re.match(r"(pp|tg) ?\d", cell, re.I) for cell in cells if cell)
    return sum(cell.isdecimal() for cell in cells) >= 3


def _markdown_rows(text: str, found: Findings) -> Iterator[Fields]:
    """Rows by title, with the GPUs logged above them. After a table, its `build_number` alone."""
    titles: list[str] = []
    gpus: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        *cells, after = map(str.strip, line.split("|"))
        keys = [column_key(cell) for cell in cells] if _may_be_titles(line.lower()) else []
        if {"model", "test", "ts"} <= set(keys) or {"pp", "tg", "b", "stgts"} <= set(keys):
            titles = keys[keys.index("model" if "model" in keys else "pp") :]
            if titles.count("ts") > 1:  # the tensor split's title is also `ts`
                titles[titles.index("ts")] = "tensor_split"
        elif device := _DEVICE.search(line):
            index, name = filter(None, device.groups())
            gpus = (gpus if int(index) else {}) | {index: name}
        elif build := _BUILD.search(line):
            yield found.at_line({"build_number": build[1]}, number)
            gpus = {}
        elif titles and cells and _is_row([*cells, after], titles):
            # Counted from the right, since a log's prefix may hold a bar of its own.
            row = found.at_line(dict(zip(titles[::-1], cells[::-1], strict=False)), number)
            if len(cells) < len(titles) or not (row.data[titles[0]] and row.data[titles[-1]]):
                raise row.error("the row is cut or wrapped; paste each row on one line.")
            row.data["gpu_info"] = ", ".join(gpus.values())
            yield row


def read_text(text: str, found: Findings) -> None:
    """Markdown tables and CSV."""
    unversioned = len(found.points)
    for row in _markdown_rows(text, found):
        if "test" in row.data:
            read_json(_as_json(row), found)
        elif "pp" in row.data:
            _read_batched(row, found)
        elif unversioned < len(found.points):
            if version := _setup(row).engine_version:
                found.points[unversioned:] = (
                    replace(point, setup=replace(point.setup, engine_version=version))
                    for point in found.points[unversioned:]
                )
            unversioned = len(found.points)
    for table in found.tables(text, ("avg_ts", "model_type")):
        for line in table:
            if line.text("model_type"):  # others are a log's lines or a spreadsheet's totals
                data: dict[str, object] = {
                    "_".join(key.lower().split()): line.text(key) for key in table.header
                }
                data |= {key: line.number(key, whole=True) for key in _COUNTS}
                data["avg_ts"] = line.number("avg_ts")
                read_json(Fields(data, f"{table.name}, line {line.line}"), found)

"""Builds data/architectures.json from the registries of models in the engines' releases.

    python scripts/build_architectures.py FOLDER

FOLDER holds wheels of vLLM, SGLang and mlx-lm (`pip download --no-deps vllm==0.11.0`), and
llama.cpp's source tree as llamacpp-COMMIT. An engine with no release there keeps its table.
Nothing in a release is run.
"""

import ast
import json
import re
import sys
from pathlib import Path
from zipfile import Path as ZipPath
from zipfile import ZipFile

TABLE = Path(__file__).parents[1] / "src" / "tokroof" / "data" / "architectures.json"
VLLM_REGISTRY = "vllm/model_executor/models/registry.py"
VLLM_TABLES = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")


def assigned(source: str, *names: str) -> list[ast.expr]:
    """The values that a module gives to these names."""
    return [
        node.value
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if isinstance(target, ast.Name) and target.id in names
    ]


def keys(module, *names: str) -> set[str]:
    """The keys of a module's dictionaries."""
    tables = assigned(module.read_text(encoding="utf-8"), *names)
    return {key.value for table in tables for key in table.keys if isinstance(key, ast.Constant)}


def in_vllm(path: Path) -> set[str]:
    return keys(ZipPath(path, VLLM_REGISTRY), *VLLM_TABLES)


def in_sglang(path: Path) -> set[str]:
    """Each module of models names its classes in `EntryClass`. A few configs rename theirs."""
    with ZipFile(path) as wheel:
        folders = ("sglang/srt/models/", "sglang/srt/configs/")
        modules = [name for name in wheel.namelist() if name.startswith(folders)]
        source = b"\n".join(wheel.read(name) for name in modules if name.endswith(".py")).decode()
    entries = re.findall(r"(?m)^ *EntryClass\b.*?= ([\[(][^\])]*|\w+)", source)
    entries += re.findall(r'"architectures"\) == \["(\w+)"\]:\s+\w+\["architectures"\] = ', source)
    return set(re.findall(r"\b[A-Z]\w+", re.sub("#.*", "", "\n".join(entries))))


def in_llamacpp(path: Path) -> set[str]:
    """What its converter can turn into a GGUF file."""
    return keys(path / "conversion/__init__.py", "TEXT_MODEL_MAP")


def in_mlx(path: Path) -> set[str]:
    """It goes by the config's model type, which is the name of a module."""
    modules = {module.stem for module in ZipPath(path, "mlx_lm/models/").iterdir()}
    return modules | keys(ZipPath(path, "mlx_lm/utils.py"), "MODEL_REMAPPING")


def month_built(wheel: Path) -> str:
    with ZipFile(wheel) as archive:
        return "{}-{:02d}".format(*max(member.date_time for member in archive.infolist()))


READERS = {"vllm": in_vllm, "sglang": in_sglang, "llamacpp": in_llamacpp, "mlx": in_mlx}


def engine_table(engine: str, paths: list[Path]) -> dict:
    """The releases that were read, and the first and the last of them with each architecture."""
    by_release = {path.name.split("-")[1]: path for path in paths}
    releases = sorted(by_release, key=lambda name: [int(part) for part in re.findall(r"\d+", name)])
    spans: dict[str, list[str]] = {}
    for release in releases:
        found = READERS[engine](by_release[release])
        if not found:
            sys.exit(f"{by_release[release]} lists no architectures; has its registry moved?")
        for name in found:
            spans.setdefault(name, [release, release])[1] = release
    # Others that left vLLM's registry still run, under another name or through Transformers.
    dropped = set()
    if engine == "vllm":
        latest = ZipPath(by_release[releases[-1]], VLLM_REGISTRY)
        dropped = keys(latest, "_PREVIOUSLY_SUPPORTED_MODELS") & spans.keys()
    wheels = [name for name in releases if by_release[name].suffix == ".whl"]
    return {
        "names": "model_type" if engine == "mlx" else "architecture",
        "releases": releases,
        "months": {name: month_built(by_release[name]) for name in wheels},
        "dropped": sorted(dropped),
        "spans": dict(sorted(spans.items())),
    }


def main() -> None:
    tables = json.loads(TABLE.read_bytes())["engines"]
    for engine in READERS:
        if paths := [
            path for path in Path(sys.argv[1]).glob(f"{engine}*") if path.suffix != ".txt"
        ]:
            tables[engine] = engine_table(engine, paths)
    source = "Computed by scripts/build_architectures.py from each release's registry of models"
    text = json.dumps({"version": 1, "source": source, "engines": tables})
    lines = re.sub(r'(\], |"spans": \{)', lambda end: f"{end[0].strip()}\n", text)
    TABLE.write_text(lines + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

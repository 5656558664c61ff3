import csv
import re
import statistics

import pytest
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from tokroof.errors import InputError
from tokroof.inputs.formats import (
    CACHE_FORMATS,
    WEIGHT_FORMATS,
    cache_format,
    weight_bytes,
    weight_format,
)
from tokroof.inputs.models.catalog import builtin_models
from tokroof.inputs.models.load import load_model
from tokroof.units import GIB

# Whole-file bits a weight of Llama-3.1-8B, from llama.cpp's tools/quantize/README.md.
LLAMA_BITS = {
    "Q2_K": 3.1593, "Q3_K_S": 3.6429, "Q3_K_M": 3.9960, "Q3_K_L": 4.2979, "Q4_K_S": 4.6672,
    "Q4_K_M": 4.8944, "Q5_K_S": 5.5704, "Q5_K_M": 5.7036, "Q6_K": 6.5633, "Q8_0": 8.5008,
    "F16": 16.0005, "IQ1_S": 2.0042, "IQ1_M": 2.1460, "IQ2_XXS": 2.3824, "IQ2_XS": 2.5882,
    "IQ2_S": 2.7403, "IQ2_M": 2.9294, "IQ3_XXS": 3.2548, "IQ3_XS": 3.4977, "IQ3_S": 3.6606,
    "IQ3_M": 3.7628, "IQ4_XS": 4.4597, "IQ4_NL": 4.6818,
}  # fmt: skip


def size(model, name, **options):
    return weight_bytes(load_model(model), weight_format(name), **options)


def rows(*paths):
    return [row for path in paths for row in csv.DictReader(path.read_text("utf-8").splitlines())]


def test_gguf_mixes_give_the_published_bits_a_weight():
    found = {name: size("llama-3.1-8b", name).total * 8 / 8_030_261_248 for name in LLAMA_BITS}
    assert found == pytest.approx(LLAMA_BITS, abs=1e-4)


def test_narrow_rows_fall_back_as_in_real_files():
    written = {"F16": 269_100_288, "Q8_0": 143_025_408, "Q4_0": 89_941_248, "Q4_K_M": 103_668_480}
    assert {name: size("smollm2-135m", name).total for name in written} == written


def test_gguf_sizes_are_near_those_of_published_files(shared):
    measured = rows(*(shared / "measurements" / "scored").glob("*.csv"))
    formats = {row["weights"]: weight_format(row["weights"]) for row in measured}
    files = {
        (r["config"], r["weights"], float(r["weights_gib"])) for r in measured if r["weights_gib"]
    }
    errors = [
        abs(size(shared / "models" / "configs" / config, name, gguf=True).total / GIB / gib - 1)
        for config, name, gib in files
        if not formats[name].approximate
    ]
    assert len(errors) > 40
    assert statistics.median(errors) < 0.005
    assert sum(error < 0.05 for error in errors) > 0.9 * len(errors)


def test_sizes_are_near_what_vllm_logged(shared):
    errors = [
        size(shared / "models" / "configs" / row["config"], row["weights"]).total / GIB / float(gib)
        - 1
        for row in rows(shared / "measurements" / "kv-capacity.csv")
        for gib in re.findall(r"weights_gib=([\d.]+)", row["notes"])
        if row["tp"] == row["pp"] == "1" and row["config"]
    ]
    assert len(errors) > 15
    assert statistics.median(map(abs, errors)) < 0.01
    assert max(map(abs, errors)) < 0.08


@pytest.mark.parametrize("name", ["fp8", "int8", "awq", "gptq", "nf4", "nvfp4", "mxfp4"])
def test_the_head_embeddings_and_towers_stay_wide(name):
    wide, narrow = size("qwen2.5-vl-7b", "bf16"), size("qwen2.5-vl-7b", name)
    assert (narrow.head, narrow.lookup, narrow.towers) == (wide.head, wide.lookup, wide.towers)
    assert narrow.dense == pytest.approx(wide.dense * weight_format(name).bits / 16, rel=1e-3)


def test_mlx_quantises_the_head_and_embeddings_too():
    assert size("llama-3.1-8b", "mlx-4bit").total == pytest.approx(8_030_261_248 * 4.5 / 8, 1e-3)


def test_a_gguf_file_has_no_towers():
    assert size("gemma-3-4b", "bf16").towers > 0
    assert size("gemma-3-4b", "bf16", gguf=True).towers == size("gemma-3-4b", "Q8_0").towers == 0


def test_experts_released_in_mxfp4_stay_so():
    experts = {size("gpt-oss-120b", name).experts for name in ("mxfp4", "bf16", "fp8", "Q8_0")}
    assert max(experts) == pytest.approx(min(experts))
    # The two files that llama.cpp's benchmarks use: the rest in Q8_0, and in F16.
    assert size("gpt-oss-120b", "mxfp4", gguf=True).total / GIB == pytest.approx(59.02, rel=0.005)
    assert size("gpt-oss-120b", "F16").total / GIB == pytest.approx(60.87, rel=0.005)


def test_a_known_size_changes_the_part_that_is_least_certain():
    guess, known = (
        size("qwen3-30b-a3b", "Q4_K_XL"),
        size("qwen3-30b-a3b", "Q4_K_XL", file_bytes=17e9),
    )
    assert (known.total, known.dense) == (pytest.approx(17e9), guess.dense)
    fixed = size("gpt-oss-20b", "mxfp4", gguf=True, file_bytes=12.83 * GIB)
    assert fixed.total == pytest.approx(12.83 * GIB)
    assert fixed.experts == pytest.approx(size("gpt-oss-20b", "mxfp4").experts)
    with pytest.raises(InputError, match="positive"):
        size("gpt-oss-20b", "mxfp4", file_bytes=float("nan"))


def test_fewer_bits_never_weigh_more():
    for model in builtin_models():
        totals = [size(model, name).total for name in ("F32", "F16", "Q8_0", "Q4_K_M", "Q2_K")]
        assert totals == sorted(totals, reverse=True), model.name


def test_every_type_of_the_gguf_package_is_known_with_its_bits():
    for file_type in LlamaFileType:
        name = file_type.name.removeprefix("MOSTLY_").removeprefix("ALL_")
        if name != "GUESSED":
            assert weight_format(name).name.upper() == name.removesuffix("_MOE")
    for name in ("Q8_0", "Q6_K", "Q5_1", "Q4_K", "Q2_K", "IQ4_XS", "IQ1_S", "TQ1_0"):
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[name]]
        assert weight_format(name).bits == 8 * block_bytes / block


@pytest.mark.parametrize(
    ("typed", "name", "family"),
    [
        ("FP16", "fp16", "float"),
        ("f16", "F16", "gguf"),
        ("BF16", "bf16", "float"),
        (" q4_k_m", "Q4_K_M", "gguf"),
        ("UD-Q4_K_XL", "Q4_K_XL", "gguf"),
        ("GPTQ-Int4", "gptq", "marlin"),
        ("mlx_6bit", "mlx-6bit", "mlx"),
    ],
)
def test_formats_are_found_as_people_spell_them(typed, name, family):
    assert (weight_format(typed).name, weight_format(typed).family) == (name, family)


def test_listed_names_are_canonical():
    assert tuple(weight_format(name.lower()).name for name in WEIGHT_FORMATS) == WEIGHT_FORMATS
    assert tuple(cache_format(name.upper()).name for name in CACHE_FORMATS) == CACHE_FORMATS


def test_cache_types_count_their_scales():
    found = [cache_format(name).element_bytes for name in ("f16", "fp8_e5m2", "Q8_0", "q4_0")]
    assert found == [2, 1, 34 / 32, 18 / 32]


def test_an_unknown_format_names_its_flag_and_near_ones():
    with pytest.raises(InputError, match="q4_k_m") as weights:
        weight_format("q4_k_n")
    with pytest.raises(InputError, match="q8_0") as cache:
        cache_format("fp7")
    assert (weights.value.field, cache.value.field) == ("weights", "kv_dtype")

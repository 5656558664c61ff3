import csv
import subprocess
import sys

import pytest

from tokroof.errors import InputError
from tokroof.inputs.formats import weight_format
from tokroof.inputs.models.catalog import builtin_models, find_builtin
from tokroof.inputs.models.load import load_model


def test_llama_3_1_8b_caches_its_kv_heads_only(cli):
    found = cli("model", "llama-3.1-8b", "--context", "1", "--json").json
    assert (found["parameters"], found["kv_bytes"]) == (8_030_261_248, 131_072)
    assert (found["active_parameters"], found["warnings"]) == (8_030_261_248, [])


def test_the_description_is_short_and_warns_past_the_limit(cli):
    ran = cli("model", "Mixtral-8x7B", "--context", "64k")
    assert "46.7B, of which a token uses 12.9B" in ran.text
    assert "8.00 GiB for one request of 65,536 tokens" in ran.text
    assert "past the model's stated limit of 32,768" in ran.text
    assert max(map(len, ran.out.splitlines())) <= 80


def test_the_list_can_be_filtered(cli):
    assert len(cli("models", "--json").json["models"]) >= 100
    rows = list(csv.DictReader(cli("models", "GPT-OSS", "--csv").out.splitlines()))
    assert [row["name"] for row in rows] == ["gpt-oss-120b", "gpt-oss-20b"]
    assert max(map(len, cli("models").out.splitlines())) <= 80
    cli("models", "lamma").refused("No built-in model has 'lamma'")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["lama-3.1-8b"], "Did you mean llama-3.1-8b"),
        (["llama-3.1"], "No built-in model"),
        ([""], "No built-in model"),
        (["x" * 5000], "No built-in model"),
        (["absent/config.json"], "No file or folder"),
        (["./absent"], "No file or folder"),
        (["absent.gguf"], "No file or folder"),
        (["gpt2", "--context", "0"], "--context is 0"),
        (["gpt2", "--context", "1e12"], "--context"),
        (["gpt2", "--context", "nan"], "--context"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, words):
    cli("model", *arguments).refused(words)


def test_an_empty_folder_and_a_cut_config_are_refused(cli, tmp_path):
    cli("model", tmp_path).refused("no config.json and no GGUF")
    (tmp_path / "config.json").write_text('{"hidden_size": 40')
    cli("model", tmp_path).refused("not valid JSON")


def test_a_short_name_launches_the_tuned_model_and_a_typed_id_is_kept():
    assert load_model("LLAMA-3.1-8B").hub_id == "meta-llama/Llama-3.1-8B-Instruct"
    assert load_model("meta-llama/llama-3.1-8b").hub_id == "meta-llama/Llama-3.1-8B"
    assert load_model("https://huggingface.co/Qwen/Qwen3-14B").name == "qwen3-14b"


def test_every_builtin_is_found_again_by_its_reference_and_its_id():
    for model in builtin_models():
        assert load_model(model.reference) is model
        assert find_builtin(model.hub_id).groups == model.groups
        assert weight_format(model.weights).name == model.weights


def test_find_builtin_reads_no_path(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="No built-in model"):
        find_builtin(str(tmp_path))


def test_builtins_match_the_reference_figures(shared):
    rows = csv.DictReader((shared / "models" / "truth.csv").read_text().splitlines())
    known = {model.hub_id for model in builtin_models()}
    compared = [(find_builtin(row["model"]), row) for row in rows if row["model"] in known]
    assert len(compared) >= 100
    for model, row in compared:
        assert model.parameters == pytest.approx(int(row["text_parameters"]), rel=1e-3)
        assert model.kv_bytes(32768) == int(row["kv_bytes_32768"])


def test_a_builtin_needs_no_heavy_import():
    code = (
        "import sys; from tokroof import describe_model; describe_model('llama-2-7b'); "
        "print(*{'numpy', 'gguf', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""

import random
import struct

import gguf
import pytest
from gguf_samples import ATTENTION, HEADS, MLP, parameters, write_gguf

from tokroof.analysis.describe import describe_model
from tokroof.errors import InputError
from tokroof.inputs.formats import weight_bytes, weight_format
from tokroof.inputs.models.load import load_model

LAYER = ATTENTION | MLP
TOKEN_BYTES = 2 * 2 * 16 * 2  # a layer: K and V, 2 heads of 16, 16 bits
LATENT = {"attn_q": (96, 64), "attn_kv_a_mqa": (40, 64), "attn_output": (64, 64)}
LATENT_KEYS = {"attention.head_count": 4, "attention.kv_lora_rank": 32, "rope.dimension_count": 8}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def test_a_real_file_agrees_with_the_config_and_with_the_gguf_package(smol_f16_gguf):
    model, from_config = load_model(smol_f16_gguf), load_model("smollm2-135m")
    assert model.parameters == from_config.parameters == 134_515_008
    assert model.groups == from_config.groups
    assert (model.weights, model.tied, model.max_context) == ("F16", True, 8192)
    assert (model.stored.total, model.warnings) == (269_100_288, ())


def test_a_real_quantised_file_has_its_real_size(smol_q8_gguf):
    model = load_model(smol_q8_gguf)
    assert (model.weights, model.gguf) == ("Q8_0", True)
    assert weight_bytes(model, weight_format("Q8_0")).total == 143_025_408
    assert weight_bytes(model, weight_format("Q4_K_M")).total == 103_668_480


def test_experts_after_a_dense_layer_and_before_a_draft_layer(file):
    experts = {"ffn_gate_inp": (8, 64), "ffn_up_exps": (8, 32, 64), "ffn_down_exps": (8, 64, 32)}
    layers = [LAYER, ATTENTION | experts | {"ffn_up_shexp": (32, 64)}]
    metadata = HEADS | {"expert_used_count": 2, "nextn_predict_layers": 1}
    model = load_model(write_gguf(file, [*layers, LAYER], "glm4moe", metadata))
    assert model.mtp_layers == 1
    assert model.parameters == parameters(layers)
    assert model.parameters - model.active_parameters == 6 * 2 * 32 * 64
    assert (model.stored.experts, model.stored.total) == (8 * 4096 * 2, 2 * parameters(layers))


def test_mla_caches_its_latent(file):
    lengths = {"attention.key_length_mla": 24, "attention.value_length_mla": 16}
    model = load_model(write_gguf(file, [LATENT | MLP], "deepseek2", LATENT_KEYS | lengths))
    assert model.kv_bytes(1) == 2 * (32 + 8)


def test_an_older_mla_file_caches_every_head_and_says_so(file):
    lengths = {"attention.key_length": 24, "attention.value_length": 16}
    layer = LATENT | MLP | {"attn_kv_b": (128, 32)}
    model = load_model(write_gguf(file, [layer], "deepseek2", LATENT_KEYS | lengths))
    assert model.kv_bytes(1) == 2 * 4 * (24 + 16)
    assert "newer conversion" in model.warnings[0]


@pytest.mark.parametrize(
    ("architecture", "metadata", "tokens"),
    [
        ("gemma3", {}, 5 * 10 + 1000),
        ("gpt-oss", {}, 3 * 10 + 3 * 1000),
        ("gemma4", {"attention.sliding_window_pattern": [True, False, True] * 2}, 4 * 10 + 2000),
        ("gemma3", {"attention.shared_kv_layers": 2}, 4 * 10),
    ],
)
def test_windows_follow_the_architecture_or_the_file(file, architecture, metadata, tokens):
    metadata = HEADS | {"attention.sliding_window": 10} | metadata
    model = load_model(write_gguf(file, [LAYER] * 6, architecture, metadata))
    assert (model.kv_bytes(1000), model.warnings) == (tokens * TOKEN_BYTES, ())


def test_a_hybrid_has_state_and_layers_of_one_part(file):
    mamba = {"ssm_in": (300, 64), "ssm_conv1d": (160, 4), "ssm_out": (64, 128)}
    layers = [mamba, MLP | {"attn_norm": (64,)}, ATTENTION]
    metadata = {"attention.head_count_kv": [0, 0, 2], "ssm.inner_size": 128, "ssm.state_size": 16}
    model = load_model(write_gguf(file, layers, "nemotron_h", HEADS | metadata))
    assert (model.parameters, model.kv_bytes(1)) == (parameters(layers), TOKEN_BYTES)
    assert model.state_elements == 128 * 16 + 160 * 3


def test_an_unknown_architecture_warns_and_an_encoder_is_refused(file):
    assert "'newnet' is unknown" in load_model(write_gguf(file, [LAYER], "newnet")).warnings[0]
    with pytest.raises(InputError, match="not a decoder-only"):
        load_model(write_gguf(file, [LAYER], "bert"))


def test_any_part_or_the_folder_gives_a_whole_split_model(file):
    write_gguf(file, [LAYER] * 3, split_max_tensors=8)
    first, second, third = sorted(file.parent.glob("*.gguf"))
    for given in (first, second, file.parent):
        assert load_model(given).parameters == parameters([LAYER] * 3)
    third.unlink()
    with pytest.raises(InputError, match="00003-of-00003"):
        load_model(first)
    with pytest.raises(InputError, match="one part of a split model"):
        load_model(first.rename(file))


def test_a_big_endian_file_with_no_suffix(tmp_path):
    path = write_gguf(tmp_path / "sha256-abc", [LAYER], words=9, endianess=gguf.GGUFEndian.BIG)
    assert load_model(path).parameters == parameters([LAYER])


@pytest.mark.parametrize("kept", [0, 3, 20, 300, 5000, -100])
def test_a_cut_file_is_refused(cli, file, kept):
    file.write_bytes(write_gguf(file, [LAYER]).read_bytes()[:kept])
    cli("model", file).refused("cut short", "download it again")


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest + bytes(100)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (header(2**60, 0), "tensors, over the limit"),
        (header(0, 2**60), "keys, over the limit"),
        (header(0, 1, struct.pack("<Q", 2**63)), "bytes of header"),
        (header(0, 1, struct.pack("<QIIQ", 0, 9, 8, 2**60)), "array entries"),
        (header(1, 1, struct.pack("<QIIQ", 0, 9, 4, 2**60)), "bytes of header"),
        (header(0, 1, struct.pack("<QIIQ", 0, 9, 9, 1)), "unknown type"),
        (header(1, 0, struct.pack("<QI", 0, 2**31)), "dimensions"),
        (b"version https://git-lfs", "doesn't start with"),
    ],
)
def test_absurd_counts_are_refused_at_once(cli, file, data, words):
    file.write_bytes(data)
    cli("model", file).refused(words)


def test_a_damaged_header_gives_a_sound_model_or_one_line(file):
    original, rng = write_gguf(file, [LAYER] * 2, words=3).read_bytes(), random.Random(0)
    for _ in range(1000):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(1200)] = rng.choice([0, 1, 8, 9, 255, rng.randrange(256)])
        file.write_bytes(data)
        try:
            sound = describe_model(file).parameters > 0
        except InputError as error:
            sound = "\n" not in str(error)
        assert sound

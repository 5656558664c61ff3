"""Detection, with stand-ins for the vendors' programs on PATH."""

import json
import os
import sys
from pathlib import Path

import pytest

from tokroof.errors import InputError
from tokroof.inputs.hardware import probe
from tokroof.inputs.hardware.catalog import load_device
from tokroof.inputs.hardware.detect import detect
from tokroof.inputs.hardware.device_file import to_toml
from tokroof.inputs.hardware.home import save
from tokroof.units import GIB, MIB

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-ins are shell scripts")

HEADER = "index, name, driver_version, memory.total [MiB], compute_cap\n"
LAPTOP = "0, NVIDIA GeForce RTX 2070 Laptop GPU, 580.1, 8151 MiB, 7.5"


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """Put a program on an otherwise empty PATH. It answers by the last words of its arguments."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)

    def program(name, answers):
        cases = "".join(f"*'{end}') echo '{text}';;\n" for end, text in answers.items())
        (folder / name).write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) exit 9;;\nesac\n')
        (folder / name).chmod(0o755)

    return program


@pytest.fixture
def nvidia(install):
    return lambda *rows: install("nvidia-smi", {"--format=csv": HEADER + "\n".join(rows)})


@pytest.mark.parametrize(
    ("sample", "slug", "count", "mib"),
    [
        ("1x-4090", "rtx-4090", 1, 24564),
        ("1x-h200", "h200-sxm", 1, 143771),
        ("2x-l40s", "l40s", 2, 46068),
    ],
)
def test_real_nvidia_smi_output(cli, install, shared, sample, slug, count, mib):
    text = (shared / "samples" / "nvidia-smi" / f"query-{sample}.csv").read_text()
    install("nvidia-smi", {"--format=csv": text})
    found = cli("detect", "--json").json
    assert (found["gpu"], found["gpu_count"], found["memory_bytes"]) == (slug, count, mib * MIB)
    assert found["warnings"] == []
    auto, listed = load_device("auto"), load_device(slug)
    for field in ("slug", "usable_bytes", "bandwidth_bytes_s", "matmul_share", "grade", "link"):
        assert getattr(auto, field) == getattr(listed, field)


def test_the_memory_that_is_present_counts(nvidia):
    nvidia("0, Tesla T4, 550.1, 16384 MiB, 7.5")  # ECC off
    assert load_device("auto").usable_bytes == (16384 - 448) * MIB
    nvidia("0, NVIDIA GeForce RTX 3060, 550.1, 8192 MiB, 8.6")
    assert load_device("auto").bandwidth_bytes_s == 240e9
    nvidia("0, NVIDIA GeForce RTX 4090, 550.1, 49140 MiB, 8.9")
    assert "48 GB, but rtx-4090 has 24" in detect().warnings[0]


def test_a_laptop_gpu_is_not_its_namesake(cli, nvidia, tmp_path):
    nvidia(LAPTOP)
    with pytest.raises(InputError, match="detect --measure"):
        load_device("auto")
    path = tmp_path / "mine.toml"
    assert cli("detect", "--out", path, "--json").json["device"] is None
    path.write_text(path.read_text().replace("# To add: ", ""))
    device = load_device(path)
    assert (device.architecture, device.memory_gb) == ("Turing", 8)


def test_auto_uses_a_saved_measurement_of_the_same_device_only(nvidia):
    nvidia(LAPTOP)
    save("machine.toml", to_toml(detect().figures | {"measured_gb_s": 340, "measured_tflops": 40}))
    assert load_device("auto").bandwidth_bytes_s == pytest.approx(400e9)
    nvidia("0, Tesla T4, 550.1, 15360 MiB, 7.5")
    assert load_device("auto").bandwidth_bytes_s == 320e9


def test_timing_a_gpu_without_torch_names_the_extra(cli, nvidia, monkeypatch):
    nvidia(LAPTOP)
    monkeypatch.setitem(sys.modules, "torch", None)
    cli("detect", "--measure").refused("tokroof[gpu]")


def test_of_mixed_cards_the_largest_visible_is_taken(nvidia, monkeypatch):
    nvidia("0, Tesla T4, 550.1, 15360 MiB, 7.5", "1, NVIDIA L4, 550.1, 23034 MiB, 8.9")
    found = detect()
    assert (found.gpu, found.gpu_count) == ("l4", 1)
    assert "Tesla T4" in found.warnings[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert detect().gpu == "t4"


def test_an_old_driver_without_compute_cap(install):
    text = (
        "index, name, driver_version, memory.total [MiB]\n0, Tesla V100-SXM2-32GB, 470, 32510 MiB"
    )
    install("nvidia-smi", {"memory.total --format=csv": text})
    assert detect().gpu == "v100-sxm-32gb"


def test_a_spark_has_the_systems_memory(nvidia, monkeypatch):
    nvidia("0, NVIDIA GB10, 580.1, [N/A], 12.1")
    monkeypatch.setattr(probe, "system_memory_bytes", lambda: 119.6 * GIB)
    assert (detect().gpu, load_device("auto").memory_gb) == ("dgx-spark", 128)


@pytest.mark.parametrize(
    ("series", "gib", "slug"),
    [
        ("AMD Instinct MI300X", 191.98, "mi300x"),
        ("AMD Instinct MI250X", 63.98, "mi250x-gcd"),
        ("Navi 31 [Radeon RX 7900 XT/7900 XTX]", 23.98, None),
    ],
)
def test_amd(install, series, gib, slug):
    card = {"Card Series": series, "VRAM Total Memory (B)": str(int(gib * GIB))}
    adapter = {"Card series": "Raphael", "VRAM Total Memory (B)": str(512 * MIB)}
    cards = json.dumps({"card0": card, "card1": card, "card2": adapter, "system": {}})
    install("rocm-smi", {"--json": f"WARNING: low-power state\n{cards}"})
    found = detect()
    assert (found.gpu, found.gpu_count) == (slug, 2)


def test_a_mac(install):
    facts = {"brand_string": "Apple M3 Pro", "hw.memsize": 36 * GIB, "wired_limit_mb": 0}
    install("sysctl", facts)
    assert "core count is unknown" in detect().warnings[0]
    install("ioreg", {"": '  "gpu-core-count" = 14'})
    assert (detect().gpu, load_device("auto").usable_bytes) == ("m3-pro-14c", 27 * GIB)
    install("sysctl", facts | {"wired_limit_mb": 32768})
    assert load_device("auto").usable_bytes == pytest.approx(32 * GIB, rel=0.001)


def test_with_a_broken_driver_auto_is_the_cpu_timed_once(install):
    install("nvidia-smi", {})
    device = load_device("auto")
    assert (device.kind, device.grade) == ("cpu", "measured")
    assert "check the driver" in " ".join(device.notes)
    assert load_device("auto") == device
    assert load_device("auto", 64).memory_gb == 64


def test_measure_writes_a_device_file_that_auto_agrees_with(cli, tmp_path):
    home = Path(os.environ["TOKROOF_HOME"])
    home.mkdir()
    (home / "machine.toml").write_text("damaged")
    found = cli("detect", "--measure", "--out", tmp_path / "cpu.toml", "--json").json
    assert found["gpu_count"] == 0
    for device in (load_device(tmp_path / "cpu.toml"), load_device("auto")):
        assert device.bandwidth_bytes_s * 0.85 == pytest.approx(found["measured_gb_s"] * 1e9)
        assert device.half_flops * device.matmul_share == found["measured_tflops"] * 1e12


def test_an_unwritable_file_is_refused_before_measuring(cli, tmp_path):
    cli("detect", "--measure", "--out", tmp_path / "no" / "cpu.toml").refused("Can't write")
    assert not Path(os.environ["TOKROOF_HOME"]).exists()

"""The command as a real process, in unfriendly surroundings."""

import os
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "tokroof"]


def test_a_closed_pipe_ends_quietly():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([*COMMAND, "gpus"], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp437"])
def test_a_terminal_without_utf_8_or_a_name_with_escapes_does_no_harm(tmp_path, encoding):
    device = tmp_path / "gpu.toml"
    text = 'name = "显卡 [bold]"\nmemory_gb = 24\nbandwidth_gb_s = 900\ntflops = 100\n'
    device.write_text(text, encoding="utf-8")
    done = subprocess.run(
        [*COMMAND, "estimate", "qwen3-4b", "--gpu", device, "--engine-version", "\x1b[2J"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": encoding},
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"?? [bold]" in done.stdout
    assert b"\x1b" not in done.stdout


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_no_color_is_honoured(no_color, coloured):
    done = subprocess.run(
        [*COMMAND, "estimate", "llama-3.1-8b", "--gpu", "l4", "--rate", "99"],
        capture_output=True,
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_color},
    )
    assert (b"\x1b[" in done.stdout) == coloured

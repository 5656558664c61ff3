"""How true are `tokroof bench`'s timings? Run from the repository, with the test extra installed:

    python benchmarks/client.py [--aiperf PATH] [--repeats N]

First against a mock whose timing is known, then beside aiperf on a real llama-server (from
scripts/install_engines.sh). Every server is started here, on loopback. Needs Linux or macOS.
"""

import argparse
import gc
import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from time import perf_counter

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mock_server import mock_server
from real_engines import SMOL_ALIAS, SMOL_REPOSITORY, serving_llama

from tokroof.benchmark.results import read_results

TTFT_MS, TPOT_MS = 200, 20
REQUESTS, INPUT, OUTPUT = 8, 64, 32  # on the real server
METRICS = "ttft_ms", "tpot_ms", "total_tok_s"


def run(command, result):
    """The point in a client's result file, and the client's CPU and wall seconds."""

    def cpu_s():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before_s, start_s = cpu_s(), perf_counter()
    ran = subprocess.run(command, capture_output=True, text=True, cwd=result.parent, check=False)
    if ran.returncode:
        sys.exit(f"{command[0]} failed:\n{ran.stdout[-2000:]}{ran.stderr[-2000:]}")
    used = cpu_s() - before_s, perf_counter() - start_s
    return read_results(result), *used


def tokroof(url, flags):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "run.json"
        command = [sys.executable, "-m", "tokroof", "bench", url, *flags.split(), "--out", result]
        return run(command, result)


def aiperf(program, url, users):
    flags = f"""profile --model {SMOL_ALIAS} --tokenizer {SMOL_REPOSITORY} --url {url} --streaming
        --endpoint-type completions --concurrency {users} --request-count {REQUESTS} --isl {INPUT}
        --osl {OUTPUT} --warmup-request-count 1 --use-server-token-count --artifact-dir .
        --extra-inputs ignore_eos:true --extra-inputs cache_prompt:false
        --extra-inputs temperature:0 --connection-reuse-strategy never --workers-max 1
        --no-gpu-telemetry --no-server-metrics --ui none"""
    with tempfile.TemporaryDirectory() as folder:
        return run([program, *flags.split()], Path(folder) / "profile_export_aiperf.json")


def against_the_mock(repeats):
    print(f"Mock set to TTFT {TTFT_MS} ms and TPOT {TPOT_MS} ms. Target: within 5 ms and 2%.")
    print("Errors of the means, against that setting and against the times it really sent at.")
    print("streams  TTFT set   TPOT set  TTFT sent  TPOT sent  client CPU  warned")
    for users, tokens in [(1, 50), (256, 256)] * repeats:
        with mock_server(ttft_s=TTFT_MS / 1e3, tpot_s=TPOT_MS / 1e3) as mock:
            flags = f"--users {users} --requests {3 * users} --output {tokens} --warmup 0"
            measured, cpu_s, wall_s = tokroof(mock.url, flags)
        (point,) = measured.points
        ttft_ms = 1e3 * fmean(seen.first_s - seen.received_s for seen in mock.measured)
        tpot_ms = 1e3 * fmean(seen.last_s - seen.first_s for seen in mock.measured) / (tokens - 1)
        print(
            f"{users:7} {point.ttft_ms - TTFT_MS:+6.1f} ms {point.tpot_ms / TPOT_MS - 1:+10.2%} "
            f"{point.ttft_ms - ttft_ms:+7.1f} ms {point.tpot_ms / tpot_ms - 1:+10.2%} "
            f"{cpu_s / wall_s:11.0%}  {'yes' if measured.warnings else 'no'}",
            flush=True,
        )


def servers_own(log, users):
    """TTFT, TPOT and total tok/s of the latest run, from llama-server's clock."""
    text = log.read_text(errors="replace")
    prompt_ms, decode_ms = (
        fmean(map(float, re.findall(rf"{label} time = +([\d.]+) ms", text)[-REQUESTS:]))
        for label in ("prompt eval", "(?<!prompt) eval")
    )
    return prompt_ms, decode_ms / (OUTPUT - 1), 1e3 * users * OUTPUT / (prompt_ms + decode_ms)


def beside_aiperf(program, users, repeats, log):
    print(f"\nllama-server, {users} at once, {INPUT} tokens in, {OUTPUT} out. Target: within 5%.")
    print("A shared CPU's speed drifts, so each figure is also given over the server's own.")
    print(f"{'client':8}{'TTFT ms':>16}{'TPOT ms':>16}{'total tok/s':>16}  CPU s  wall s")
    flags = f"--users {users} --requests {REQUESTS} --input {INPUT} --output {OUTPUT}"
    raw, relative = ({"tokroof": [], "aiperf": []} for _ in range(2))
    with serving_llama(log) as url:
        for repeat in range(repeats):
            for name in sorted(raw, reverse=repeat % 2):  # so that drift favours neither
                measured, cpu_s, wall_s = (
                    aiperf(program, url, users)
                    if name == "aiperf"
                    else tokroof(url, f"{flags} --endpoint completions")
                )
                figures = [getattr(measured.points[0], metric) for metric in METRICS]
                ratios = [a / b for a, b in zip(figures, servers_own(log, users), strict=True)]
                raw[name].append(figures)
                relative[name].append(ratios)
                cells = (f"{a:8.1f} ({b:.3f})" for a, b in zip(figures, ratios, strict=True))
                print(f"{name:8}{''.join(cells)}{cpu_s:7.1f}{wall_s:8.1f}", flush=True)
    for title, runs in (("as measured", raw), ("over the server's own", relative)):
        print(f"tokroof's median against aiperf's, {title}:")
        for index, metric in enumerate(METRICS):
            ours, theirs = ([figures[index] for figures in runs[name]] for name in runs)
            spread = max(max(values) / min(values) for values in (ours, theirs)) - 1
            gap = median(ours) / median(theirs) - 1
            print(f"  {metric:12}{gap:+7.1%}   (one client's runs differ by up to {spread:.0%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--aiperf", type=Path, help="aiperf's program, in its own environment")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    gc.disable()  # its pauses would make the mock late
    os.environ["TOKROOF_API_KEY"] = ""
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    against_the_mock(arguments.repeats)
    if arguments.aiperf:
        with tempfile.TemporaryDirectory() as folder:
            # With 2, TTFT also depends on whether the prompts happen to share a batch.
            for users in (1, 2):
                program, log = arguments.aiperf.absolute(), Path(folder) / "log"
                beside_aiperf(program, users, arguments.repeats, log)
    print(f"Load at the end: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()

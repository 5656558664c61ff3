"""Time tokroof, beside aiconfigurator if one is given.

python -m venv aic && aic/bin/pip install aiconfigurator==0.12.0
python benchmarks/speed.py --peer aic/bin/aiconfigurator
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from tokroof import Load, Setup, estimate

PEER_SETUP = "--system h100_sxm --backend vllm --isl 512 --osl 256"
# Each question as tokroof and as the peer are asked it. The peer searches the one GPU type.
QUESTIONS = {
    "estimate: 8B, one H100, 64 users": (
        "estimate llama-3.1-8b --gpu h100 --users 64",
        f"cli estimate --model-path meta-llama/Meta-Llama-3.1-8B --batch-size 64 {PEER_SETUP}",
    ),
    "plan: 70B, 500 ms and 40 ms": (
        "plan llama-3.1-70b --rate 10 --ttft 500ms --tpot 40ms",
        "cli default --model-path meta-llama/Meta-Llama-3.1-70B --total-gpus 8 --ttft 500 "
        f"--tpot 40 {PEER_SETUP}",
    ),
}
MODELS = ("llama-3.1-8b", "qwen3-14b", "gpt-oss-20b", "gemma-3-12b")
GPUS = ("h100", "a100", "l40s", "b200", "h200")


def process_s(command):
    start = time.perf_counter()
    subprocess.run(
        command, check=True, capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    return time.perf_counter() - start


def whole_process(peer, repeats):
    print("| Whole process, median | tokroof | aiconfigurator | Ratio |\n|---|--:|--:|--:|")
    for name, (ours, theirs) in QUESTIONS.items():
        commands = [[sys.executable, "-m", "tokroof", *ours.split()]]
        commands += [[peer, *theirs.split()]] if peer else []
        # In turns, so that a busy machine slows both alike. The first round warms the disk cache.
        rounds = [[process_s(command) for command in commands] for _ in range(repeats + 1)][1:]
        own_s, *peer_s = map(statistics.median, zip(*rounds, strict=True))
        versus = f"{peer_s[0]:.1f} s | {peer_s[0] / own_s:.0f}x" if peer else "- | -"
        print(f"| {name} | {own_s:.2f} s | {versus} |", flush=True)


def per_second(questions):
    start = time.perf_counter()
    count = sum(1 for question in questions if estimate(*question))
    return count / (time.perf_counter() - start)


def in_process(count=10_000):
    pairs = list(itertools.product(MODELS, GPUS))
    per_second(pairs)  # loads the catalogs
    cases = {
        "Users vary": lambda i: (Load(users=1 + i % 256), None),
        "Users and lengths vary": lambda i: (Load(users=1 + i % 256, input_tokens=100 + i), None),
        "An arrival rate varies": lambda i: (Load(rate=0.1 + i / 5000), None),
        "A new set-up every time": lambda i: (Load(users=8), Setup(max_seqs=8 + i)),
    }
    print("\n| In process, over 4 models and 5 GPUs | Estimates a second |\n|---|--:|")
    for name, make in cases.items():
        rate = per_second((*pairs[i % len(pairs)], *make(i)) for i in range(count))
        print(f"| {name} | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="the aiconfigurator command, in an environment of its own")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    whole_process(args.peer, args.repeats)
    in_process()
    files = Path(sysconfig.get_path("purelib")).rglob("*")
    print(f"\nThis environment: {sum(f.stat().st_size for f in files if f.is_file()) / 1e6:.0f} MB")

"""Our scheduler against vLLM's own, step by step, on the same requests.

Every step takes one tick of the clock in both, so only their rules can differ.
"""

import dataclasses
import itertools
import json
import math
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tokroof.analysis.simulate import scheduler_config
from tokroof.core.server import start_server
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import deploy
from tokroof.simulator.kv_cache import KVCache
from tokroof.simulator.requests import draw
from tokroof.simulator.scheduler import Scheduler
from tokroof.simulator.sequence import Sequence


class Case(NamedTuple):
    """A server and its requests. Lengths are in tokens, and arrivals in ticks."""

    arrivals: list[int]
    prompts: list[int]
    outputs: list[int]
    token_budget: int
    max_seqs: int
    cache_tokens: int
    block_tokens: int
    prefix_caching: bool = False
    async_scheduling: bool = False
    num_draft_tokens: int = 0
    accept_length: int = 1


class Played(NamedTuple):
    """What a scheduler did with a case."""

    steps: list[list[int]]  # each step's prefill tokens and decoding requests
    first_tokens: list[int]  # the tick of each request's first token
    ends: list[int]
    preemptions: int


def cases(load, *, seeds=(0,), **server):
    """The load's requests all at once and staggered, with fixed and with varied lengths."""
    made = []
    for seed, is_staggered, lengths in itertools.product(
        seeds, (False, True), ("fixed", "lognormal")
    ):
        if seed and not is_staggered and lengths == "fixed":
            continue  # nothing in it is random
        spread = None if lengths == "fixed" else 0.7
        requests = draw(dataclasses.replace(load, lengths=lengths, spread=spread), seed)
        arrivals = requests.sent_s.astype(int) if is_staggered else [0] * load.requests
        prompts, outputs = requests.prefill.tolist(), requests.output.tolist()
        made.append(Case([int(tick) for tick in arrivals], prompts, outputs, **server))
    return made


# A rate is in requests a tick.
SMALL = Load(input_tokens=100, output_tokens=40, rate=0.3, requests=60)
CHAT = Load(input_tokens=1000, output_tokens=300, rate=0.12, requests=200)
ROOMY = {"token_budget": 64, "max_seqs": 64, "cache_tokens": 32768, "block_tokens": 16}
TIGHT = ROOMY | {"cache_tokens": 700, "block_tokens": 1, "seeds": range(3)}
FULL = {"token_budget": 2048, "max_seqs": 256, "cache_tokens": 32768, "block_tokens": 64}

# Our mean padding equals vLLM's whole blocks if a block is one token, or the cache never fills.
EXACT = {
    "chunked prefill": cases(SMALL, **ROOMY),
    "many prompts a step": cases(SMALL, **ROOMY | {"token_budget": 512}),
    "batch limit": cases(SMALL, **ROOMY | {"max_seqs": 5}),
    "prefix caching": cases(SMALL, **ROOMY, prefix_caching=True),
    "drafts": cases(SMALL, **ROOMY | {"max_seqs": 12}, num_draft_tokens=3, accept_length=2),
    "full cache": cases(SMALL, **TIGHT | {"token_budget": 512}),
    "full cache in a chunked prefill": cases(SMALL, **TIGHT | {"token_budget": 16, "max_seqs": 16}),
}
CLOSE = {
    "blocks of 16": cases(CHAT, **FULL | {"block_tokens": 16}),
    "blocks of 64": cases(CHAT, **FULL),
    "drafts that overflow the budget": cases(SMALL, **ROOMY, num_draft_tokens=7, accept_length=2),
    "prefix caching": cases(CHAT, **FULL, prefix_caching=True),
    "vLLM's defaults": cases(CHAT, **FULL, prefix_caching=True, async_scheduling=True),
}
# For the cases in CLOSE. docs/simulate.md gives the largest gaps that were measured.
TOLERANCES = {
    "steps": 0.005,
    "decodes": 0.001,
    "prefill tokens": 0.05,
    "preemptions": 0.2,
    "mean ticks to the first token": 0.015,
    "mean ticks to the end": 0.01,
}
PREFILL_TOLERANCE_WITH_PREFIX_CACHING = 0.25


@pytest.fixture(scope="module")
def vllm_plays(run_with_vllm, tmp_path_factory):
    """What vLLM does with a case. It is slow to import, so one process plays them all."""
    folder = tmp_path_factory.mktemp("vllm")
    cases_path, results_path = folder / "cases.json", folder / "results.json"
    every_case = list(itertools.chain(*EXACT.values(), *CLOSE.values()))
    cases_path.write_text(json.dumps([case._asdict() for case in every_case]))
    run_with_vllm(Path(__file__).with_name("vllm_steps.py"), cases_path, results_path)
    results = json.loads(results_path.read_text())
    return lambda case: Played(**results[every_case.index(case)])


class Ticks:
    """Stands in for `StepTimes`. It remembers the size of the last prefill that it timed."""

    num_prefill_tokens = 0

    def decode_s(self, num_decodes, context_len, num_steps):
        return num_steps

    def decode_steps(self, num_decodes, context_len, seconds):
        return seconds

    def prefill_s(self, num_decodes, context_len, *, num_tokens, num_prompts, position):
        self.num_prefill_tokens = num_tokens
        return 1


def our_scheduler(case):
    """The scheduler that `simulate` gives vLLM, with the case's limits and a byte a token."""
    deployment = deploy("llama-3.1-8b", "h100", Setup(engine="vllm"))
    replica = start_server(deployment, Load()).replica
    replace = dataclasses.replace
    replica = replace(
        replica,
        limits=replace(replica.limits, token_budget=case.token_budget, max_seqs=case.max_seqs),
        kv_layout=replace(replica.kv_layout, full_token_bytes=1, block_tokens=case.block_tokens),
        kv_cache_bytes=case.cache_tokens,
        coefficients=replace(replica.coefficients, lag_steps=0),
        num_draft_tokens=case.num_draft_tokens,
        accept_length=case.accept_length,
    )
    return Scheduler(replica, Ticks(), scheduler_config(deployment, batch=False))


def we_play(case):
    scheduler = our_scheduler(case)
    sequences = [
        Sequence(index, num_cached_tokens=0, num_tokens=prompt, num_final_tokens=prompt + output)
        for index, (prompt, output) in enumerate(zip(case.prompts, case.outputs, strict=True))
    ]
    unsent = deque(zip(case.arrivals, sequences, strict=True))
    steps, ends = [], {}
    while unsent or scheduler.run_end_s < math.inf:
        if unsent and unsent[0][0] <= scheduler.run_end_s:
            arrival, sequence = unsent.popleft()
            scheduler.add(sequence, arrival)
            continue
        num_prefill_tokens = scheduler.step_times.num_prefill_tokens if scheduler.has_prefill else 0
        steps += [[num_prefill_tokens, scheduler.num_decodes]] * scheduler.num_steps
        now = scheduler.run_end_s
        ends |= dict.fromkeys(scheduler.advance(), now)
    return Played(
        steps=steps,
        first_tokens=[sequence.first_token_s for sequence in sequences],
        ends=[ends[sequence] for sequence in sequences],
        preemptions=scheduler.num_preemptions,
    )


def totals(case, played):
    num_prefill_tokens, num_decodes = np.sum(played.steps, axis=0)
    return {
        "steps": len(played.steps),
        "decodes": num_decodes,
        "prefill tokens": num_prefill_tokens,
        "preemptions": played.preemptions,
        "mean ticks to the first token": np.subtract(played.first_tokens, case.arrivals).mean(),
        "mean ticks to the end": np.subtract(played.ends, case.arrivals).mean(),
    }


@pytest.mark.parametrize("name", EXACT)
def test_every_step_equals_vllms(name, vllm_plays):
    for case in EXACT[name]:
        theirs = vllm_plays(case)
        assert we_play(case) == theirs
        assert (theirs.preemptions > 0) == name.startswith("full cache")


@pytest.mark.parametrize("name", CLOSE)
def test_totals_are_close_to_vllms_where_we_simplify(name, vllm_plays):
    for case in CLOSE[name]:
        ours, theirs = totals(case, we_play(case)), totals(case, vllm_plays(case))
        tolerances = dict(TOLERANCES)
        if case.prefix_caching:
            # A preempted request finds some of its blocks again in vLLM. We recompute them all.
            assert ours["prefill tokens"] > theirs["prefill tokens"]
            tolerances["prefill tokens"] = PREFILL_TOLERANCE_WITH_PREFIX_CACHING
        for total, tolerance in tolerances.items():
            assert ours[total] == pytest.approx(theirs[total], rel=tolerance), total


def ignore_decodes(scheduler):
    return int(scheduler.limits.token_budget)


def ignore_drafts(scheduler):
    return int(scheduler.limits.token_budget) - len(scheduler.decoding)


@pytest.mark.parametrize(
    ("name", "owner", "method", "fault"),
    [
        ("chunked prefill", Scheduler, "_prefill_budget", ignore_decodes),
        ("drafts", Scheduler, "_prefill_budget", ignore_drafts),
        ("full cache", KVCache, "limit_steps", lambda cache, num_steps: num_steps),
        ("full cache in a chunked prefill", KVCache, "fits_up_to", lambda *_: False),
    ],
)
def test_a_planted_fault_is_caught(name, owner, method, fault, vllm_plays, monkeypatch):
    monkeypatch.setattr(owner, method, fault)
    assert all(we_play(case).steps != vllm_plays(case).steps for case in EXACT[name])

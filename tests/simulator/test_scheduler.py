"""The scheduler against a plain one that takes every step, on small random servers."""

import dataclasses
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from tokroof.analysis.simulate import scheduler_config
from tokroof.core.batching import front_end_s
from tokroof.core.lengths import Lengths
from tokroof.core.server import start_server
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.core.step import step
from tokroof.engines.resolve import deploy
from tokroof.simulator import step_times
from tokroof.simulator.cluster import play
from tokroof.simulator.requests import Requests, draw
from tokroof.simulator.scheduler import SchedulerConfig
from tokroof.simulator.step_times import StepTimes


class PlainServer:
    """A scheduler that takes one step at a time, and keeps no sums."""

    def __init__(self, replica, config, cost):
        self.replica, self.config, self.cost = replica, config, cost
        self.waiting, self.running, self.batch = [], [], []
        self.steps, self.until, self.preemptions = 0, math.inf, 0

    def size(self, tokens):
        return self.replica.kv_layout.request_bytes(
            tokens + (self.replica.kv_layout.block_tokens - 1) / 2
        )

    def has_room(self, requests, reserve):
        now = sum(self.size(seq.length) for seq in requests)
        final = sum(self.size(seq.total) for seq in requests)
        return len(requests) < 2 or now + reserve * (final - now) <= self.replica.kv_cache_bytes

    def budget(self):
        limits, decodes = self.replica.limits, sum(seq.decodes for seq in self.running)
        taken = decodes * (1 + int(self.replica.num_draft_tokens)) if limits.mixed_batch else 0
        return max(limits.token_budget - taken, 0)

    def next_step_fits(self):
        lengths = [
            seq.length if seq.decodes else min(seq.length, seq.computed + self.budget())
            for seq in self.running
        ]
        return len(lengths) < 2 or sum(map(self.size, lengths)) <= self.replica.kv_cache_bytes

    def receive(self, seq, now):
        self.waiting.append(seq)
        if self.batch:  # `steps` counts the one under way
            seq.ready = self.steps + int(
                self.replica.coefficients.lag_steps + self.steps * 0.6180339887498949 % 1
            )
        else:
            self.until = now

    def first_tokens(self, now):
        for seq in self.running:
            if not seq.decodes and seq.computed == seq.length:
                seq.decodes, seq.length, seq.first = True, seq.length + 1, min(seq.first, now)

    def advance(self, now):
        for seq, chunk in self.batch:
            seq.computed += chunk
            seq.length += 0 if chunk else self.replica.accept_length
        if not self.config.in_process_batch:
            self.first_tokens(now)
        ended = []
        while True:
            ended += [seq for seq in self.running if seq.length >= seq.total]
            self.running = [seq for seq in self.running if seq.length < seq.total]
            while not self.next_step_fits():
                seq = self.running.pop()
                seq.decodes, seq.computed, seq.length = False, seq.cached, int(seq.length)
                self.waiting.insert(0, seq)
                self.preemptions += 1
            chunks = self.chunks()
            if chunks or all(seq.decodes or seq.computed < seq.length for seq in self.running):
                break
            self.first_tokens(now)
        mixed_batch = self.replica.limits.mixed_batch and not self.config.in_process_batch
        decodes = [seq for seq in self.running if seq.decodes and (mixed_batch or not chunks)]
        self.batch = chunks + [(seq, 0) for seq in decodes]
        self.steps += bool(self.batch)
        self.until = now + self.time(decodes, chunks) if self.batch else math.inf
        return ended

    def chunks(self):
        limits, budget = self.replica.limits, self.budget()
        chunks = []
        for seq in [seq for seq in self.running if not seq.decodes] + self.waiting:
            left = seq.length - seq.computed
            if budget <= 0 or (chunks and not limits.chunked_prefill and left > budget):
                break
            if seq in self.waiting:
                late = self.running and seq.ready > self.steps
                full = len(self.running) == limits.max_seqs
                if (
                    late
                    or full
                    or not self.has_room([*self.running, seq], self.config.reserve_fraction)
                ):
                    break
                self.running.append(self.waiting.pop(0))
            if left:
                chunks.append((seq, min(left, budget) if limits.chunked_prefill else left))
                budget -= chunks[-1][1]
        return chunks

    def time(self, decodes, chunks):
        context = sum(seq.length for seq in decodes) / max(len(decodes), 1)
        tokens = sum(chunk for _, chunk in chunks)
        middle = sum(chunk * (seq.computed + chunk / 2) for seq, chunk in chunks) / max(tokens, 1)
        half = tokens / max(len(chunks), 1) / 2
        return self.cost(
            self.replica, len(decodes), context, tokens, middle - half, middle + half
        ).seconds


def lengths_of(requests):
    return requests.cached, requests.prefill, requests.output


def play_plainly(replica, config, requests, count, cost):
    everyone = [
        SimpleNamespace(
            id=i,
            cached=cached,
            computed=cached,
            length=cached + prompt,
            decodes=False,
            ready=0,
            total=cached + prompt + output,
            first=math.inf,
            front=0
            if config.in_process_batch
            else front_end_s(replica, Lengths(cached, prompt, output)),
        )
        for i, (cached, prompt, output) in enumerate(np.transpose(lengths_of(requests)).tolist())
    ]
    servers = [PlainServer(replica, config, cost) for _ in range(count)]
    sends, unsent = requests.sent_s.tolist(), list(everyone)
    while unsent or any(server.until < math.inf for server in servers):
        server = min(servers, key=lambda server: server.until)
        if unsent and sends and sends[0] <= server.until:
            seq = unsent.pop(0)
            seq.sent = sends.pop(0)
            min(servers, key=lambda server: len(server.waiting + server.running)).receive(
                seq, seq.sent
            )
            continue
        now = server.until
        for seq in server.advance(now):
            seq.end = now + seq.front
            if requests.is_closed_loop:
                sends = sorted([*sends, seq.end])
    times = [(seq.sent, seq.first + seq.front, seq.end) for seq in everyone]
    return *np.transpose(times), sum(server.preemptions for server in servers)


def toy_server(rng, **coefficients):
    replica = start_server(deploy("llama-3.1-8b", "h100"), Load()).replica
    budget = rng.choice([8, 32, 200])
    limits = dataclasses.replace(
        replica.limits,
        token_budget=budget,
        max_seqs=rng.choice([1, 3, budget]),
        mixed_batch=rng.random() < 0.6,
        chunked_prefill=rng.random() < 0.7,
    )
    block_tokens, cache_bytes = rng.choice([1, 16]), rng.choice([500, 900, 1e5]) + 0.1
    layout = dataclasses.replace(
        replica.kv_layout,
        block_tokens=block_tokens,
        full_token_bytes=rng.choice([0, 1, 2, 2]),
        window_token_bytes=rng.choice([0, 1]),
        window=40,
        state_bytes=rng.choice([0, 30]),
        reuses_prefix=False,
    )
    return dataclasses.replace(
        replica,
        limits=limits,
        kv_layout=layout,
        kv_cache_bytes=cache_bytes,
        coefficients=dataclasses.replace(replica.coefficients, **coefficients),
    )


def toy_requests(rng, users=None):
    count = 40
    gaps = [rng.expovariate(rng.choice([5, 500])) for _ in range(count)]
    columns = [(rng.choice([0, 9]), rng.randint(1, 70), rng.randint(1, 60)) for _ in range(count)]
    cached, prefill, output = np.transpose(columns).copy()
    sent_s = np.zeros(users) if users else np.cumsum(gaps)
    return Requests(count=count, sent_s=sent_s, cached=cached, prefill=prefill, output=output)


def use_cost(monkeypatch, seconds):
    def cost(replica, decodes, context, prompt=0, start=0, end=0):
        return SimpleNamespace(seconds=seconds(decodes, context, prompt, (start + end) / 2))

    monkeypatch.setattr(step_times, "step", cost)
    monkeypatch.setattr(step_times, "flatten", lambda formula: formula)
    return cost


@pytest.mark.parametrize("seed", range(200))
def test_jumping_over_steps_changes_no_request_time(seed, monkeypatch):
    rng = random.Random(seed)
    lag = rng.choice([0, 0.3, 1, 2.4])
    replica = toy_server(rng, lag_steps=lag, draft_spread=0)  # the plain one has no luck
    if rng.choice([False, False, True]):
        replica = dataclasses.replace(replica, num_draft_tokens=3, accept_length=2.75)
    kind = rng.choice(["rate", "rate", "users", "batch"])
    requests = toy_requests(rng, {"users": rng.randint(1, 12), "batch": 40}.get(kind))
    config = SchedulerConfig(
        reserve_fraction=rng.choice([0, 0, 0.5, 1]),
        in_process_batch=kind == "batch" and rng.random() < 0.7,
    )
    fixed, per_decode, per_prompt, per_context, per_position = (rng.uniform(1, 2) for _ in range(5))

    def seconds(decodes, context, prompt, position):
        # A run of chunks counts as even steps in placing an arrival, which only a lag can tell.
        attention = per_context * decodes * context + per_position * prompt * position
        attention_s = 0 if prompt and lag else 1e-6 * attention
        return 1e-3 * fixed + 1e-4 * (per_decode * decodes + per_prompt * prompt) + attention_s

    cost, count = use_cost(monkeypatch, seconds), rng.choice([1, 1, 3])
    fast = play(replica, config, requests, num_replicas=count)
    *times, preemptions = play_plainly(replica, config, requests, count, cost)
    assert np.array(fast.replies[1:]) == pytest.approx(np.array(times), abs=1e-9)
    assert fast.preemptions == preemptions


@pytest.mark.parametrize("seed", range(40))
def test_every_token_is_computed_once_unless_preempted(seed, monkeypatch):
    rng = random.Random(seed)
    use_cost(monkeypatch, lambda decodes, context, prompt, position: decodes + prompt)
    replica, requests = toy_server(rng), toy_requests(rng, users=40)
    reserve = rng.choice([0, 0, 1])
    run = play(replica, SchedulerConfig(reserve_fraction=reserve, in_process_batch=False), requests)
    front_s = front_end_s(replica, Lengths(*lengths_of(requests)))
    # At a second a token, the run's length counts them. A reply's last token is never fed back.
    tokens = (requests.prefill + requests.output - 1).sum() + run.recomputed_tokens
    _, sent_s, first_token_s, end_s = run.replies
    assert (end_s - front_s).max() == pytest.approx(tokens)
    assert (sent_s < first_token_s).all()
    assert (first_token_s <= end_s).all()
    assert not (reserve and run.preemptions)


REAL = [
    ("llama-3.1-8b", "l4", Setup()),
    ("llama-3.1-8b", "h100", Setup(engine="sglang", token_budget=512)),
    ("llama-3.1-8b", "h100", Setup(engine="trtllm", draft="heads")),
    ("qwen3-0.6b", "h100", Setup(eager=True, token_budget=512)),
    ("gpt-oss-20b", "h100", Setup()),
    ("llama-3.1-8b", "rtx-3060", Setup(weights="Q4_K_M", cpu_layers=8)),
]


@pytest.mark.parametrize(("model", "gpu", "setup"), REAL)
def test_real_step_times_give_the_plain_schedulers_means(model, gpu, setup):
    load = Load(input_tokens=3000, output_tokens=200, batch=40)
    deployment = deploy(model, gpu, setup)
    replica, config = (
        start_server(deployment, load).replica,
        scheduler_config(deployment, batch=False),
    )
    requests = draw(dataclasses.replace(load, lengths="uniform", spread=0.8), seed=1)
    layout = dataclasses.replace(replica.kv_layout, reuses_prefix=False)  # the plain one has none
    no_luck = dataclasses.replace(replica.coefficients, draft_spread=0)
    replica = dataclasses.replace(replica, kv_layout=layout, coefficients=no_luck)
    fast = play(replica, config, requests).replies
    _, first_s, end_s, _ = play_plainly(replica, config, requests, 1, step)
    assert fast.first_token_s == pytest.approx(first_s, rel=0.01)
    assert fast.end_s == pytest.approx(end_s, rel=0.01)


@pytest.mark.parametrize(("model", "gpu", "setup"), REAL)
def test_interpolated_runs_are_within_one_percent_of_their_steps(model, gpu, setup):
    replica = start_server(deploy(model, gpu, setup), Load()).replica
    times, rng = StepTimes(replica), random.Random(0)
    for _ in range(60):
        decodes, context = int(2 ** rng.uniform(0, 9)), 2 ** rng.uniform(4, 16)
        steps = rng.choice([1, 5, 100])
        each = [
            step(replica, decodes, context + i * replica.accept_length).seconds
            for i in range(steps)
        ]
        run_s = times.decode_s(decodes, context, steps)
        assert run_s == pytest.approx(sum(each), rel=0.01)
        assert times.decode_steps(decodes, context, run_s) == pytest.approx(steps)
        mixed_s = step(replica, decodes, context, 300, 50, 350).seconds
        prefill_s = times.prefill_s(decodes, context, num_tokens=300, num_prompts=1, position=200)
        assert prefill_s == pytest.approx(mixed_s, rel=1e-12)

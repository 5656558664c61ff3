"""The scheduler against a plain one that takes every step, on small random servers."""

import dataclasses
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from tokroof.analysis.simulate import scheduler_rules
from tokroof.core.batching import Lengths, front_end_s
from tokroof.core.server import start_server
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.core.step import step
from tokroof.engines.resolve import deploy
from tokroof.simulator import step_times
from tokroof.simulator.cluster import play
from tokroof.simulator.requests import Requests, draw
from tokroof.simulator.scheduler import Rules
from tokroof.simulator.step_times import StepTimes


class PlainServer:
    def __init__(self, m, rules, cost):
        self.m, self.rules, self.cost = m, rules, cost
        self.waiting, self.running, self.batch = [], [], []
        self.steps, self.until, self.preemptions = 0, math.inf, 0

    def size(self, tokens):
        return self.m.kv_layout.request_bytes(tokens + (self.m.kv_layout.block_tokens - 1) / 2)

    def has_room(self, requests, reserve):
        now = sum(self.size(r.length) for r in requests)
        final = sum(self.size(r.total) for r in requests)
        return len(requests) < 2 or now + reserve * (final - now) <= self.m.kv_cache_bytes

    def receive(self, r, now):
        self.waiting.append(r)
        if self.batch:  # `steps` counts the one under way
            r.ready = self.steps + int(
                self.m.coefficients.lag_steps + self.steps * 0.6180339887498949 % 1
            )
        else:
            self.until = now

    def first_tokens(self, now):
        for r in self.running:
            if not r.decodes and r.computed == r.length:
                r.decodes, r.length, r.first = True, r.length + 1, min(r.first, now)

    def advance(self, now):
        for r, chunk in self.batch:
            r.computed += chunk
            r.length += 0 if chunk else self.m.accept_length
        if not self.rules.together:
            self.first_tokens(now)
        ended = []
        while True:
            ended += [r for r in self.running if r.length >= r.total]
            self.running = [r for r in self.running if r.length < r.total]
            while not self.has_room(self.running, 0):
                r = self.running.pop()
                r.decodes, r.computed, r.length = False, r.cached, int(r.length)
                self.waiting.insert(0, r)
                self.preemptions += 1
            chunks = self.chunks()
            if chunks or all(r.decodes for r in self.running):
                break
            self.first_tokens(now)
        mixes = self.m.limits.mixed_batch and not self.rules.together
        decodes = [r for r in self.running if r.decodes and (mixes or not chunks)]
        self.batch = chunks + [(r, 0) for r in decodes]
        self.steps += bool(self.batch)
        self.until = now + self.time(decodes, chunks) if self.batch else math.inf
        return ended

    def chunks(self):
        policy = self.m.limits
        budget = policy.token_budget - policy.mixed_batch * sum(r.decodes for r in self.running)
        chunks = []
        for r in [r for r in self.running if not r.decodes] + self.waiting:
            left = r.length - r.computed
            if budget <= 0 or (chunks and not policy.chunked_prefill and left > budget):
                break
            if r in self.waiting:
                late = self.running and r.ready > self.steps
                full = len(self.running) == policy.max_seqs
                if late or full or not self.has_room([*self.running, r], self.rules.reserve):
                    break
                self.running.append(self.waiting.pop(0))
            if left:
                chunks.append((r, min(left, budget) if policy.chunked_prefill else left))
                budget -= chunks[-1][1]
        return chunks

    def time(self, decodes, chunks):
        context = sum(r.length for r in decodes) / max(len(decodes), 1)
        tokens = sum(chunk for _, chunk in chunks)
        middle = sum(chunk * (r.computed + chunk / 2) for r, chunk in chunks) / max(tokens, 1)
        half = tokens / max(len(chunks), 1) / 2
        return self.cost(
            self.m, len(decodes), context, tokens, middle - half, middle + half
        ).seconds


def play_plainly(m, rules, requests, count, cost):
    everyone = [
        SimpleNamespace(
            id=i, cached=cached, computed=cached, length=cached + prompt, decodes=False, ready=0,
            total=cached + prompt + output, first=math.inf,
            front=0 if rules.together else front_end_s(m, Lengths(cached, prompt, output)),
        )
        for i, (cached, prompt, output) in enumerate(np.transpose(requests[1:]).tolist())
    ]  # fmt: skip
    servers = [PlainServer(m, rules, cost) for _ in range(count)]
    sends, unsent = requests.sent_s.tolist(), list(everyone)
    while unsent or any(server.until < math.inf for server in servers):
        server = min(servers, key=lambda s: s.until)
        if sends and sends[0] <= server.until:
            r = unsent.pop(0)
            r.sent = sends.pop(0)
            min(servers, key=lambda s: len(s.waiting + s.running)).receive(r, r.sent)
            continue
        now = server.until
        for r in server.advance(now):
            r.end = now + r.front
            if len(sends) < len(unsent):
                sends = sorted([*sends, r.end])
    times = [(r.sent, r.first + r.front, r.end) for r in everyone]
    return *np.transpose(times), sum(server.preemptions for server in servers)


def toy_server(rng, **k):
    m = start_server(deploy("llama-3.1-8b", "h100"), Load()).replica
    budget = rng.choice([8, 32, 200])
    policy = dataclasses.replace(
        m.limits,
        token_budget=budget,
        max_seqs=rng.choice([1, 3, budget]),
        mixed_batch=rng.random() < 0.6,
        chunked_prefill=rng.random() < 0.7,
    )
    block_tokens, cache_bytes = rng.choice([1, 16]), rng.choice([500, 900, 1e5]) + 0.1
    layout = dataclasses.replace(
        m.kv_layout,
        block_tokens=block_tokens,
        full_token_bytes=rng.choice([0, 1, 2, 2]),
        window_token_bytes=rng.choice([0, 1]),
        window=40,
        state_bytes=rng.choice([0, 30]),
    )
    return dataclasses.replace(
        m,
        limits=policy,
        kv_layout=layout,
        kv_cache_bytes=cache_bytes,
        coefficients=dataclasses.replace(m.coefficients, **k),
    )


def toy_requests(rng, users=None):
    count = 40
    gaps = [rng.expovariate(rng.choice([5, 500])) for _ in range(count)]
    columns = [(rng.choice([0, 9]), rng.randint(1, 70), rng.randint(1, 60)) for _ in range(count)]
    return Requests(np.zeros(users) if users else np.cumsum(gaps), *np.transpose(columns).copy())


def use_cost(monkeypatch, seconds):
    def cost(m, decodes, context, prompt=0, start=0, end=0):
        return SimpleNamespace(seconds=seconds(decodes, context, prompt, (start + end) / 2))

    monkeypatch.setattr(step_times, "step", cost)
    monkeypatch.setattr(step_times, "_rounded", float)
    return cost


@pytest.mark.parametrize("seed", range(200))
def test_jumping_over_steps_changes_no_request_time(seed, monkeypatch):
    rng = random.Random(seed)
    lag = rng.choice([0, 0.3, 1, 2.4])
    m = toy_server(rng, lag_steps=lag)
    m = dataclasses.replace(m, accept_length=rng.choice([1, 1, 2.75]))
    kind = rng.choice(["rate", "rate", "users", "batch"])
    requests = toy_requests(rng, {"users": rng.randint(1, 12), "batch": 40}.get(kind))
    rules = Rules(rng.choice([0, 0, 0.5, 1]), together=kind == "batch" and rng.random() < 0.7)
    a, b, c, d, e = (rng.uniform(1, 2) for _ in range(5))

    def seconds(decodes, context, prompt, position):
        # A run of chunks counts as even steps in placing an arrival, which only a lag can tell.
        grows = not (prompt and lag)
        attention = 1e-6 * grows * (d * decodes * context + e * prompt * position)
        return 1e-3 * a + 1e-4 * (b * decodes + c * prompt) + attention

    cost, count = use_cost(monkeypatch, seconds), rng.choice([1, 1, 3])
    fast = play(m, rules, requests, count)
    *times, preemptions = play_plainly(m, rules, requests, count, cost)
    assert np.array(fast[:3]) == pytest.approx(np.array(times), abs=1e-9)
    assert fast.preemptions == preemptions


@pytest.mark.parametrize("seed", range(40))
def test_every_token_is_computed_once_unless_preempted(seed, monkeypatch):
    rng = random.Random(seed)
    use_cost(monkeypatch, lambda decodes, context, prompt, position: decodes + prompt)
    m, requests = toy_server(rng), toy_requests(rng, users=40)
    reserve = rng.choice([0, 0, 1])
    run = play(m, Rules(reserve, together=False), requests)
    front_s = front_end_s(m, Lengths(*requests[1:]))
    # At a second a token, the run's length counts them. A reply's last token is never fed back.
    tokens = (requests.prompt + requests.output - 1).sum() + run.recomputed_tokens
    assert (run.end_s - front_s).max() == pytest.approx(tokens)
    assert (run.sent_s < run.first_s).all()
    assert (run.first_s <= run.end_s).all()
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
    d = deploy(model, gpu, setup)
    m, rules = start_server(d, load).replica, scheduler_rules(d, batch=False)
    requests = draw(load, "uniform", 0.8, seed=1)
    fast = play(m, rules, requests)
    _, first_s, end_s, _ = play_plainly(m, rules, requests, 1, step)
    assert fast.first_s == pytest.approx(first_s, rel=0.01)
    assert fast.end_s == pytest.approx(end_s, rel=0.01)


@pytest.mark.parametrize(("model", "gpu", "setup"), REAL)
def test_interpolated_runs_are_within_one_percent_of_their_steps(model, gpu, setup):
    m = start_server(deploy(model, gpu, setup), Load()).replica
    times, rng = StepTimes(m, 100_000), random.Random(0)
    for _ in range(60):
        decodes, context = int(2 ** rng.uniform(0, 9)), 2 ** rng.uniform(4, 16)
        steps = rng.choice([1, 5, 100])
        each = [step(m, decodes, context + i * m.accept_length).seconds for i in range(steps)]
        run_s = times.decode_s(decodes, context, steps)
        assert run_s == pytest.approx(sum(each), rel=0.01)
        assert times.decode_steps(decodes, context, run_s) == pytest.approx(steps)
        mixed_s = step(m, decodes, context, 300, 50, 350).seconds
        assert times.prompt_s(decodes, context, 300, 1, 200) == pytest.approx(mixed_s, rel=0.01)

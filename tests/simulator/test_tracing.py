"""The simulator's flattened step against the predictor's own."""

import random

import pytest

from tokroof.core.server import start_server
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.core.step import step
from tokroof.engines.resolve import deploy
from tokroof.simulator.step_times import StepTimes
from tokroof.simulator.tracing import TERMS, flatten

# Between them, these take every operation and every structure that a step may have.
DEPLOYMENTS = [
    ("llama-3.1-70b", "l40s", Setup(tp=2, pp=2, draft="eagle3")),
    ("gemma-3-12b", "h100", Setup(engine="sglang")),
    ("qwen3-next-80b-a3b", "h200", Setup(tp=2, ep=2, eager=True)),
    ("gpt-oss-120b", "4090", Setup(engine="llamacpp", cpu_experts=30)),
    ("qwen3-32b", "3090+3060", Setup(weights="Q4_K_M")),
    ("deepseek-v4-flash", "b200", Setup(dp=8, draft="dspark")),
    ("kimi-k3", "b300", Setup(tp=8, draft="dspark")),
    ("deepseek-r1", "h200", Setup(dp=16, draft="mtp", batch_overlap=True)),
    ("deepseek-v3.2", "b200", Setup(engine="sglang", tp=2, dp=4)),
]


@pytest.mark.parametrize(("model", "gpu", "setup"), DEPLOYMENTS)
def test_a_flattened_step_takes_the_time_of_the_step_itself(model, gpu, setup):
    replica = start_server(deploy(model, gpu, setup), Load()).replica
    times, rng = StepTimes(replica), random.Random(0)
    for _ in range(100):
        decodes, tokens = (int(2 ** rng.uniform(0, 13)) for _ in range(2))
        decodes, tokens = rng.choice([(decodes, tokens), (decodes, 0), (0, tokens)])
        context, start = (2 ** rng.uniform(4, 17) for _ in range(2))
        piece, busiest = (start, start + tokens), (-(-decodes // 3), tokens)
        own_s = step(replica, decodes, context, tokens, *piece, busiest).seconds
        assert times.ranks_s((decodes, tokens), busiest, context, piece) == pytest.approx(
            own_s, rel=1e-12
        )
        own_s = step(replica, decodes, context, tokens, *piece).seconds
        flat_s = times.prefill_s(
            decodes, context, num_tokens=tokens, num_prompts=1, position=start + tokens / 2
        )
        assert flat_s == pytest.approx(own_s, rel=1e-9)


def test_operands_keep_their_order_and_their_signs():
    def formula(x, y):
        mixed = (3 - x) / (y - 5) + 2 / x + 2**y + (-2) ** TERMS.floor(x) + 0 * x + 1 * y
        mixed = mixed + TERMS.where((x == 2) | (y != abs(y)), -x, 1)
        return mixed + TERMS.where((x >= 2) & (y <= 1), TERMS.exp(y), TERMS.log(TERMS.ceil(x)))

    flat = flatten(formula)
    for inputs in [(2.5, 1), (2, -3.5), (1.5, 0), (7, 4)]:
        assert flat(*inputs) == formula(*inputs)


def test_a_formula_that_branches_on_a_value_is_refused():
    with pytest.raises(TypeError, match=r"use xp\.where"):
        flatten(lambda x: x if x > 1 else 1)

"""A step is its operations, and a replica is its stages."""

import dataclasses

import pytest

from tokroof import Load, Setup, estimate, explain
from tokroof.core import step as step_module
from tokroof.core.ops import OPERATIONS, Limit, OpTime
from tokroof.core.server import start_server
from tokroof.core.step import step
from tokroof.engines.resolve import deploy

SETUPS = [
    Setup(),
    Setup(tp=2, pp=2, draft="heads"),
    Setup(weights="Q4_K_M", cpu_layers=5, cpu_experts=20),
]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("batch", [(1, 500), (40, 500, 300, 0, 600), (0, 0, 8, 100, 108)])
def test_the_operations_add_up_to_the_step(setup, batch):
    timed = step(start_server(deploy("qwen3-30b-a3b", "h100", setup), Load()).replica, *batch)
    assert sum(op.seconds for op in timed.ops) == pytest.approx(timed.seconds)
    assert sum(timed.seconds_by_limit().values()) == pytest.approx(timed.seconds)


def test_a_new_operation_reaches_the_estimate_and_its_working(monkeypatch):
    def pause(gpu, batch):
        return OpTime("pause", bytes=0, flops=1e9, seconds=0.5, limit=Limit.COMPUTE)

    monkeypatch.setattr(step_module, "OPERATIONS", (*OPERATIONS, pause))
    result = estimate("llama-3.1-8b", "h100", Load(input_tokens=517), Setup(max_seqs=517))
    assert result.tpot_ms > 500
    assert result.bottleneck == "compute"
    assert {term.name: term.ms for term in explain(result).decode.terms}["pause"] == 500


def test_a_slower_card_in_one_stage_slows_only_that_stages_layers():
    deployment = deploy("llama-3.1-8b", "3090", Setup(weights="Q8_0", gpu_count=4))
    *fast, last = deployment.stages
    peaks = dataclasses.replace(
        last.peaks, bandwidth_bytes_s=last.peaks.bandwidth_bytes_s / 3, cores=last.peaks.cores / 3
    )
    mixed = dataclasses.replace(deployment, stages=(*fast, dataclasses.replace(last, peaks=peaks)))

    def read_s(deployment, name):
        timed = step(start_server(deployment, Load()).replica, 1, 500)
        return sum(op.read_s for op in timed.ops if op.name == name)

    assert [stage.layers for stage in deployment.stages] == [8, 8, 8, 8]
    for name, slowdown in (("dense matmuls", 3 / 4 + 3 / 4), ("output head", 3)):
        assert read_s(mixed, name) == pytest.approx(slowdown * read_s(deployment, name))

import json
from dataclasses import dataclass

import pytest

from tokroof.benchmark.metrics import Summary, summarize
from tokroof.report.export import to_json

# Sent, first token, end, tokens in, tokens out. The third has one token; the fourth failed.
WORKED = [
    (0.0, 0.1, 1.1, 100, 11),
    (1.0, 1.3, 1.5, 200, 5),
    (2.0, 2.2, 2.2, 300, 1),
    (3.0, None, 4.0, 900, 7),
]


def worked(**options):
    return summarize(*zip(*WORKED, strict=True), **options)


def test_tpot_leaves_out_ttft_and_one_token_replies():
    summary = worked()
    assert summary.ttft_ms.mean == pytest.approx(200)
    assert summary.tpot_ms.mean == pytest.approx((100 + 50) / 2)
    assert summary.e2e_ms.p50 == pytest.approx(500)
    assert summary.percentile("ttft_ms", 75) == pytest.approx(250)


def test_a_failed_request_takes_time_and_adds_no_tokens():
    summary = worked()
    assert (summary.requests, summary.failed, summary.duration_s) == (4, 1, 4)
    assert (summary.total_tok_s, summary.requests_per_s) == (17 / 4, 3 / 4)
    assert summary.input_tokens == 200


@pytest.mark.parametrize(
    ("ttft", "tpot", "good"),
    [(None, None, None), (0.25, None, 2), (None, 0.06, 2), (0.25, 0.06, 1)],
)
def test_goodput_counts_requests_within_every_limit(ttft, tpot, good):
    assert worked(ttft_limit_s=ttft, tpot_limit_s=tpot, duration_s=1).goodput_per_s == good


@pytest.mark.parametrize("columns", [[[]] * 5, [[0], [None], [None], [5], [0]]])
def test_a_run_without_a_success_has_no_latencies(columns):
    summary = summarize(*columns)
    assert (summary.total_tok_s, summary.ttft_ms, summary.output_tokens) == (0, None, None)
    assert summary.percentile("tpot_ms", 95) is None


def test_a_subclass_has_flat_json_without_the_samples():
    @dataclass(frozen=True, kw_only=True)
    class Level(Summary):
        users: int

    data = json.loads(to_json(Level(**worked().values(), users=8)))
    assert (data["users"], data["requests"], "samples" in data) == (8, 4, False)
    assert list(data["ttft_ms"]) == ["mean", "p50", "p90", "p99"]


def test_vllms_own_requests_give_vllms_own_summary(shared):
    run = json.loads((shared / "samples/vllm/cpu-smollm2-v0.35.json").read_text())
    first = [sent + ttft for sent, ttft in zip(run["start_times"], run["ttfts"], strict=True)]
    end = [time + sum(gaps) for time, gaps in zip(first, run["itls"], strict=True)]
    lengths = run["input_lens"], run["output_lens"]
    summary = summarize(run["start_times"], first, end, *lengths, duration_s=run["duration"])
    assert summary.total_tok_s == pytest.approx(run["output_throughput"])
    for name, stats in (("ttft", summary.ttft_ms), ("tpot", summary.tpot_ms)):
        expected = [run[f"{kind}_{name}_ms"] for kind in ("mean", "median", "p99")]
        assert [stats.mean, stats.p50, stats.p99] == pytest.approx(expected, rel=1e-5)

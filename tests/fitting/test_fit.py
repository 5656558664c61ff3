"""Scoring, fitting, and the accuracy of what ships."""

import csv
import json
import math
import random

import numpy as np
import pytest

from tokroof import Load, Setup, estimate, score
from tokroof.core.predict import predict
from tokroof.fitting import capacity, widths
from tokroof.fitting.refit import usable_samples
from tokroof.fitting.score import figure
from tokroof.fitting.speed import SpeedFit, with_constants
from tokroof.fitting.table import METRICS, read_measurements
from tokroof.inputs.constants import all_constants, definitions, fitted

HEADER = "source,model,gpu,mode,concurrency,input_tokens,output_tokens,tpot_ms,ttft_ms,notes"

# Median and 90th-percentile error of the shipped constants on the rows that they were fitted
# to. It guards against a change that makes them worse; docs/accuracy.md has the held-out figures.
CEILINGS = {"tpot_ms": (0.08, 0.34), "output_tok_s": (0.081, 0.54), "ttft_ms": (0.148, 0.57)}


@pytest.fixture(scope="module")
def tables(shared):
    return shared / "measurements" / "scored", shared / "models" / "configs"


@pytest.fixture(scope="module")
def samples(tables):
    return usable_samples(read_measurements([tables[0]], tables[1]), fitted()["constants"])


def write(path, *rows):
    path.write_text("\n".join([HEADER, *rows]), encoding="utf-8")
    return path


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_shipped_constants_have_not_got_worse(shared, tables):
    result = score([tables[0], shared / "measurements" / "more"], tables[1])
    assert result.answered >= 0.99 * result.rows
    for metric, (median, p90) in CEILINGS.items():
        assert result.metrics[metric].median <= median
        assert result.metrics[metric].p90 <= p90


def test_logged_kv_capacities_are_matched(shared, tables):
    logs = capacity.read_capacities(shared / "measurements" / "kv-capacity.csv", tables[1])
    gaps = [
        (log, abs(log.predicted_bytes(fitted()["constants"]) - log.logged_bytes)) for log in logs
    ]
    assert len(gaps) == 52
    assert np.median([gap / log.logged_bytes for log, gap in gaps]) < 0.01
    for log, gap in gaps:
        assert log.version < (0, 15) or gap <= max(2**30, 0.05 * log.logged_bytes)


def test_every_constant_is_defined_fitted_and_within_its_bounds():
    constants = all_constants()
    assert len(constants) <= 260
    assert fitted()["constants"].keys() == {constant.name for constant in constants}
    for constant in constants:
        assert constant.low <= constant.prior <= constant.high
        assert 0.999 * constant.low <= fitted()["constants"][constant.name] <= 1.001 * constant.high
    assert all(each.unit and each.meaning for each in definitions().values())


@pytest.mark.slow
def test_a_factor_that_one_team_alone_supports_has_a_neutral_prior(shared, tables):
    folders = [shared / "measurements" / name for name in ("scored", "more", "clusters")]
    rows = usable_samples(read_measurements(folders, tables[1]), fitted()["constants"])
    problem = SpeedFit([sample for sample in rows if sample.is_fitted])
    logs = problem.priors.copy()
    logs[: len(all_constants())] = np.log([fitted()["constants"][c.name] for c in all_constants()])
    support = problem.support(logs)
    alone = [c for c in all_constants() if support.get(c.name) == 1 and not c.is_base]
    assert alone
    assert [constant.name for constant in alone if constant.prior != 1] == []


def test_each_source_counts_once_in_its_class(tmp_path):
    tpot = estimate("llama-3.1-8b", "h100", Load(users=8)).tpot_ms
    ratios = [("a", 1.01)] * 9 + [("b", 1.1), ("c", 5)]
    rows = [f"{name},llama-3.1-8b,h100,closed,8,512,256,{tpot / ratio},," for name, ratio in ratios]
    others = ["d,qwen3-30b-a3b,h100,closed,8,512,256,9,,", "e,qwen3-8b,m4-max,closed,1,512,256,9,,"]
    classes = score(write(tmp_path / "t.csv", *rows, *others)).classes
    assert list(classes) == ["Server, dense", "Server, modern", "Local"]
    dense = classes["Server, dense"]["tpot_ms"]
    assert (dense.sources, dense.rows) == (3, 11)
    assert (dense.median, dense.coverage) == pytest.approx((0.1, 2 / 3))


@pytest.mark.parametrize(
    ("column", "cell"),
    [("dp", "8"), ("prefill_pp", "2"), ("speculative", "ngram"), ("speculative", "draft")],
)
def test_a_row_with_a_feature_that_we_lack_is_unanswered(tmp_path, column, cell):
    path = tmp_path / "t.csv"
    row = "llama-3.1-8b,h100,8,512,256,9"
    path.write_text(
        f"model,gpu,concurrency,input_tokens,output_tokens,tpot_ms,{column}\n{row},{cell}\n{row},"
    )
    assert [each.line for each in score(path).unanswered] == [2]


def test_an_unnamed_draft_is_the_models_published_one_and_called_a_guess(tmp_path):
    path = tmp_path / "t.csv"
    rows = (f"kimi-k3,b300,8,8,512,256,9,{kind}\n" for kind in ("draft", "dspark", ""))
    header = "model,gpu,tp,concurrency,input_tokens,output_tokens,tpot_ms,speculative\n"
    path.write_text(header + "".join(rows))
    result = score(path)
    unnamed, named, plain = (row["pred_tpot_ms"] for row in result.predictions)
    assert unnamed == named != plain
    assert [note.startswith("A guess: in 1 row ") for note in result.notes] == [True]


def test_a_row_has_the_spare_experts_without_which_it_could_not_have_run(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(
        "model,gpu,engine,dp,ep,concurrency,input_tokens,output_tokens,tpot_ms\n"
        + "".join(f"deepseek-r1,gb200,sglang,{n},{n},256,512,256,9\n" for n in (24, 32, 48))
    )
    runs = [row.question()[0] for row in read_measurements([path], None)]
    assert [run.layout.redundant_experts for run in runs] == [8, None, 32]
    assert any("A guess: 8 spare experts" in each for each in runs[0].warnings)


def test_errors_are_relative_and_an_unanswered_row_counts_as_wholly_wrong(tmp_path):
    tpot = estimate("llama-3.1-8b", "h100", Load(users=8)).tpot_ms
    rows = [f"a,llama-3.1-8b,h100,closed,8,512,256,{tpot / ratio},," for ratio in (1.1, 0.8)]
    result = score(write(tmp_path / "t.csv", *rows, "b,llama-3.1-8b,h1000,closed,8,512,256,9,,"))
    errors = result.metrics["tpot_ms"]
    assert (errors.median, errors.mean, errors.p90, errors.bias) == pytest.approx(
        (0.2, 1.3 / 3, 1, -0.05)
    )
    assert [(row.line, "h1000" in row.reason) for row in result.unanswered] == [(4, True)]
    assert result.by["source"]["b"]["tpot_ms"].median == 1


def test_out_repeats_each_row_and_predicts_it_from_the_question_alone(tmp_path, cli):
    table = write(
        tmp_path / "t.csv",
        "a,llama-3.1-8b,h100,static,4,512,1,,50,=cmd()",
        "b,llama-3.1-8b,h100,static,4,512,1,77,9000,eager fp8",
    )
    assert cli("score", table, "--out", tmp_path / "out.csv").status == 0
    first, second = read(tmp_path / "out.csv")
    assert list(first)[:10] == HEADER.split(",")
    assert first["notes"] == "'=cmd()"
    for metric in METRICS:
        low, value, high = (float(first[f"pred_{metric}{end}"]) for end in ("_low", "", "_high"))
        assert low <= value <= high
        assert float(second[f"pred_{metric}"]) == value
    alone = estimate("llama-3.1-8b", "h100", Load(batch=4, output_tokens=1), Setup())
    assert float(first["pred_ttft_ms"]) == alone.ttft_ms


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("a,llama-3.1-8b,h100,closed,8,512,256,fast,,", ["line 2", "tpot_ms"]),
        ("Total,,,,16,1024,512,20,,", ["line 2", "totals"]),
        ("", ["no rows"]),
    ],
)
def test_a_broken_table_is_refused(tmp_path, cli, row, words):
    cli("score", write(tmp_path / "t.csv", row)).refused(*words)


@pytest.mark.parametrize(
    "day", ["2024-05-24", "24.05.2024", "5/24/2024", "45436", "2024-05", "2024"]
)
def test_a_date_as_a_spreadsheet_saves_it_gives_that_days_engine(tmp_path, day):
    path = tmp_path / "t.csv"
    path.write_text(
        f"model,gpu,concurrency,input_tokens,output_tokens,date\nllama-2-7b,l4,1,8,8,{day}"
    )
    deployment, _ = read_measurements([path], None)[0].question()
    assert "vllm-v0" in deployment.tags


def test_a_negative_length_is_not_answered(tmp_path):
    result = score(write(tmp_path / "t.csv", "a,llama-3.1-8b,h100,closed,8,-512,256,9,,"))
    assert "--input is -512" in result.unanswered[0].reason


def test_a_damaged_table_is_scored_or_refused(tmp_path, cli):
    chance = random.Random(7)
    sound = {
        "model": "llama-3.1-8b", "gpu": "h100", "engine": "vllm", "engine_version": "", "date": "",
        "weights": "", "weights_gib": "", "kv_dtype": "", "backend": "", "gpu_count": "", "tp": "",
        "pp": "", "ep": "", "max_seqs": "", "token_budget": "", "memory_fraction": "", "eager": "",
        "mode": "", "concurrency": "8", "request_rate": "", "arrivals": "", "requests": "",
        "input_tokens": "512", "output_tokens": "64", "context_tokens": "", "tpot_ms": "9",
    }  # fmt: skip
    cells = [
        "", "0", "1", "2", "-1", "0.4", "1e6", "1e308", "1e-320", "nan", "#REF!", "1,5", '"', "\n",
        "open", "static", "offline", "llamacpp", "fp8", "99/99/99", "46000", "\u0663", "../x",
    ]  # fmt: skip
    statuses = set()
    for _ in range(400):
        row = sound | {key: chance.choice(cells) for key in chance.sample(list(sound), 2)}
        path = tmp_path / "t.csv"
        path.write_text(f"{';'.join(row)}\n{';'.join(row.values())}", encoding="utf-8")
        ran = cli("score", path, *chance.choice([["--json"], ["--csv"], []]))
        statuses.add(ran.status)
        if ran.status:
            ran.refused()
    assert statuses == {0, 2}


def test_the_fit_runs_the_predictors_own_formulas(samples):
    some = [sample for sample in samples if sample.is_fitted][::7]
    problem = SpeedFit(some)
    logs = problem.priors.copy()
    logs[: len(all_constants())] = np.log([fitted()["constants"][c.name] for c in all_constants()])
    one_by_one = [
        math.log(
            figure(s.measurement, predict(s.deployment, s.load), metric).value
            / s.measurement.measured[metric]
        )
        for s in some
        for metric in METRICS
        if metric in s.measurement.measured
    ]
    assert problem.errors(logs) == pytest.approx(one_by_one, abs=1e-4)


def test_the_fit_finds_a_planted_constant_and_ignores_rows_left_out(samples):
    some = [s for s in samples if not (s.load.rate or s.measurement.is_median)][::10]
    planted = {"step_s = vllm-v0": 3e-3}
    problem, used = SpeedFit(some), np.arange(len(some)) % 3 > 0
    for i, sample in enumerate(some):
        truth = predict(with_constants(sample.deployment, planted), sample.load)
        problem.measured[i] = np.log([getattr(truth, name) for name in METRICS.values()])
    problem.measured[~used] += 0.2
    found = problem.constants(problem.solve(used))
    assert found["step_s = vllm-v0"] == pytest.approx(3e-3, rel=0.15)
    assert found["bandwidth_share = all"] == pytest.approx(0.88, rel=0.03)


def test_range_widths_find_the_80th_percentile_of_each_regime():
    rng = np.random.default_rng(1)
    misses = [
        widths.Miss(f"s{i % 5}", regime, rng.normal(0, sigma))
        for i in range(2000)
        for regime, sigma in (((), 0.1), (("queued",), 0.3))
    ]
    found = widths.fit_widths(misses, "tpot_ms")
    assert found["all"] == pytest.approx(1.28 * 0.1, rel=0.3)
    assert found["all"] * found["queued"] == pytest.approx(1.28 * 0.3, rel=0.3)


def test_refit_writes_a_whole_file_and_cross_validates(shared, tables, tmp_path, cli):
    for name in ("t4-misc", "qwen3-speed", "mac-llm-bench", "llamacpp-apple"):
        lines = (tables[0] / f"{name}.csv").read_text(encoding="utf-8").splitlines()
        (tmp_path / f"{name}.csv").write_text("\n".join(lines[:25]), encoding="utf-8")
    logs = (shared / "measurements" / "kv-capacity.csv").read_text(encoding="utf-8").splitlines()
    (tmp_path / "logs.txt").write_text("\n".join(logs[:5]), encoding="utf-8")
    out, chart = tmp_path / "fitted.json", tmp_path / "chart.svg"
    flags = ("--configs", tables[1], "--capacities", tmp_path / "logs.txt", "--chart", chart)
    answer = cli("refit", tmp_path, *flags, "--out", out, "--json").json
    assert answer["answered"] == answer["rows"] == 75
    assert 0 < answer["sources"]["metrics"]["tpot_ms"]["median"] < 0.5
    written = json.loads(out.read_text(encoding="utf-8"))
    assert written.keys() == fitted().keys()
    assert written["constants"].keys() == fitted()["constants"].keys()
    assert {known["source"] for known in written["references"]} == {"mac-llm-bench, MIT"}
    assert chart.read_text(encoding="utf-8").count("predicted (") == 3

"""From a table's row to the deployment and the load that it describes.

Nothing here reads a measured value or a remark. A row that uses a feature which the predictor
lacks is refused, and never answered as if the feature were off.
"""

import contextlib
import dataclasses
import re
from typing import Any

from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.device import Device
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.profile import ProfileSpec
from tokroof.core.specs.setup import DRAFT_HEAD_KINDS, DSPARK, Setup, table_columns
from tokroof.engines.host import usual_cpu
from tokroof.engines.resolve import deploy_measured
from tokroof.engines.stages import PCIE_BYTES_S
from tokroof.errors import InputError
from tokroof.inputs.hardware.catalog import load_device
from tokroof.inputs.models.dspark import drafts_for
from tokroof.inputs.tables import Row

# Tables say `sharegpt` for natural lengths. Its replies' deviation is about 0.9 of their mean.
_NATURAL_LENGTHS = {"lengths": "lognormal", "spread": 0.9}
# Its own replies average about 200 tokens. A run with a higher mean let the model write up to a
# cap, or set the length itself, and either way has no long tail.
_NATURAL_MEAN_REPLY_BELOW = 250
_CAPPED_LENGTHS = {"lengths": "uniform", "spread": 0.5}
_PCIE = re.compile(r"([1-6])(?:\.0)?\s*x\s*(1|2|4|8|16)")
_STATISTICS = ("", "mean", "median")
_OLLAMA = "ollama"


def count(row: Row, column: str) -> int | None:
    """A cell as a whole number. Means are rounded."""
    value = row.number(column, whole=True)
    return None if value is None else round(value)


def load_mode(row: Row) -> str:
    """static, closed, open or offline."""
    return row.text("mode").lower() or ("open" if row.text("request_rate") else "closed")


def read_deployment(row: Row, model: Model, profile: ProfileSpec | None) -> Deployment:
    """What was run. It raises `InputError` where the row can't be answered."""
    if (count(row, "prefill_pp") or 1) > 1:
        raise InputError("tokroof doesn't model a pipeline of a prefill worker's own.")
    device = _with_pcie(load_device(row.text("gpu")), row)

    cells = {name: _cell(row, name, kind.holds) for name, kind in table_columns().items()}
    options = {name: value for name, value in cells.items() if value is not None}
    if row.text("engine_version").lower().startswith(_OLLAMA):
        options["engine"] = _OLLAMA
    if device.kind == "cpu":  # all of its layers are on the CPU, which is no offload
        options |= {"cpu_layers": 0, "cpu_experts": 0}
    if options.get("cpu_layers") or options.get("cpu_experts"):
        options["host"] = _host(row)
    setup = Setup(engine_date=_date(row), profile=profile, draft=_draft(row, model), **options)
    deployment = deploy_measured(model, device, setup)
    pools, stated = deployment.disaggregation, count(row, "prefill_gpu_count")
    if stated and stated != (pools.prefill.layout.gpus if pools else 0):
        raise InputError(
            f"Its prefill_gpu_count is {stated}; give prefill_workers, and a prefill_tp and "
            "prefill_dp whose product is that."
        )
    return deployment


def read_load(row: Row) -> Load:
    """What was sent."""
    mode, users, requests = load_mode(row), count(row, "concurrency"), count(row, "requests")
    arrivals = row.text("arrivals").lower().replace("constant", "even") or "poisson"
    kinds: dict[str, dict[str, Any]] = {
        "static": {"batch": users},
        # These queue at a server, unlike a static batch, which some engines run in process.
        "offline": {"users": requests or users, "requests": requests or users},
        "closed": {"users": users, "requests": requests},
        "open": {"rate": row.number("request_rate"), "requests": requests, "arrivals": arrivals},
    }
    if mode not in kinds:
        raise row.error(f"mode is {mode!r}; write one of {', '.join(kinds)}.")
    amount, *_ = kinds[mode].values()
    input_tokens, output_tokens = count(row, "input_tokens"), count(row, "output_tokens")
    if amount is None:
        column = {"open": "request_rate", "offline": "requests"}.get(mode, "concurrency")
        raise InputError(f"Its mode is {mode}, but it has no {column}; fill that in.")
    if input_tokens is None or output_tokens is None:
        raise InputError("It lacks its input_tokens or output_tokens; fill them in.")
    if (statistic := row.text("statistic").lower()) not in _STATISTICS:
        raise InputError(f"Its statistic is {statistic!r:.40}; write mean or median.")
    input_tokens = input_tokens or 1  # llama-bench writes 0 for its one start token
    return Load(
        input_tokens=input_tokens,
        output_tokens=output_tokens or 1,
        context_tokens=count(row, "context_tokens") or 0,
        prefix_hit=(count(row, "cached_prefix_tokens") or 0) / input_tokens,
        **_lengths(row, output_tokens),
        **kinds[mode],
    )


def has_natural_lengths(row: Row) -> bool:
    """Whether its lengths are those of real text, with a long tail."""
    return row.text("lengths").lower() in ("sharegpt", "lognormal")


def _lengths(row: Row, mean_reply: int) -> dict[str, Any]:
    kind, spread = row.text("lengths").lower() or "fixed", row.number("spread")
    stated: dict[str, Any] = {"lengths": kind}
    if kind == "sharegpt":
        is_capped = spread is None and mean_reply >= _NATURAL_MEAN_REPLY_BELOW
        stated = _CAPPED_LENGTHS if is_capped else _NATURAL_LENGTHS
    return stated if spread is None else stated | {"spread": spread}


def has_unnamed_draft(row: Row) -> bool:
    """Whether it says that a draft model ran, which a table has no column to name."""
    return row.text("speculative").lower() == "draft"


def _draft(row: Row, model: Model) -> str | None:
    if has_unnamed_draft(row) and drafts_for(model):
        return DSPARK
    kind = row.text("speculative").lower()
    if kind and kind not in DRAFT_HEAD_KINDS:
        raise InputError(f"tokroof can't model {kind!r:.40} speculation from a table's row.")
    return kind or None


def _with_pcie(device: Device, row: Row) -> Device:
    """The card in the slot that the row states, where that is slower than the card's own link."""
    if device.cards:
        return dataclasses.replace(device, cards=tuple(_with_pcie(c, row) for c in device.cards))
    if not (text := row.text("pcie")) or not device.link.startswith("pcie"):
        return device
    if not (match := _PCIE.fullmatch(text.lower())):
        raise row.error(f"pcie is {text!r:.40}; write it as 4.0x16.")
    generation, lanes = int(match[1]), int(match[2])
    rate = PCIE_BYTES_S * 2 ** (generation - 4) * lanes / 16
    if rate >= (device.link_bytes_s or PCIE_BYTES_S):
        return device
    return dataclasses.replace(device, link=f"pcie{generation}x{lanes}", link_bytes_s=rate)


def _host(row: Row) -> Device | None:
    """The default CPU, with the memory bandwidth that the row states."""
    if not (gb_s := row.number("host_bandwidth_gb_s")):
        return None
    if gb_s < 0:
        raise row.error(f"host_bandwidth_gb_s is {gb_s:g}; write a positive number, or nothing.")
    host = load_device(usual_cpu(gb_s * 1e9), row.number("host_memory_gb"))
    return dataclasses.replace(host, bandwidth_bytes_s=gb_s * 1e9)


def _cell(row: Row, column: str, holds: type) -> Any:
    """A cell as a value of this type, or None if it is empty."""
    if holds is str:
        return row.text(column) or None
    if holds is bool:
        return row.truth(column)
    return count(row, column) if holds is int else row.number(column)


def _date(row: Row) -> str | None:
    """A day however it is written. Anything else, such as a year or a month, stays as it is."""
    with contextlib.suppress(InputError):
        if day := row.date("date"):
            return day.isoformat()
    return row.text("date") or None

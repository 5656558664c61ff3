"""The choices that a user makes in running a model."""

from dataclasses import dataclass
from os import PathLike

from tokroof.core.specs.device import MAX_GPUS, Device
from tokroof.core.specs.load import MAX_TOKENS, MAX_USERS, Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.profile import ProfileSpec
from tokroof.errors import InputError
from tokroof.units import check_count, check_range, flag

DRAFT_HEADS = "heads"


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """One replica's options. None takes the engine's or the checkpoint's default."""

    gpu_count: int | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    engine: str | None = None
    engine_version: str | None = None
    engine_date: str | None = None  # tells the generation where the version doesn't
    weights: str | None = None
    weights_gib: float | None = None  # the file's real size, for mixes that no rule gives
    kv_dtype: str | None = None
    max_seqs: int | None = None
    token_budget: int | None = None
    memory_fraction: float | None = None
    max_context: int | None = None
    memory: float | None = None  # GB, for a device that is sold in several sizes
    backend: str | None = None
    flash_attention: bool | None = None
    eager: bool = False
    price: float | None = None  # dollars an hour for all of the replica's GPUs
    prices: str | PathLike[str] | None = None  # a price table that overrides the shipped one
    profile: ProfileSpec | str | PathLike[str] | None = None
    draft: Model | str | None = None  # speculative decoding: a draft model, or "heads"
    draft_tokens: int | None = None
    acceptance: float | None = None
    cpu_layers: int = 0  # llama.cpp: whole layers kept on the CPU
    cpu_experts: int = 0  # llama.cpp: layers whose experts are kept on the CPU
    host: Device | str | None = None  # the CPU that they run on

    def __post_init__(self) -> None:
        for name in ("gpu_count", "tp", "pp", "ep"):
            check_count(name, getattr(self, name), 1, MAX_GPUS)
        check_range("weights_gib", self.weights_gib, 1e-3, 1e5)
        check_count("max_seqs", self.max_seqs, 1, MAX_USERS)
        check_count("token_budget", self.token_budget, 1, MAX_TOKENS)
        check_range("memory_fraction", self.memory_fraction, 0.01, 1)
        check_count("max_context", self.max_context, 2, 3 * MAX_TOKENS)
        check_range("memory", self.memory, 0.1, 1e5)
        check_range("price", self.price, 1e-6, 1e6)
        check_count("draft_tokens", self.draft_tokens, 1, 64)
        check_range("acceptance", self.acceptance, 0, 1)
        check_count("cpu_layers", self.cpu_layers, 0, 10_000)
        check_count("cpu_experts", self.cpu_experts, 0, 10_000)
        for name in ("draft_tokens", "acceptance"):
            if getattr(self, name) is not None and self.draft is None:
                raise InputError(f"{flag(name)} needs --draft MODEL or --draft heads.", field=name)
        if self.host is not None and not (self.cpu_layers or self.cpu_experts):
            raise InputError("--host needs --cpu-layers or --cpu-experts.", field="host")

    def check_context(self, load: Load) -> None:
        """Refuse a request that is longer than `max_context`."""
        if self.max_context and self.max_context < load.total_tokens:
            raise InputError(
                f"A request of {load.total_tokens:,} tokens is longer than --max-context "
                f"{self.max_context:,}; raise it, or shorten the request.",
                field="max_context",
            )

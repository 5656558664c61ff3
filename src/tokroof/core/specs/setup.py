"""The choices that a user makes in running a model."""

# `option` makes a dataclass field, so it is no shared default.

from os import PathLike

from tokroof.core.frozen import frozen
from tokroof.core.specs.device import MAX_GPUS, Device
from tokroof.core.specs.load import MAX_TOKENS, MAX_USERS, Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.options import (
    COUNT,
    DOLLARS,
    GIGABYTES,
    NAME,
    PATH,
    SHARE,
    SWITCH,
    TOKENS,
    PageField,
    ValueKind,
    limits_check,
    option,
    options_of,
)
from tokroof.core.specs.profile import ProfileSpec
from tokroof.errors import InputError
from tokroof.units import flag

MTP, EAGLE3, DSPARK = "mtp", "eagle3", "dspark"
HEADS = "heads"  # the draft that the model's checkpoint holds, or else EAGLE-3
DRAFT_HEAD_KINDS = (MTP, EAGLE3, DSPARK, HEADS)
MAX_LAYERS = 10_000
MAX_RAM_CHANNELS = 32
AUTO = "auto"
_MAX_DRAFT_TOKENS = 64
CLUSTERS = "Clusters"  # the heading of the options for DP attention and disaggregation


@frozen(slots=True, kw_only=True)
class Setup:
    """One replica's options. None takes the engine's or the checkpoint's default."""

    gpu_count: int | None = option(
        COUNT,
        "GPUs in one replica. Default: 1.",
        limits=(1, MAX_GPUS),
        page=PageField("GPUs together", empty="1"),
        column=True,
        per_side=True,
    )
    tp: int | None = option(
        COUNT,
        "Tensor parallel size.",
        limits=(1, MAX_GPUS),
        column=True,
        page=PageField("Tensor parallel"),
    )
    pp: int | None = option(
        COUNT,
        "Pipeline parallel size.",
        limits=(1, MAX_GPUS),
        column=True,
        page=PageField("Pipeline parallel", empty="1"),
    )
    ep: int | None = option(
        COUNT,
        "Expert parallel size.",
        limits=(1, MAX_GPUS),
        column=True,
        page=PageField("Expert parallel", empty="1"),
    )
    engine: str | None = option(
        NAME,
        "One of {engines}.",
        page=PageField("Engine", choices="engines"),
        column=True,
        per_side=True,
    )
    engine_version: str | None = option(
        NAME,
        "Such as 0.11.0 or b7423. Default: current.",
        metavar="V",
        page=PageField("Engine version", empty="current"),
        column=True,
    )
    # The date tells the engine's generation where the version doesn't.
    engine_date: str | None = option(
        NAME,
        "The build's date, for a commit or fork.",
        metavar="YYYY-MM",
        page=PageField("Build date", empty="YYYY-MM"),
    )
    weights: str | None = option(
        NAME,
        "Such as fp16, fp8, awq or Q4_K_M. Default: the checkpoint's.",
        metavar="FORMAT",
        page=PageField("Weight format", empty="checkpoint's", choices="weights"),
        column=True,
        per_side=True,
    )
    # This is for a mix of formats whose size no rule gives.
    weights_gib: float | None = option(
        GIGABYTES,
        "The weight file's real size.",
        limits=(1e-3, 1e5),
        metavar="GIB",
        column=True,
        page=PageField("Weight file, GiB"),
    )
    kv_dtype: str | None = option(
        NAME,
        "The KV cache's format, such as fp8 or q8_0.",
        metavar="TYPE",
        page=PageField("Cache format", choices="caches"),
        column=True,
        per_side=True,
    )
    max_seqs: int | None = option(
        COUNT,
        "Most requests running at once.",
        limits=(1, MAX_USERS),
        page=PageField("Batch limit"),
        column=True,
    )
    token_budget: int | None = option(
        TOKENS,
        "Most tokens in one step.",
        limits=(1, MAX_TOKENS),
        column=True,
        page=PageField("Tokens a step"),
    )
    memory_fraction: float | None = option(
        SHARE,
        "Share of the GPU's memory that the engine may use.",
        limits=(0.01, 1),
        column=True,
        page=PageField("Memory share"),
    )
    max_context: int | None = option(
        TOKENS,
        "Longest request. Default: context + input + output.",
        limits=(2, 3 * MAX_TOKENS),
        page=PageField("Longest request"),
    )
    memory: float | None = option(
        GIGABYTES,
        "Memory size of a Mac, a CPU or a card's variant.",
        limits=(0.1, 1e5),
        page=PageField("Memory, GB"),
        per_side=True,
    )
    backend: str | None = option(
        NAME,
        "For llama.cpp: cuda, rocm, vulkan or metal.",
        column=True,
        page=PageField("Back end"),
    )
    flash_attention: bool | None = option(
        SWITCH,
        "Default: that of the engine's version.",
        column=True,
        page=PageField("Flash attention", choices="switches"),
    )
    eager: bool = option(
        SWITCH,
        "No CUDA graphs.",
        default=False,
        column=True,
        page=PageField("No CUDA graphs"),
    )
    text_only: bool = option(
        SWITCH,
        "Leave out the vision and audio towers.",
        default=False,
        page=PageField("Text only, with no images or audio"),
    )
    price: float | None = option(
        DOLLARS,
        "Dollars an hour for all the replica's GPUs.",
        limits=(1e-6, 1e6),
        page=PageField("Price, $ an hour", empty="the cheapest"),
        per_side=True,
    )
    prices: str | PathLike[str] | None = option(PATH, "Your own price table.")
    profile: ProfileSpec | str | PathLike[str] | None = option(
        PATH, "A profile from tokroof calibrate."
    )
    draft: Model | str | None = option(
        PATH,
        "Speculate with mtp (the model's own layer), eagle3, dspark, heads (whichever it has), "
        "or this draft model.",
        metavar="MODEL",
    )
    draft_tokens: int | None = option(
        COUNT,
        "Tokens drafted in each step. Default: 3, or a dspark draft's own block.",
        limits=(1, _MAX_DRAFT_TOKENS),
        column=True,
        page=PageField("Draft tokens", empty="auto"),
    )
    acceptance: float | None = option(
        SHARE,
        "Chance that a draft token is accepted.",
        limits=(0, 1),
        page=PageField("Acceptance rate"),
    )
    accept_length: float | None = option(
        SHARE,
        "Mean tokens that a step yields with the draft, the certain one included.",
        limits=(1, _MAX_DRAFT_TOKENS + 1),
        metavar="X",
        column=True,
        page=PageField("Accepted a step"),
    )
    cpu_layers: int = option(
        COUNT,
        "For llama.cpp: layers kept on the CPU.",
        default=0,
        limits=(0, MAX_LAYERS),
        column=True,
        page=PageField("Layers on CPU", empty="0"),
    )
    cpu_experts: int = option(
        COUNT,
        "For llama.cpp: layers whose experts are kept on the CPU; 999 is all.",
        default=0,
        limits=(0, MAX_LAYERS),
        column=True,
        page=PageField("Expert layers on CPU", empty="0"),
    )
    host: Device | str | None = option(
        PATH, "The CPU that runs those layers: a catalog name or TOML file.", metavar="CPU"
    )
    ram: float | None = option(
        GIGABYTES,
        "System memory, which holds what is kept on the CPU.",
        limits=(0.1, 1e5),
        page=PageField("RAM, GB", empty="unknown"),
    )
    ram_type: str | None = option(
        NAME,
        "Its kind and speed, such as ddr5-6000. Default: the usual one in the GPU's day.",
        metavar="TYPE",
        page=PageField("RAM type", empty="as ddr5-6000"),
    )
    ram_channels: int | None = option(
        COUNT,
        "Its 64-bit channels. Default: 2, as in a desktop.",
        limits=(1, MAX_RAM_CHANNELS),
        page=PageField("RAM channels", empty="2"),
    )
    offload: str | None = option(
        NAME,
        "Keep on the CPU whichever layers or experts make llama.cpp fastest.",
        metavar=AUTO,
        page=PageField("Offload to RAM", empty="no, or auto"),
    )
    n_cpu_moe: int = option(
        COUNT,
        "llama.cpp's way to say --cpu-experts: the experts of the first N layers.",
        default=0,
        limits=(0, MAX_LAYERS),
    )
    kv_capacity: int | None = option(
        TOKENS,
        "The cache's size as the server logs it, in place of the estimate. Under --dp, one rank's.",
        limits=(2, 1000 * MAX_TOKENS),
    )
    dp: int | None = option(
        COUNT,
        "Attention DP ranks. A replica has tp x dp x pp GPUs.",
        limits=(1, MAX_GPUS),
        column=True,
        heading=CLUSTERS,
        page=PageField("Attention DP", empty="1"),
    )
    redundant_experts: int | None = option(
        COUNT,
        "Balance the experts' load (EPLB), with this many spare copies.",
        limits=(0, MAX_GPUS),
        column=True,
        heading=CLUSTERS,
    )
    batch_overlap: bool = option(
        SWITCH,
        "Compute half a batch while the other half's tokens are exchanged.",
        default=False,
        column=True,
        heading=CLUSTERS,
    )
    prefill_workers: int | None = option(
        COUNT,
        "Disaggregate. The other flags then describe one decode worker.",
        limits=(0, MAX_GPUS),
        column=True,
        heading=CLUSTERS,
    )
    prefill_tp: int | None = option(
        COUNT,
        "A prefill worker's tensor parallel size.",
        limits=(1, MAX_GPUS),
        column=True,
        heading=CLUSTERS,
    )
    prefill_dp: int | None = option(
        COUNT,
        "A prefill worker's attention DP ranks.",
        limits=(1, MAX_GPUS),
        column=True,
        heading=CLUSTERS,
    )
    prefill_ep: int | None = option(
        COUNT,
        "A prefill worker's expert parallel size.",
        limits=(1, MAX_GPUS),
        column=True,
        heading=CLUSTERS,
    )
    decode_workers: int | None = option(
        COUNT,
        "Decode workers beside the prefill workers. Default: 1.",
        limits=(0, MAX_GPUS),
        column=True,
        heading=CLUSTERS,
    )

    def __post_init__(self) -> None:
        _check_limits(self)
        if not self.prefill_workers:
            for name in ("prefill_tp", "prefill_dp", "prefill_ep", "decode_workers"):
                if getattr(self, name):
                    raise InputError(f"{flag(name)} needs --prefill-workers.", field=name)
        elif self.decode_workers == 0:
            raise InputError(
                "Prefill workers need a decode worker; raise --decode-workers.",
                field="decode_workers",
            )
        for name in ("draft_tokens", "acceptance", "accept_length"):
            if getattr(self, name) is not None and self.draft is None:
                raise InputError(
                    f"{flag(name)} needs --draft mtp, eagle3, dspark or MODEL.", field=name
                )
        if self.acceptance is not None and self.accept_length is not None:
            raise InputError(
                "--acceptance and --accept-length say the same thing; give one.",
                field="accept_length",
            )
        if self.host is not None or self.offload is not None or self.n_cpu_moe:
            self._check_offload()

    def _check_offload(self) -> None:
        if self.offload is not None and str(self.offload).lower() != AUTO:
            raise InputError(
                f"--offload is {self.offload!r:.40}; write auto, or give a number of layers with "
                "--cpu-layers or --cpu-experts.",
                field="offload",
            )
        if self.offload and (self.cpu_layers or self.cpu_experts or self.n_cpu_moe):
            raise InputError(
                "--offload auto chooses the layers itself; drop it, or their number.",
                field="offload",
            )
        if self.n_cpu_moe and self.cpu_experts:
            raise InputError(
                "--n-cpu-moe and --cpu-experts say the same thing; give one.", field="n_cpu_moe"
            )
        if not self.offloads:
            raise InputError(
                "--host needs --cpu-layers, --cpu-experts or --offload auto.", field="host"
            )

    @property
    def offloads(self) -> bool:
        """Whether it asks for any weights to stay on the CPU."""
        return bool(self.cpu_layers or self.cpu_experts or self.offload or self.n_cpu_moe)

    def check_context(self, load: Load) -> None:
        """Refuse a request that is longer than `max_context`."""
        if self.max_context and self.max_context < load.total_tokens:
            raise InputError(
                f"A request of {load.total_tokens:,} tokens is longer than --max-context "
                f"{self.max_context:,}; raise it, or shorten the request.",
                field="max_context",
            )


SETUP_OPTIONS = options_of(Setup)
_check_limits = limits_check(SETUP_OPTIONS)


def table_columns() -> dict[str, ValueKind]:
    """The options that a measurement table may have as columns, each named as its field is."""
    return {spec.field: spec.kind for spec in SETUP_OPTIONS if spec.column}

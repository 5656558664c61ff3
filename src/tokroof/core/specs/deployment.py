"""One replica of a model, with nothing left to a default. engines/resolve.py makes it."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from tokroof.core.frozen import frozen
from tokroof.core.specs.coefficients import Coefficients
from tokroof.core.specs.device import Device
from tokroof.core.specs.engine import Engine
from tokroof.core.specs.evidence import Evidence
from tokroof.core.specs.formats import CacheFormat, WeightFormat
from tokroof.core.specs.marks import PER_GPU, Factor
from tokroof.core.specs.model import Model, WeightBytes
from tokroof.core.specs.profile import ProfileSpec
from tokroof.core.specs.setup import Setup

NODE_GPUS = 8


class Layout(NamedTuple):
    """A replica's parallelism. Attention is split within a rank, and the experts over all ranks."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1  # attention ranks, each with its own requests and cache
    redundant_experts: int | None = None  # None: the experts' load isn't balanced

    @property
    def gpus(self) -> int:
        return self.tp * self.dp * self.pp

    @property
    def stage_gpus(self) -> int:
        """The GPUs that share a layer's experts."""
        return self.tp * self.dp

    @property
    def expert_tp(self) -> int:
        """The slices that each expert is cut into."""
        return self.stage_gpus // self.ep


@frozen(slots=True, kw_only=True)
class Peaks:
    """One GPU's datasheet rates, for the arithmetic that the engine uses."""

    bandwidth_bytes_s: Annotated[float, Factor.BANDWIDTH, PER_GPU]
    cores: Annotated[float, Factor.BANDWIDTH, PER_GPU]
    half_flops: Annotated[float, Factor.COMPUTE, PER_GPU]
    shader_flops: Annotated[float, Factor.COMPUTE, PER_GPU]
    # The share of `half_flops` that a large matmul reaches at the card's power limit.
    sustained_share: Annotated[float, Factor.COMPUTE]
    # The peak in the weights' format over `half_flops`.
    dense_speedup: Annotated[float, Factor.PRECISION]
    expert_speedup: Annotated[float, Factor.PRECISION]
    head_speedup: Annotated[float, Factor.PRECISION]
    # The same for attention. It is below 1 where the kernel can't use the matrix units.
    attention_speedup: Annotated[float, Factor.COMPUTE]
    link_bytes_s: float
    # Where cards overlap a prompt's chunks, the busiest one's share of their arithmetic's time.
    busiest_share: Annotated[float, Factor.COMPUTE] = 1
    is_cpu: Annotated[bool, Factor.BANDWIDTH] = False  # then `socket_bytes_s` limits it too


@frozen(slots=True, kw_only=True)
class Offload:
    """The weights that stay in system memory, and the rates of the CPU that holds them."""

    layer_share: float  # of the layers' dense weights and KV cache
    expert_share: float  # of the routed experts
    bandwidth_bytes_s: float
    flops: float
    link_bytes_s: float  # between the CPU and the GPU


@frozen(slots=True, kw_only=True)
class Fabric:
    """The links that join the GPUs of a stage with several ranks or machines. Rates are a GPU's."""

    local_bytes_s: float  # within a machine, or a rack that shares one NVLink domain
    network_bytes_s: float  # between those
    num_domains: float  # the machines or racks that it spans
    is_balanced: bool  # hot experts are copied and moved, to even out the GPUs' load


@frozen(slots=True, kw_only=True)
class Stage:
    """Some consecutive layers, and the tensor-parallel group of GPUs that runs them."""

    device: Device
    peaks: Peaks
    layers: int
    tp: int
    ep: int
    offload: Offload | None
    dp: int = 1
    spare_experts: int = 0
    fabric: Fabric | None = None  # None for a single rank within one machine


@frozen(slots=True, kw_only=True)
class BlockDraft:
    """What a draft that proposes all its tokens in one pass has beside its layers.

    Every GPU holds both parts whole, and they are taken to have 16 bits.
    """

    projection_parameters: float  # they fill its cache from the model's hidden states
    markov_parameters: float  # in each of the two matrices that tie a token to the one before

    @property
    def projection_bytes(self) -> float:
        return 2 * self.projection_parameters

    @property
    def markov_bytes(self) -> float:
        return 2 * self.markov_parameters

    @property
    def weight_bytes(self) -> float:
        return self.projection_bytes + 2 * self.markov_bytes


@frozen(slots=True, kw_only=True)
class Speculation:
    """A draft that proposes some tokens in each step."""

    method: str | None  # `MTP`, `EAGLE3` or `DSPARK`; None for a draft model of its own
    draft: "Deployment"
    tokens: int
    accept_length: float  # the mean tokens that a step yields, the certain one included
    other_lengths: tuple[float, ...] = ()  # where that is a guess, a poor one and a good one
    block: BlockDraft | None = None
    repository: str | None = None  # of a published draft
    is_bundled: bool = False  # that repository holds the model too

    @property
    def is_guessed(self) -> bool:
        """Whether the accept length is our guess."""
        return bool(self.other_lengths)


@frozen(slots=True, kw_only=True)
class Disaggregation:
    """A pool of workers that prefill, and send each prompt's cache to a pool that decodes."""

    prefill: "Deployment"  # one prefill worker
    prefill_workers: int
    decode_workers: int
    link_bytes_s: float  # of one GPU, for the cache's transfer


@frozen(slots=True, kw_only=True, eq=False)
class Deployment:
    """One replica, or one decode worker and its `disaggregation`.

    It compares by identity, so that caching on it is cheap.
    """

    model: Model
    setup: Setup
    engine: Engine
    backend: str
    device: Device
    layout: Layout
    stages: tuple[Stage, ...]  # in pipeline order; the first is the fullest
    weights: WeightFormat
    stored: WeightBytes
    cache: CacheFormat
    flash_attention: bool
    speculation: Speculation | None
    host: Device | None  # the CPU that runs offloaded layers
    tags: frozenset[str]  # they chose the coefficients
    coefficients: Coefficients
    profile: ProfileSpec | None
    evidence: Evidence
    notes: tuple[str, ...]  # the defaults that were taken
    warnings: tuple[str, ...]
    unchecked: tuple[str, ...]  # features in use that no measurement has checked
    disaggregation: Disaggregation | None = None
    # For an engine that chooses its own limits and offloading: `setup` with those filled in, and
    # the deployment whose context holds a request of some length, if its own choice doesn't.
    settled: Setup | None = None
    lengthened: "Callable[[int], Deployment] | None" = None

    def holding(self, tokens: int) -> "Deployment":
        """This deployment, unless the context that the engine chose is shorter than a request."""
        if self.lengthened and self.settled and tokens > (self.settled.max_context or 0):
            return self.lengthened(tokens)
        return self

    @property
    def total_gpus(self) -> int:
        """The replica's GPUs, or those of all the workers."""
        if not (pools := self.disaggregation):
            return self.layout.gpus
        prefill_gpus = pools.prefill_workers * pools.prefill.layout.gpus
        return prefill_gpus + pools.decode_workers * self.layout.gpus

    @property
    def draft_tokens(self) -> int:
        """The tokens that are drafted for a request in each step."""
        return self.speculation.tokens if self.speculation else 0

    @property
    def draft_name(self) -> str:
        """The draft's method, the name of a draft model, or `none`."""
        speculation = self.speculation
        return (speculation.method or speculation.draft.model.name) if speculation else "none"

    @property
    def is_calibrated(self) -> bool:
        """Whether the profile was fitted to this very deployment, so that its ranges hold."""
        profile = self.profile
        return (
            profile is not None
            and profile.weights.lower() in ("", self.weights.name.lower())
            and profile.draft.lower() in ("", self.draft_name.lower())
            and profile.model.lower() == self.model.name.lower()
            and profile.gpu_count == self.layout.gpus
        )

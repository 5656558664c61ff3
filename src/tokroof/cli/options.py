"""The deployment and load flags that commands share."""

from typing import Annotated

from tokroof.cli.flags import Argument, Group, Option
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.inputs.options import parse_load, parse_setup

Text = str | None


def option(metavar: str, help_text: str) -> Option:
    """A flag that takes a value. Values arrive as text, so that `32k` and `500ms` can be read."""
    return Option(metavar=metavar, help=help_text)


ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A built-in name, a hub id, a config.json or its folder, or a GGUF."
    ),
]
GpuOption = Annotated[
    str, Option("--gpu", metavar="GPU", help="A catalog name, auto, or a TOML file.")
]


def setup_flags(
    gpu_count: Annotated[Text, option("N", "GPUs in one replica. Default: 1.")] = None,
    tp: Annotated[Text, option("N", "Tensor parallel size.")] = None,
    pp: Annotated[Text, option("N", "Pipeline parallel size.")] = None,
    ep: Annotated[Text, option("N", "Expert parallel size.")] = None,
    engine: Annotated[
        Text, option("NAME", "vllm, sglang, trtllm, llamacpp, ollama, mlx or transformers.")
    ] = None,
    engine_version: Annotated[
        Text, option("V", "Such as 0.11.0 or b7423. Default: current.")
    ] = None,
    engine_date: Annotated[
        Text, option("YYYY-MM", "The build's date, for a commit or fork.")
    ] = None,
    weights: Annotated[
        Text, option("FORMAT", "Such as fp16, fp8, awq or Q4_K_M. Default: the checkpoint's.")
    ] = None,
    weights_gib: Annotated[Text, option("GIB", "The weight file's real size.")] = None,
    kv_dtype: Annotated[Text, option("TYPE", "Cache type, such as fp8 or q8_0.")] = None,
    max_seqs: Annotated[Text, option("N", "Most requests running at once.")] = None,
    token_budget: Annotated[Text, option("TOKENS", "Most tokens in one step.")] = None,
    memory_fraction: Annotated[Text, option("SHARE", "The engine's memory share, up to 1.")] = None,
    max_context: Annotated[
        Text, option("TOKENS", "Longest request. Default: context + input + output.")
    ] = None,
    memory: Annotated[
        Text, option("GB", "Memory size of a Mac, a CPU or a card's variant.")
    ] = None,
    backend: Annotated[Text, option("NAME", "For llama.cpp: cuda, rocm, vulkan or metal.")] = None,
    flash_attention: Annotated[
        bool | None,
        Option(help="Default: as the engine's version has it."),
    ] = None,
    eager: Annotated[bool, Option("--eager", help="No CUDA graphs.")] = False,
    price: Annotated[Text, option("USD", "Dollars an hour for all the replica's GPUs.")] = None,
    prices: Annotated[Text, option("FILE", "Your own price table.")] = None,
    profile: Annotated[Text, option("FILE", "A profile from tokroof calibrate.")] = None,
    draft: Annotated[
        Text, option("MODEL", "Speculate with this draft model, or with 'heads' (EAGLE, MTP).")
    ] = None,
    draft_tokens: Annotated[Text, option("N", "Tokens drafted a step. Default: 3.")] = None,
    acceptance: Annotated[Text, option("SHARE", "Chance that a draft token is accepted.")] = None,
    cpu_layers: Annotated[Text, option("N", "For llama.cpp: layers kept on the CPU.")] = None,
    cpu_experts: Annotated[
        Text, option("N", "For llama.cpp: layers whose experts are kept on the CPU.")
    ] = None,
    host: Annotated[Text, option("CPU", "The CPU for those: a catalog name or TOML file.")] = None,
) -> Setup:
    return parse_setup(locals())


def load_flags(
    input: Annotated[Text, option("TOKENS", "Prompt length. Default: 512.")] = None,
    output: Annotated[Text, option("TOKENS", "Reply length. Default: 256.")] = None,
    context: Annotated[Text, option("TOKENS", "Tokens already in the cache. Default: 0.")] = None,
    users: Annotated[Text, option("N", "Requests kept in flight. Default: 1.")] = None,
    rate: Annotated[Text, option("R", "Requests arriving a second.")] = None,
    batch: Annotated[Text, option("N", "Requests sent all at once.")] = None,
    requests: Annotated[Text, option("N", "Requests in the whole run.")] = None,
    arrivals: Annotated[Text, option("KIND", "For --rate: poisson (default) or even.")] = None,
    prefix_hit: Annotated[Text, option("SHARE", "Share of a prompt in the prefix cache.")] = None,
) -> Load:
    return parse_load(locals())


SetupFlags = Annotated[Setup, Group(setup_flags)]
LoadFlags = Annotated[Load, Group(load_flags)]
LengthFlags = Annotated[Load, Group(load_flags, without=("users", "rate", "batch", "arrivals"))]

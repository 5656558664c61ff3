"""How one engine's flags are read: the table that writes them, turned round."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tokroof.core.specs.setup import DSPARK
from tokroof.engines.flags import ServerRules
from tokroof.engines.reading.config import ServerConfig
from tokroof.engines.reading.log_lines import LogLine
from tokroof.engines.reading.settings import Setting, Settings, flatten
from tokroof.engines.registry import find_engine
from tokroof.errors import InputError
from tokroof.inputs.files import parse_json, shipped_toml
from tokroof.inputs.formats import cache_format, weight_format
from tokroof.inputs.models.dspark import dspark_drafts
from tokroof.inputs.scripts.process import Process, base_name, is_unknown

MORE_FLAGS = "more-flags"  # the key of a variable that stands where flags would
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]{0,80}(?==|$)")
_SECRET = re.compile(r".*(api-key|token|password)")
_SHORTEST_ABBREVIATION = 5
_MAX_NAMED_FLAGS = 40
_USUAL_VALUES = ("1", "[]", "{}", "0.0")  # of a flag that is there, and turns nothing on
_CACHE_VARIANT = re.compile(r"_(per_token_head|ds_mla|inc)$")


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{each})" for text in patterns for each in text.split()))


def plain(flag: str) -> str:
    """A flag as the tables have it."""
    return flag.lstrip("-").replace("_", "-")


@dataclass
class Found:
    """What a dialect has made of the settings so far. The fields are those of `ServerConfig`."""

    options: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    unmodelled: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Dialect:
    """One engine's way with flags. Its facts are in data/server_flags.toml."""

    name: ClassVar[str]
    LOG_LINES: ClassVar[Sequence[LogLine]] = ()
    IS_ONE_SERVER: ClassVar[bool] = False  # all its commands in a file talk to the same server

    def __init__(self) -> None:
        tables = shipped_toml("server_flags.toml")
        table, common = tables[self.name], tables["common"]
        self.program, self.image = re.compile(table["program"]), re.compile(table["image"])
        self.version = re.compile(table["version"])
        self.variables = {
            name: key
            for key, names in table.get("environment", {}).items()
            for name in names.split()
        }
        self._table, self._common = table, common

    @functools.cached_property
    def keys(self) -> dict[str, str]:
        """The setting of each flag that is read."""
        written = {plain(flag): key for key, flag in self.written_flags()}
        aliases = self._table["aliases"].items()
        return written | {flag: key for key, flags in aliases for flag in flags.split()}

    def written_flags(self) -> list[tuple[str, str]]:
        """The flags of our own launch commands, in any release."""
        rules = find_engine(self.name)
        assert isinstance(rules, ServerRules)
        return [*rules.FLAGS.items(), *rules.FORMER_FLAGS.items()]

    @functools.cached_property
    def _switch(self) -> re.Pattern[str]:
        return _any_of("(enable|disable|no)-.*", self._common["switches"], self._table["switches"])

    def key_of(self, flag: str) -> str:
        """The setting that a flag stands for. As in argparse, it may be cut short."""
        name = plain(flag)
        head, dot, rest = name.partition(".")
        if dot and len(head) <= 2:  # a short flag, with a key of its JSON
            longer = (each for each, key in self.keys.items() if key == self.keys.get(head))
            name = f"{max(longer, key=len, default=head)}.{rest}"
        if name in self.keys:
            return self.keys[name]
        is_abbreviation = flag.startswith("--") and len(name) >= _SHORTEST_ABBREVIATION
        if is_abbreviation and not self.is_whole_flag(flag):
            keys = {key for each, key in self.keys.items() if each.startswith(name)}
            if len(keys) == 1:
                return keys.pop()
        return name

    def is_whole_flag(self, flag: str) -> bool:
        """Whether it can't be an abbreviation. Only argparse takes those."""
        return True

    def put(self, settings: Settings, flag: str, value: object, *, is_listed: bool = False) -> None:
        """Record a flag. A later one replaces an earlier, as in every engine."""
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = _from_json(value)
        for name, text in flatten(flag, value):
            key = self.key_of(name)
            if key.startswith("no-"):
                key, text = self.key_of(key.removeprefix("no-")), "false"
            settings.given[key] = Setting(name, text, is_listed)

    def read_process(self, process: Process, arguments: Sequence[str]) -> Settings:
        """The settings of a command, given the words after its program."""
        settings = Settings()
        for name, key in self.variables.items():
            if name in process.environment:
                settings.given[key] = Setting(name, process.environment[name])
        positional: list[str] = []
        for flag, value in self._pairs(arguments, positional):
            self.put(settings, flag, value)
        self.take_positional(settings, positional)
        for word in filter(is_unknown, positional):
            settings.given[MORE_FLAGS] = Setting("part of the command", word)
        return settings

    def take_positional(self, settings: Settings, words: list[str]) -> None:
        """Take the model off the words that follow no flag."""
        if words and "model" not in settings:
            settings.given["model"] = Setting("the model", words.pop(0))

    def _pairs(self, words: Sequence[str], positional: list[str]) -> Iterator[tuple[str, str]]:
        index, takes_more = 0, False
        while index < len(words):
            word, index = words[index], index + 1
            if not (match := _FLAG.match(word)):
                # Such as a second served name or key. A variable there may hold more flags.
                if word and not takes_more:
                    positional.append(word)
                elif is_unknown(word):
                    yield MORE_FLAGS, word
                continue
            flag, following = match[0], words[index] if index < len(words) else "--end"
            is_secret = bool(_SECRET.fullmatch(plain(flag)))
            takes_more = plain(flag) in ("served-model-name", "api-key", "lora-modules")
            if flag != word:
                yield flag, word[match.end() + 1 :]
            elif self._switch.fullmatch(plain(flag)) or (
                _FLAG.match(following) and (not is_secret or following.startswith("--"))
            ):
                yield flag, "true"
            else:
                index += 1
                yield flag, following

    def interpret(self, settings: Settings) -> ServerConfig:
        """What the settings mean."""
        found = Found()
        settings.text(MORE_FLAGS)
        self.read(settings, found)
        found.options = {
            "engine": self.name,
            "engine_version": settings.text("version"),
            "engine_date": settings.text("date"),
        } | found.options
        prefix_caching = found.fields.setdefault(
            "prefix_caching", settings.switch("prefix_caching")
        )
        if prefix_caching is False:
            found.unmodelled.append("no prefix cache, which matters only if prompts share a start")
        model = found.fields.setdefault("model", settings.text("model"))
        if model and "://" in model and not model.startswith("hf://"):  # an address may hold a key
            found.fields["model"] = base_name(re.split("[?#]", model)[0].rpartition("@")[2])
        gpu, revision = settings.text("gpu"), settings.text("revision")
        settings.understood |= {"gpu_count", "config", "role", "prefill_role"}
        return ServerConfig(
            engine=self.name,
            gpu=gpu,
            revision=revision,
            options={name: value for name, value in found.options.items() if value is not None},
            unmodelled=(*found.unmodelled, *self._left_over(settings)),
            notes=tuple(found.notes),
            warnings=tuple(found.warnings),
            open=settings.open,
            **found.fields,
        )

    def read(self, settings: Settings, found: Found) -> None:
        """Fill in what is particular to this engine."""
        raise NotImplementedError

    def _left_over(self, settings: Settings) -> list[str]:
        """The flags that weren't read and may matter. Their values are never shown."""
        harmless = _any_of(self._common["harmless"], self._table["harmless"])
        kinds = {what: _any_of(flags) for what, flags in self._table["unmodelled"].items()}
        flags = {key: flag for flag, key in reversed(self.keys.items())}
        named: dict[str, list[str]] = {what: [] for what in (*kinds, "")}
        for key, setting in settings.left_over():
            name = flags.get(key, key).removeprefix("no-")
            what = next((what for what, flag in kinds.items() if flag.fullmatch(name)), "")
            is_harmless = harmless.fullmatch(name) or harmless.fullmatch(name.partition(".")[0])
            if what and not (setting.is_off or setting.is_unset or setting.value in _USUAL_VALUES):
                named[what].append(setting.flag)
            elif not (what or setting.is_listed or is_harmless):
                named[""].append(setting.flag.partition(".")[0])
        others = _shown(named.pop(""))
        return [*(f"{what} ({', '.join(_shown(f))})" for what, f in named.items() if f), *others]


def _shown(flags: Iterable[str]) -> list[str]:
    return [flag[:60] for flag in dict.fromkeys(flags) if "\0" not in flag][:_MAX_NAMED_FLAGS]


def _from_json(text: str) -> object:
    """A flag's JSON. A variable that has no value in it becomes that key's value."""
    quoted = re.sub(r"(:\s{0,9})(\0\w*\0)", r'\1"\2"', text).replace("\0", r"\u0000")
    try:
        return parse_json(quoted, "")
    except InputError:
        return text


def read_limits(settings: Settings, found: Found) -> None:
    """The options that every server engine has."""
    for name in ("tp", "pp", "max_context", "max_seqs", "token_budget"):
        found.options[name] = settings.count(name)
    found.options["memory_fraction"] = settings.share("memory_fraction")
    found.options["kv_dtype"] = cache_type(settings, "kv_dtype", found)
    found.options["batch_overlap"] = settings.switch("batch_overlap") or None
    spare_experts = settings.whole("redundant_experts")
    if settings.switch("balance_experts") or spare_experts:
        found.options["redundant_experts"] = spare_experts or 0
    found.fields["dtype"] = _weights(settings.text("dtype"))
    found.fields["quantization"] = _weights(settings.text("weights"))


def read_ranks(found: Found, ranks: int) -> None:
    """For an engine whose limits are each attention rank's. Ours are those of all the ranks."""
    if ranks > 1:
        found.options["dp"] = ranks
        for name in ("max_seqs", "token_budget"):
            found.options[name] = found.options[name] and found.options[name] * ranks


def _weights(name: str | None) -> str | None:
    """None for a name, such as compressed-tensors, that leaves the format to the checkpoint."""
    try:
        return weight_format(re.sub(r"^fp8_\w+", "fp8", name)).name if name else None
    except InputError:
        return None


def cache_type(settings: Settings, key: str, found: Found) -> str | None:
    if (name := settings.text(key)) is None:
        return None
    try:
        return cache_format(_CACHE_VARIANT.sub("", name)).name
    except InputError:
        found.unmodelled.append(f"a cache format that tokroof lacks ({settings.given[key].flag})")
        return None


def read_draft(settings: Settings, found: Found, kinds: Mapping[str, str | None]) -> None:
    """`kinds` has our draft for each method's pattern, or None where that is a draft model."""
    method, model = settings.text("draft_method"), settings.text("draft")
    tokens = settings.count("draft_tokens")
    if not (method or model):
        return
    matches = (kind for name, kind in kinds.items() if re.fullmatch(name, method or "", re.I))
    if draft := next((kind or model for kind in matches), None):
        found.options |= {"draft": draft, "draft_tokens": tokens}
    else:
        flag = settings.given["draft_method" if method else "draft"].flag
        found.unmodelled.append(f"this kind of speculation ({flag})")


def check_dspark(settings: Settings, found: Found, engine_name: str) -> None:
    """Say so if it names a DSpark checkpoint in place of which we would model the usual one."""
    if found.options.get("draft") != DSPARK:
        return
    usual = (each.checkpoint for each in dspark_drafts() if engine_name in each.engines)
    if settings.text("draft") not in (None, settings.text("model"), *usual):
        found.unmodelled.append(f"this DSpark checkpoint's shape ({settings.given['draft'].flag})")


def read_capacity(settings: Settings, found: Found) -> None:
    """A logged cache size, which replaces our estimate."""
    if tokens := settings.count("logged_tokens"):
        found.fields["kv_capacity_tokens"] = found.options["kv_capacity"] = tokens
        if (found.options["max_context"] or 0) > tokens:  # it refuses longer requests
            found.options["max_context"] = tokens
    if settings.count("token_limit") and not tokens:
        flag = settings.given["token_limit"].flag
        found.unmodelled.append(f"a limit on the cache, whose size the start-up log gives ({flag})")

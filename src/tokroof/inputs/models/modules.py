"""Sets of module names as quantisers write them: whole names, parts, globs and regexes."""

import fnmatch
import re
from collections.abc import Iterable

from tokroof.inputs.models.fields import Fields

_MAX_GLOBS = 1024
_MAX_NAME = 300
_OTHER_MODELS = ("vision", "visual", "audio", "mtp")
_CHOICE = re.compile(r"\((?:\?:)?([^()]*)\)")
_AS_GLOB = {".*": "*", ".+": "?*", r"\d+": "[0-9]*", "[0-9]+": "[0-9]*", r"\d": "[0-9]", r"\.": "."}
_REGEX_PART = re.compile("|".join(map(re.escape, _AS_GLOB)) + r"|\[[\w-]+\]|[\w.-]")


class Modules:
    """A set of module names. Regexes become globs, since a config's regex could run for ever."""

    def __init__(self, patterns: Iterable[str], config: Fields) -> None:
        self._parts: set[str] = set()
        globs: set[str] = set()
        unread = []
        for pattern in patterns:
            plain = pattern.removeprefix("re:")
            found = _globs(plain) if plain != pattern else [plain]
            if not found or len(pattern) > _MAX_NAME or len(globs) > _MAX_GLOBS:
                unread.append(pattern)
                continue
            for name in filter(None, map(_from_layers, found)):
                if "*" in name or plain != pattern:
                    globs.add(name)
                else:
                    self._parts.add(name.strip("."))
        if unread:
            config.warnings.append(
                f"The quantisation pattern {unread[0]!r:.60} was passed over, so the weights' "
                "size may be off."
            )
        either = "|".join(fnmatch.translate(f"*.{glob.lstrip('.')}") for glob in globs)
        self._glob = re.compile(either) if globs else None

    def holds(self, names: Iterable[str]) -> bool:
        """Whether a module of one of these names, or a module that contains it, is in the set."""
        for name in names:
            words = name.split(".")
            for end in range(1, len(words) + 1):
                if any(".".join(words[start:end]) in self._parts for start in range(end)):
                    return True
                if self._glob and self._glob.match("." + ".".join(words[:end])):
                    return True
        return False


def _from_layers(name: str) -> str | None:
    """A name without the prefix that differs between wrappers; None outside the text model."""
    if any(word in name for word in _OTHER_MODELS):
        return None
    start = max(name.find(root) for root in ("layers.", "lm_head", "embed_tokens"))
    return name[max(start, 0) :]


def _globs(regex: str) -> list[str]:
    """Globs that match as a regex of names, choices and wildcards does; none for any other."""
    pending = [f"({regex})"]
    globs: list[str] = []
    for _ in range(_MAX_GLOBS if len(regex) <= _MAX_NAME else 0):
        if not pending:
            return globs
        text = pending.pop()
        if choice := _CHOICE.search(text):
            before, after = text[: choice.start()], text[choice.end() :]
            pending += [before + option + after for option in choice[1].split("|")]
            continue
        body = text.removeprefix("^").removesuffix("$")
        parts = _REGEX_PART.findall(body)
        if "".join(parts) != body:
            break
        globs.append(
            "".join(_AS_GLOB.get(part, part) for part in parts) + ("" if text[-1:] == "$" else "*")
        )
    return []

"""Where requests go, and the key that goes with them."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tokroof.benchmark.options import ENDPOINTS
from tokroof.errors import InputError

KEY_VARIABLES = ("TOKROOF_API_KEY", "OPENAI_API_KEY")
_EXAMPLE = "write it as http://localhost:8000"


@dataclass(frozen=True)
class Address:
    """An OpenAI-compatible API. Whatever its server says passes through `quote` to be shown."""

    api: str  # usually ends in /v1
    endpoint: str
    key: str = field(repr=False)

    @property
    def root(self) -> str:
        """Where /metrics and the like are."""
        return self.api.removesuffix("/v1")

    def quote(self, said: object) -> str:
        """One short line without the key, which servers echo in their errors."""
        text = str(said)
        if len(self.key) >= 8:
            text = text.replace(self.key, "[key]")
        elif self.key:  # a placeholder such as `x` is also part of innocent words
            text = re.sub(rf"(?<![\w-]){re.escape(self.key)}(?![\w-])", "[key]", text)
        return " ".join(text.split())[:300]


def _key() -> str:
    name = next((name for name in KEY_VARIABLES if name in os.environ), None)
    key = os.environ[name].strip() if name else ""
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"{name} holds a space or a character that no key has; set it again.")
    return key


def parse_address(url: str, endpoint: str | None) -> Address:
    """From a URL with or without its scheme, /v1 and endpoint. No error repeats the URL."""
    url, key = url.strip(), _key()
    if re.search("[@?#]", url) or (len(key) >= 8 and key in url):
        raise InputError(
            f"The URL is saved with the result, so it takes no password, key or query; {_EXAMPLE} "
            f"and put any key in {KEY_VARIABLES[0]}.",
            field="url",
        )
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host = (parts.hostname or "").encode("idna")
        valid = parts.scheme in ("http", "https") and host and parts.port != 0
    except ValueError:
        valid = False
    # A bare number is a port typed alone, which resolvers would take for an IP address.
    if not valid or host.isdigit() or not url.isprintable() or " " in url or "\\" in url:
        raise InputError(f"That is not a server's URL; {_EXAMPLE}.", field="url")
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    for name, suffix in ENDPOINTS.items():
        if path.endswith(suffix):
            return Address(origin + path.removesuffix(suffix), endpoint or name, key)
    return Address(f"{origin}{path.removesuffix('/v1')}/v1", endpoint or "chat", key)

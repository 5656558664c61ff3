"""Rental prices. The user's table overrides refreshed prices, which override the shipped ones."""

import json
import os
from collections.abc import Iterable
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tokroof.core.remarks import Kind, remark
from tokroof.core.specs.price import Price
from tokroof.errors import InputError
from tokroof.inputs.files import DATA, StrPath, parse_json, read_text
from tokroof.inputs.hardware.home import home_file

__all__ = ["Price", "cheapest", "load_prices", "stale_note"]

CACHE_NAME = "prices.json"
CACHE_VERSION = 1
STALE_DAYS = 183


class _Stamp(NamedTuple):
    """A cache key for a file, which changes when the file does."""

    path: str
    size: int | None = None  # None where there is no file
    modified_ns: int = 0
    inode: int = 0


def _stamp(path: StrPath) -> _Stamp:
    path = os.fspath(path)
    try:
        stat = os.stat(os.path.expanduser(path))  # noqa: PTH111, PTH116 (Path is 5 times slower)
    except (OSError, ValueError):
        return _Stamp(path)
    return _Stamp(path, stat.st_size, stat.st_mtime_ns, stat.st_ino)


def _stamps(path: StrPath | None) -> tuple[_Stamp, _Stamp | None]:
    own = path or os.environ.get("TOKROOF_PRICES")
    return _stamp(home_file(CACHE_NAME)), _stamp(own) if own else None


def read_cache(path: str) -> list[Price]:
    """The rows that `prices update` saved."""
    try:
        data = parse_json(read_text(path), path)
        prices = [Price(**row) for row in data["prices"]]
        if data["version"] == CACHE_VERSION and all(
            0 < price.usd_per_hour < 1e6
            and price.gpu_count >= 1
            and date.fromisoformat(price.as_of)
            and price.provider + price.instance + price.gpu + price.kind + price.region
            for price in prices
        ):
            return prices
    except (ValueError, TypeError, KeyError):
        pass
    raise InputError(
        f"{path} is damaged or from another version; delete it or run tokroof prices update."
    )


@lru_cache(maxsize=8)
def _load(cached: _Stamp, own: _Stamp | None) -> tuple[Price, ...]:
    prices = [Price(**row) for row in json.loads((DATA / "prices.json").read_bytes())["prices"]]
    if cached.size is not None:
        fresh = read_cache(cached.path)
        providers = {price.provider for price in fresh}
        prices = fresh + [price for price in prices if price.provider not in providers]
    if own:
        from tokroof.inputs.hardware.price_file import read_prices

        mine = read_prices(Path(own.path))
        gpus = {price.gpu for price in mine}
        prices = mine + [price for price in prices if price.gpu not in gpus]
    # Of two equal prices, the newer is the likelier to hold.
    prices.sort(key=lambda price: price.as_of, reverse=True)
    return tuple(sorted(prices, key=lambda price: price.usd_per_hour))


def load_prices(path: StrPath | None = None) -> tuple[Price, ...]:
    """Every price, cheapest first. The CSV at `path` or $TOKROOF_PRICES overrides by GPU."""
    return _load(*_stamps(path))


@lru_cache(maxsize=4096)
def _cheapest(
    stamps: tuple[_Stamp, _Stamp | None], gpu_slug: str, gpu_count: int, spot: bool
) -> Price | None:
    for price in _load(*stamps):
        if (
            price.gpu == gpu_slug
            and price.gpu_count >= gpu_count
            and (spot or price.kind != "spot")
        ):
            return price
    return None


def cheapest(
    gpu_slug: str, gpu_count: int, path: StrPath | None = None, *, spot: bool = False
) -> Price | None:
    """The cheapest instance with at least this many GPUs. `spot` allows spot instances too."""
    return _cheapest(_stamps(path), gpu_slug, gpu_count, spot)


def stale_note(prices: Iterable[Price], today: date | None = None) -> str | None:
    """One line if any of these prices is over six months old."""
    oldest = min((price.as_of for price in prices), default=None)
    return _stale_note(oldest, today or date.today()) if oldest else None


@lru_cache(maxsize=256)
def _stale_note(as_of: str, today: date) -> str | None:
    if (today - date.fromisoformat(as_of)).days <= STALE_DAYS:
        return None
    text = "A price from {day} is over six months old; try tokroof prices update."
    return remark(text, Kind.OLD_PRICE, day=as_of)

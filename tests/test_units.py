import math
import random

import numpy as np
import pytest

from tokroof import units
from tokroof.errors import InputError

PARSERS = (
    units.parse_tokens,
    units.parse_count,
    units.parse_number,
    units.parse_seconds,
    units.parse_gigabytes,
)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_tokens, "32k", 32768),
        (units.parse_tokens, " 1.5K ", 1536),
        (units.parse_tokens, "32,768", 32768),
        (units.parse_count, "10k", 10_000),
        (units.parse_count, "1e6", 1_000_000),
        (units.parse_counts, "1, 8,128,256,1k,", (1, 8, 128, 256, 1000)),
        (units.parse_number, "$2.50", 2.5),
        (units.parse_number, "0,125", 0.125),
        (units.parse_number, "90%", 0.9),
        (units.parse_seconds, "500ms", 0.5),
        (units.parse_seconds, "0,5 s", 0.5),
        (units.parse_seconds, "40\u03bcs", 40e-6),
        (units.parse_gigabytes, "24GB", 24),
    ],
)
def test_quantities_as_people_type_them(parse, text, value):
    assert parse(text, "x") == pytest.approx(value)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (units.parse_tokens, "1.5"),
        (units.parse_tokens, "32.000"),
        (units.parse_count, "1,8"),
        (units.parse_counts, "1,024"),
        (units.parse_counts, ""),
        (units.parse_number, "1,500"),
        (units.parse_number, "nan"),
        (units.parse_number, "1e999"),
        (units.parse_seconds, "40"),
        (units.parse_gigabytes, "24MB"),
    ],
)
def test_what_is_unclear_is_refused_by_its_flag(parse, text):
    with pytest.raises(InputError, match="--max-context") as raised:
        parse(text, "max_context")
    assert raised.value.field == "max_context"


@pytest.mark.parametrize(
    "value", [0, 11, math.nan, math.inf, True, "5", 2.5, 10**5000], ids=lambda v: type(v).__name__
)
def test_counts_out_of_range_are_refused(value):
    units.check_count("users", np.int64(5), 1, 10)
    with pytest.raises(InputError, match="--users"):
        units.check_count("users", value, 1, 10)


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (units.show_number, 3456, "3,460"),
        (units.show_number, 99.96, "100"),
        (units.show_number, 0.01234, "0.0123"),
        (units.show_ms, 999.7, "1.00 s"),
        (units.show_ms, 900e3, "15.0 min"),
        (units.show_bytes, 131072, "128 KiB"),
        (units.show_usd, 0.0123, "$0.012"),
        (units.show_usd, -1234.5678, "-$1,235"),
    ],
)
def test_figures_as_people_read_them(show, value, text):
    assert show(value) == text


def test_a_shown_number_is_within_half_a_percent():
    chance = random.Random(6)
    for _ in range(2000):
        value = chance.choice([-1, 1]) * 10 ** chance.uniform(-9, 15)
        assert float(units.show_number(value).replace(",", "")) == pytest.approx(value, rel=0.005)


def test_any_text_is_a_finite_number_or_is_refused():
    chance = random.Random(7)
    pieces = [*"019.,e-+ _k%$s", "ms", "gb", "308", "\u0663", "9" * 20_000]
    for _ in range(3000):
        text = "".join(chance.choices(pieces, k=chance.randint(0, 5)))
        try:
            assert math.isfinite(chance.choice(PARSERS)(text, "x"))
        except InputError:
            continue

"""An option is declared once, and its flag, parser and page field follow."""

import click
import pytest

from tokroof import InputError, Load, Setup
from tokroof.cli.app import app
from tokroof.core.specs.load import LOAD_OPTIONS
from tokroof.core.specs.options import PATH, PageField, option
from tokroof.core.specs.setup import SETUP_OPTIONS, table_columns
from tokroof.inputs.options import parse_load, parse_setup, to_args

OPTIONS = [(Setup, spec) for spec in SETUP_OPTIONS] + [(Load, spec) for spec in LOAD_OPTIONS]


@pytest.mark.parametrize(
    ("owner", "spec"),
    [pytest.param(owner, spec, id=spec.name) for owner, spec in OPTIONS if spec.limits],
)
def test_a_value_outside_the_limits_is_refused_by_name(owner, spec):
    low, high = spec.limits
    for value in (low - 1, high + 1, float("nan"), True, "1"):
        with pytest.raises(InputError) as refusal:
            owner(**{spec.field: value})
        assert refusal.value.field == spec.name


def test_flags_written_from_options_read_back_the_same():
    setup = Setup(tp=2, weights="fp8", flash_attention=False, eager=True, memory_fraction=0.8)
    load = Load(input_tokens=2048, rate=2.5, arrivals="even")
    command = app.get_command(click.Context(app), "estimate")
    typed = command.make_context("estimate", ["m", "--gpu", "g", *to_args(setup, load)]).params
    assert (parse_setup(typed), parse_load(typed)) == (setup, load)


def test_an_option_that_may_name_a_file_cannot_be_on_the_page():
    with pytest.raises(TypeError):
        option(PATH, "A file.", page=PageField("File"))


def test_table_columns_say_what_they_hold():
    holds = {name: kind.holds for name, kind in table_columns().items()}
    assert {"tp": int, "weights": str, "weights_gib": float, "eager": bool}.items() <= holds.items()
    assert "profile" not in holds

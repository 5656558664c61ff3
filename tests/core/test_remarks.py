import copy
import json
import pickle

from tokroof import Load, Setup, estimate
from tokroof.core.remarks import Kind, kind_of, remark, respell


def test_a_remark_names_its_options_as_each_front_end_does():
    said = remark("The CPU is a {name}; set {cpu_layers}.", name="--host {x}")
    assert said == "The CPU is a --host {x}; set --cpu-layers."
    assert respell(said, str.upper) == "The CPU is a --host {x}; set CPU_LAYERS."


def test_a_warning_is_a_string_that_keeps_its_kind():
    (warning,) = estimate("llama-3.1-8b", "h100", Load(users=9), Setup(max_seqs=2)).warnings
    assert json.loads(json.dumps(warning)) == warning
    for again in (warning, copy.deepcopy(warning), pickle.loads(pickle.dumps(warning))):
        assert (again, kind_of(again)) == (warning, Kind.QUEUE)
    assert kind_of(str(warning)) is None

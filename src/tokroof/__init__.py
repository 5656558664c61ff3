"""Will this LLM fit, how fast is it, why, and what does it cost?

Only the names here are public. Each loads on first use, so that a command imports what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

_EXPORTS = {
    "benchmark.options": ("BenchOptions",),
    "benchmark.record": ("BenchResult",),
    "benchmark.results": ("read_results",),
    "benchmark.run": ("bench",),
    "calibration.fitting": ("Calibration", "calibrate"),
    "comparison": ("Comparison", "compare"),
    "deployment.setup": ("Setup",),
    "describe": ("describe_model", "list_models"),
    "diagnosis.judge": ("Diagnosis", "diagnose"),
    "engines.profile": ("Profile",),
    "errors": ("InputError", "TokroofError", "UnsupportedError"),
    "estimates": ("Sweep", "estimate", "sweep"),
    "fit.score": ("Score", "score"),
    "hardware.catalog": ("load_device",),
    "hardware.detect": ("detect",),
    "hardware.listing": ("list_gpus", "list_prices"),
    "hardware.price_update": ("update_prices",),
    "models.load": ("load_model",),
    "planning.launch": ("launch_command",),
    "planning.request": ("ApiPrice", "Ownership", "PlanOptions", "Target"),
    "planning.result": ("Plan",),
    "planning.search": ("plan",),
    "predict": ("Estimate",),
    "report.export": ("to_data",),
    "shortlist": ("fits",),
    "simulation": ("SimulateOptions", "Simulation", "simulate"),
    "traces": ("read_trace",),
    "web.server": ("ui",),
    "working": ("explain",),
    "workload": ("Load",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from tokroof.benchmark.options import BenchOptions as BenchOptions
    from tokroof.benchmark.record import BenchResult as BenchResult
    from tokroof.benchmark.results import read_results as read_results
    from tokroof.benchmark.run import bench as bench
    from tokroof.calibration.fitting import Calibration as Calibration
    from tokroof.calibration.fitting import calibrate as calibrate
    from tokroof.comparison import Comparison as Comparison
    from tokroof.comparison import compare as compare
    from tokroof.deployment.setup import Setup as Setup
    from tokroof.describe import describe_model as describe_model
    from tokroof.describe import list_models as list_models
    from tokroof.diagnosis.judge import Diagnosis as Diagnosis
    from tokroof.diagnosis.judge import diagnose as diagnose
    from tokroof.engines.profile import Profile as Profile
    from tokroof.errors import InputError as InputError
    from tokroof.errors import TokroofError as TokroofError
    from tokroof.errors import UnsupportedError as UnsupportedError
    from tokroof.estimates import Sweep as Sweep
    from tokroof.estimates import estimate as estimate
    from tokroof.estimates import sweep as sweep
    from tokroof.fit.score import Score as Score
    from tokroof.fit.score import score as score
    from tokroof.hardware.catalog import load_device as load_device
    from tokroof.hardware.detect import detect as detect
    from tokroof.hardware.listing import list_gpus as list_gpus
    from tokroof.hardware.listing import list_prices as list_prices
    from tokroof.hardware.price_update import update_prices as update_prices
    from tokroof.models.load import load_model as load_model
    from tokroof.planning.launch import launch_command as launch_command
    from tokroof.planning.request import ApiPrice as ApiPrice
    from tokroof.planning.request import Ownership as Ownership
    from tokroof.planning.request import PlanOptions as PlanOptions
    from tokroof.planning.request import Target as Target
    from tokroof.planning.result import Plan as Plan
    from tokroof.planning.search import plan as plan
    from tokroof.predict import Estimate as Estimate
    from tokroof.report.export import to_data as to_data
    from tokroof.shortlist import fits as fits
    from tokroof.simulation import SimulateOptions as SimulateOptions
    from tokroof.simulation import Simulation as Simulation
    from tokroof.simulation import simulate as simulate
    from tokroof.traces import read_trace as read_trace
    from tokroof.web.server import ui as ui
    from tokroof.working import explain as explain
    from tokroof.workload import Load as Load
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokroof' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"tokroof.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

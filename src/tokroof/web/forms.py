"""The page's fields. They are also the only keys that a request may set: none names a path."""

from dataclasses import dataclass, replace
from typing import Literal

from tokroof.report.html import page
from tokroof.report.markup import Child, Html, explained, tag


@dataclass(frozen=True)
class Field:
    """Named as its flag is, and typed as on the command line."""

    name: str
    label: str
    default: str = ""
    empty: str = ""  # what leaving it empty means
    options: str | None = None  # the list of /api/catalog that it searches
    kind: Literal["text", "chips", "file", "switch"] = "text"
    half: bool = False  # shares its line
    rare: bool = False  # under "More options"


_MODEL = Field("model", "Model", "llama-2-7b", options="models")
_CONFIG = Field("config", "Use your own config.json", kind="file")
_WEIGHTS = Field("weights", "Weight format", empty="checkpoint's", options="weights", half=True)
_INPUT = Field("input", "Prompt tokens", "512", empty="512", half=True)
_OUTPUT = Field("output", "Reply tokens", "256", empty="256", half=True)
_USERS = Field("users", "Users at once", half=True)
_RATE = Field("rate", "Requests a second", half=True)
_ENGINE = Field("engine", "Engine", empty="the usual", options="engines", half=True, rare=True)
_LONGEST = Field("max_context", "Longest request", empty="the usual", half=True, rare=True)
_SETUP = (
    Field("kv_dtype", "Cache format", empty="the usual", options="caches", half=True, rare=True),
    Field("gpu_count", "GPUs together", empty="1", half=True, rare=True),
    Field("memory", "Memory, GB", empty="the usual", half=True, rare=True),
    Field("context", "Cached tokens", empty="0", half=True, rare=True),
    _LONGEST,
)
FORMS = {
    "compare": (
        _MODEL,
        _CONFIG,
        Field("gpus", "GPUs", "t4,h100-sxm", "Add a GPU", options="gpus", kind="chips"),
        _INPUT,
        _OUTPUT,
        replace(_USERS, default="64", empty="1,8,64"),
        _WEIGHTS,
        _ENGINE,
        *_SETUP,
        Field("price", "Price, $ an hour", empty="the cheapest", half=True, rare=True),
    ),
    "plan": (
        replace(_MODEL, default="llama-3.1-8b"),
        _CONFIG,
        replace(_RATE, default="10"),
        replace(_USERS, label="Or users at once"),
        _INPUT,
        _OUTPUT,
        Field("ttft", "First token within", "500ms", half=True),
        Field("tpot", "Each token within", "40ms", half=True),
        Field("percentile", "At percentile", empty="the mean", half=True),
        Field("headroom", "Headroom", empty="25%", half=True),
        Field("gpus", "Only these GPUs", empty="Any; add to narrow", options="gpus", kind="chips"),
        Field("allow_4bit", "Allow 4-bit weights", kind="switch"),
        Field("buy", "Buy instead of renting", kind="switch"),
        Field("class", "Kind of GPU", empty="any", options="classes", half=True, rare=True),
        Field("budget", "Budget, $", empty="an hour, or to buy", half=True, rare=True),
        replace(_WEIGHTS, empty="the cheapest", rare=True),
        _ENGINE,
        _LONGEST,
        Field("spot", "Allow spot instances", kind="switch", rare=True),
    ),
    "check": (
        _MODEL,
        _CONFIG,
        Field("gpu", "GPU", "h100-sxm", options="gpus"),
        Field("tok_s", "Measured tok/s", "900", half=True),
        replace(_USERS, default="32", empty="1"),
        Field("results", "Use a benchmark's output instead", kind="file"),
        replace(_INPUT, default=""),
        replace(_OUTPUT, default=""),
        _WEIGHTS,
        replace(_ENGINE, rare=False),
        *_SETUP,
        Field("engine_version", "Engine version", empty="current", half=True, rare=True),
        Field("max_seqs", "Batch limit", empty="the usual", half=True, rare=True),
        replace(_RATE, rare=True),
    ),
}


def _control(view: str, field: Field) -> Html:
    own = f"{view}-{field.name}"
    error = tag("p.error", id=f"{own}-error", role="alert")
    shared = {"id": own, "aria_describedby": f"{own}-error"}
    label = tag("label", field.label, for_=own)
    content: Child
    if field.kind == "file":
        box = tag(
            "textarea",
            name=field.name,
            placeholder="Paste it here, or drop the file",
            aria_label=field.label,
            spellcheck="false",
            **shared,
        )
        choose = tag("button", "Choose a file", type="button", data_choose=True)
        clear = tag("button", "Clear", type="button", data_clear=True)
        picker = tag("input", type="file", hidden=True)
        content = tag("details.file", tag("summary", field.label), box, choose, clear, picker)
    elif field.kind == "switch":
        content = tag("input", type="checkbox", name=field.name, **shared), label
    else:
        chips = field.kind == "chips"
        typed = tag(
            "input",
            name=None if chips else field.name,
            value=None if chips else field.default,
            placeholder=field.empty or None,
            data_options=field.options,
            spellcheck="false",
            autocapitalize="off",
            **shared,
        )
        chosen = tag("ul.chips"), tag("input", name=field.name, value=field.default, hidden=True)
        content = label, chosen if chips else None, typed
    return tag(
        f"div.field.{field.kind}" + ".half" * field.half, content, error, data_field=field.name
    )


def _form(view: str) -> Html:
    usual, rare = ([_control(view, f) for f in FORMS[view] if f.rare == r] for r in (False, True))
    more = tag("details.more", tag("summary", "More options"), tag("div.fields", rare))
    failure = tag("p.error.general", role="alert")
    content = tag("div.fields", usual), more, failure
    return explained(tag("form", content, name=view, autocomplete="off", hidden=True))


def index() -> str:
    """The page, with a form for each view."""
    head = (
        tag("link", rel="stylesheet", href="static/results.css"),
        tag("link", rel="stylesheet", href="static/page.css"),
        tag("script", src="static/plotly.min.js", defer=True),
        tag("script", src="static/main.js", type="module"),
    )
    tabs = (tag("button", view.title(), type="button", data_view=view) for view in FORMS)
    bar = tag("nav", tabs), tag("button", "Copy link", type="button", data_copy="link")
    columns = tag("aside", map(_form, FORMS)), tag("main", id="result")
    return page("tokroof", head, bar, tag("div.columns", columns), tag("p.spoken", role="status"))

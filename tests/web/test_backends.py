"""Where the server and a site could differ: stopping a question, libraries, and loading."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import threading
from http.client import HTTPConnection
from urllib.parse import urlsplit

import browser
import pytest
from browser import ask, settled, started
from playwright.sync_api import expect

import tokroof
from tokroof.web import questions
from tokroof.web.site.runtime import PUBLIC_URL
from tokroof.web.threads import reply_in_thread

COMPARE = {"model": "llama-2-7b", "gpus": "t4,h100-sxm", "users": "7"}
LONG_PLAN = {
    "model": "llama-3.1-70b",
    "traffic": "rate",
    "rate": "300",
    "tpot": "40ms",
    "percentile": "99",
}
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
on_site = pytest.mark.parametrize(
    "backend", [pytest.param("site", marks=pytest.mark.site)], indirect=True
)


def quantised(pattern):
    """Compare's fields, with a config whose modules this pattern leaves unquantised."""
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    quantization = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [pattern],
    }
    return {
        "gpus": "h100,h200",
        "config": json.dumps(LLAMA | {"quantization_config": quantization}),
    }


def assert_as_here(reply, view, fields):
    """The reply is this Python's, to ten digits: its sums may round differently."""

    def rounded(reply):
        return re.sub(r"\d+\.\d{7,}", lambda number: f"{float(number[0]):.10g}", json.dumps(reply))

    assert rounded(reply) == rounded(questions.reply(view, json.dumps(fields).encode()))


def test_cancelling_ends_the_work_but_never_in_an_import(monkeypatch, tmp_path):
    importing, may_finish, stopped = threading.Event(), threading.Event(), threading.Event()
    (tmp_path / "slow_module.py").write_text(
        "import sys\nsys.importing.set()\nwhile not sys.may_finish.wait(0.01): pass\nwhole = True"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "importing", importing, raising=False)
    monkeypatch.setattr(sys, "may_finish", may_finish, raising=False)

    def endless(view, sent):
        try:
            import slow_module  # noqa: F401

            while True:
                threading.Event().wait(0.01)
        finally:
            stopped.set()

    async def abandon():
        asking = asyncio.create_task(reply_in_thread("plan", b"{}"))
        assert await asyncio.to_thread(importing.wait, 60)
        asking.cancel()
        assert not await asyncio.to_thread(stopped.wait, 0.2)
        may_finish.set()
        assert await asyncio.to_thread(stopped.wait, 60)

    monkeypatch.setattr(questions, "answer", endless)
    asyncio.run(abandon())
    assert sys.modules.pop("slow_module").whole


ENDLESS_UI = """
import os, signal, time, tokroof, tokroof.web.questions as questions
def endless(view, sent):
    try:
        os.write(1, b"working\\n")
        while True:
            time.sleep(0.01)
    finally:
        time.sleep(0.2)  # a slow clean-up must not be cut short
        os.write(1, b"stopped\\n")
questions.answer = endless
signal.signal(signal.SIGINT, signal.default_int_handler)
tokroof.ui(open_browser=False, ready=lambda address: print(address, flush=True))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a test can't send Ctrl-C there")
def test_an_endless_plan_stops_when_the_page_hangs_up_and_at_ctrl_c():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ENDLESS_UI], **pipes) as server:
        watchdog = threading.Timer(60, server.kill)
        watchdog.start()
        host = urlsplit(server.stdout.readline().strip()).netloc
        first, second = HTTPConnection(host), HTTPConnection(host)
        for connection in (first, second):
            connection.request("POST", "/api/plan", "{}")
            assert server.stdout.readline() == "working\n"
        first.close()
        assert server.stdout.readline() == "stopped\n"
        server.send_signal(signal.SIGINT)
        errors = server.communicate()[1]
        second.close()
        watchdog.cancel()
    assert (server.returncode, errors) == (0, "")


def test_an_abandoned_plan_gives_way_and_spoils_no_later_answer(visit):
    page = visit()
    started(page)
    script = """async (fields) => {
      const { ask } = await import("./static/backend.js");
      return ask("plan", fields, AbortSignal.timeout(1000));
    }"""
    assert "html" not in page.evaluate(script, LONG_PLAN)
    short = LONG_PLAN | {"gpus": "h200", "rate": "2"}
    for view, fields in [("compare", COMPARE), ("plan", short)]:
        assert_as_here(ask(page, view, fields), view, fields)


@on_site
def test_a_site_replies_as_the_server_does_where_their_libraries_differ(visit):
    page = visit()
    for fields, words in [
        (quantised(r"re:.*self_attn\.(q|k)_proj$"), "<h1>"),
        (quantised("re:(.|.|.)*(?<=x)"), "takes too long"),
        (quantised("re:("), "not a regular expression"),
        (COMPARE | {"model": "some-lab/some-model"}, "paste its config"),
        (COMPARE | {"config": "[" * 200 + "]" * 200}, "nest"),
        (COMPARE | {"config": " " * questions.MAX_REQUEST_BYTES}, "over the limit"),
        (COMPARE | {"gpus": "t4,é\ud800"}, "é"),
    ]:
        reply = ask(page, "compare", fields)
        assert words in reply.get("error", reply.get("html"))
        assert_as_here(reply, "compare", fields)


@on_site
def test_the_opening_answer_needs_no_runtime_and_a_failed_load_is_tried_again(context, address):
    page, held = context.new_page(), []
    page.route("**/*.wasm", lambda route: held.append(route))
    page.goto(address)
    settled(page)
    expect(page.locator("h1")).to_contain_text("llama-2-7b")
    expect(page.locator(".chart .main-svg").first).to_be_attached()
    expect(page.locator(".loading")).to_contain_text(re.compile(r"\d+ of \d+ MB"))
    page.wait_for_function("() => document.querySelector('progress').value > 0.3")

    # A link asks something else, so the stored answer must not stand under its form.
    page.goto("about:blank")
    page.goto(f"{address}#model=llama-3.1-8b")
    expect(page.locator(".loading")).to_be_visible()
    expect(page.locator("h1")).to_have_count(0)

    page.unroute_all(behavior="ignoreErrors")
    page.route("**/*.wasm", lambda route: route.fulfill(body="<html>A host's own 404 page"))
    page.reload()
    expect(page.get_by_text("pyodide.asm.wasm is damaged")).to_be_visible()
    page.unroute_all()
    assert "html" in ask(page, "compare", COMPARE)
    page.close()


@on_site
def test_a_site_starts_again_after_input_that_overflows_the_browsers_stack(context, address):
    page = context.new_page()
    page.goto(address)
    assert "call stack" in ask(page, "compare", COMPARE | {"config": "[" * 100_000})["error"]
    assert "html" in ask(page, "compare", COMPARE)
    page.close()


@on_site
def test_nothing_is_sent_once_a_site_has_loaded(visit):
    page = visit()
    started(page)
    sent = []
    page.on("request", lambda request: sent.append(request.url))
    assert "html" in ask(page, "compare", quantised("lm_head"))
    assert not [url for url in sent if not url.startswith("blob:")]


@pytest.mark.site
def test_a_site_with_no_runtime_takes_it_from_the_public_address_alone(context, pyodide, tmp_path):
    """The public copy is mocked with the local files."""
    tokroof.site(tmp_path / "site")
    wheel = next(pyodide.glob("numpy-*.whl"))

    def public_copy(route):
        name = route.request.url.removeprefix(PUBLIC_URL)
        path = wheel if name.startswith("numpy-") else pyodide / name
        route.fulfill(path=path, headers={"Access-Control-Allow-Origin": "*"})

    with browser.file_host(tmp_path / "site") as address, browser.file_host(tmp_path) as other:
        page = context.new_page()
        page.route(f"{PUBLIC_URL}*", public_copy)
        page.goto(address)
        assert "html" in ask(page, "compare", COMPARE)

        # The page's policy binds the worker too, whose own fetch is still on its prototype.
        reaches = """(url) => WorkerGlobalScope.prototype.fetch.call(self, url, { mode: "no-cors" })
          .then(() => true, () => false)"""
        (worker,) = page.workers
        assert [worker.evaluate(reaches, url) for url in (address, other)] == [True, False]
        page.close()

"""Time the page, from changing an input to every figure and chart being painted.

Run: python benchmarks/page.py (needs the `test` extra and Chromium).
"""

import itertools
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from browser import chromium, settled, ui

ROUNDS = 15
CHANGES = {
    "users": [str(20 + 3 * i) for i in range(ROUNDS)],
    "input": [str(100 + 17 * i) for i in range(ROUNDS)],
    "weights": ["awq", "gptq", "int8", "Q4_K_M", "Q8_0", "fp16"],
}
# The second frame starts once the first, which holds the change, has been painted.
CHANGE = """async ([name, value]) => {
  const box = document.forms.compare.elements[name], result = document.querySelector("#result");
  const start = performance.now();
  box.value = value;
  box.dispatchEvent(new Event("input", { bubbles: true }));
  await new Promise((done) => new MutationObserver(() => result.ariaBusy === "false" && done())
    .observe(result, { attributes: true }));
  await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
  const request = performance.getEntriesByName(new URL("api/compare", location).href).at(-1);
  return [performance.now() - start, request.duration];
}"""
PLAN_WITHOUT_END = """() => void (async () => {
  for (let rate = 10; ; rate++) {
    const body = JSON.stringify({ model: "llama-3.1-70b", rate: `${rate}`, tpot: "40ms" });
    await fetch("api/plan", { method: "POST", body });
  }
})()"""


def measure(page, title, name, values):
    changes = itertools.islice(itertools.cycle(values), ROUNDS)
    whole, server = zip(*(page.evaluate(CHANGE, [name, value]) for value in changes), strict=True)
    print(
        f"{title:28} median {statistics.median(whole):4.0f} ms, slowest {max(whole):4.0f} ms; "
        f"the server's part {statistics.median(server):3.0f} ms"
    )


def main():
    with ui() as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1360, "height": 900})
        page.goto(address)
        settled(page)
        for name, values in CHANGES.items():
            measure(page, f"Change {name}", name, values)
        page.evaluate(PLAN_WITHOUT_END)
        measure(page, "Change users during a plan", "users", CHANGES["users"])


if __name__ == "__main__":
    main()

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
ROW = "{:28}{:>12}{:>12}{:>12}{:>14}"
CHANGES = {
    "users": [str(20 + 3 * i) for i in range(ROUNDS)],
    "input": [str(100 + 17 * i) for i in range(ROUNDS)],
    "weights": ["awq", "gptq", "int8", "Q4_K_M", "Q8_0", "fp16"],
}
# Milliseconds until the server has answered, what is in sight is drawn, and all is painted.
CHANGE = """async ([name, value]) => {
  const box = document.forms.compare.elements[name], result = document.querySelector("#result");
  const start = performance.now(), since = () => performance.now() - start;
  const frame = () => new Promise(requestAnimationFrame);
  const painted = () => frame().then(() => new Promise((done) => setTimeout(done)));
  const next = (change) => new Promise((done) => new MutationObserver((_, observer) => {
    observer.disconnect();
    done();
  }).observe(result, change));
  performance.clearResourceTimings();
  box.value = value;
  box.dispatchEvent(new Event("input", { bubbles: true }));
  const inSight = next({ childList: true }).then(frame).then(since);
  const whole = await next({ attributeFilter: ["aria-busy"] }).then(painted).then(since);
  const [request] = performance.getEntriesByName(new URL("api/compare", location).href);
  return [request.duration, await inSight, whole];
}"""
PLAN_WITHOUT_END = """() => void (async () => {
  for (let rate = 10; ; rate++) {
    const body = JSON.stringify({ model: "llama-3.1-70b", rate: `${rate}`, tpot: "40ms" });
    await fetch("api/plan", { method: "POST", body });
  }
})()"""


def measure(page, title, name, values):
    # The browser's CPU time depends far less on what else the machine is doing.
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def cpu_ms():
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return next(m["value"] for m in metrics if m["name"] == "TaskDuration") * 1e3

    rounds = []
    for value in itertools.islice(itertools.cycle(values), ROUNDS):
        before = cpu_ms()
        rounds.append([*page.evaluate(CHANGE, [name, value]), cpu_ms() - before])
    cells = (f"{statistics.median(ms):.0f} ({max(ms):.0f})" for ms in zip(*rounds, strict=True))
    print(ROW.format(title, *cells))
    tools.detach()


def main():
    with ui() as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1360, "height": 900})
        page.goto(address)
        settled(page)
        print(
            ROW.format("Median (slowest), in ms", "Server", "In sight", "Everything", "Browser CPU")
        )
        for name, values in CHANGES.items():
            measure(page, f"Change {name}", name, values)
        page.evaluate(PLAN_WITHOUT_END)
        measure(page, "Change users during a plan", "users", CHANGES["users"])


if __name__ == "__main__":
    main()

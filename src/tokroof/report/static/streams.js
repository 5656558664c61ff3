// Plays text at each side's predicted speed, so that a figure can be felt.

const TEXT =
  "A language model writes its reply one token at a time. For every token the GPU reads the " +
  "weights from its memory again, so for a single user the speed of that memory counts for far " +
  "more than the speed of its arithmetic. When many people ask at once, one reading of the " +
  "weights serves them all, and the total climbs until the cache is full or compute runs out. ";
const LETTERS_A_TOKEN = 4;
const MOST_TOKENS = 1000;
const LONGEST_MS = 20000;
const REST_MS = 2500;
const STILL_MS = 1500;
const TICK_MS = 66;

let paused = matchMedia("(prefers-reduced-motion: reduce)").matches;
let timer;

export function playStreams() {
  clearInterval(timer);
  const streams = [...document.querySelectorAll(".stream")].map((box) => {
    const { ttftMs, tpotMs, tokens } = box.dataset;
    return { box, first: +ttftMs, each: +tpotMs, tokens: Math.min(tokens, MOST_TOKENS) };
  });
  if (!streams.length) return;
  const slowest = Math.max(...streams.map((s) => s.first + s.each * s.tokens));
  const round = Math.min(slowest, LONGEST_MS) + REST_MS;
  const show = (ms) => {
    for (const { box, first, each, tokens } of streams) {
      const made = ms < first ? 0 : Math.min(1 + Math.floor((ms - first) / each), tokens);
      box.textContent = "".padEnd(made * LETTERS_A_TOKEN, TEXT);
      const seconds = (Math.min(ms, first + each * (tokens - 1)) / 1000).toFixed(1);
      box.previousSibling.textContent = `One user's reply after ${seconds} s: ${made} of ${tokens} tokens`;
    }
  };
  document.querySelector("[data-pause]").textContent = paused ? "Play" : "Pause";
  if (paused) return show(STILL_MS);
  const start = performance.now();
  timer = setInterval(() => show((performance.now() - start) % round), TICK_MS);
}

addEventListener("click", (event) => {
  if (!event.target.matches("[data-pause]")) return;
  paused = !paused;
  playStreams();
});

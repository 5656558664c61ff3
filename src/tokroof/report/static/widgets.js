// Tips on terms, and buttons that copy.

// One tip for the whole page, outside the tables that scroll and would clip it.
const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });
tip.setAttribute("role", "tooltip");
document.body.append(tip);

function showTip({ target }) {
  tip.hidden = !target.matches?.("dfn");
  if (tip.hidden) return;
  tip.textContent = target.getAttribute("aria-description");
  const { left, bottom } = target.getBoundingClientRect();
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${scrollX + Math.max(8, Math.min(left, room))}px`;
  tip.style.top = `${scrollY + bottom + 6}px`;
}

addEventListener("pointerover", showTip);
addEventListener("focusin", showTip);
addEventListener("keydown", (event) => event.key === "Escape" && (tip.hidden = true));

addEventListener("click", async ({ target: button }) => {
  if (!button.matches("[data-copy]")) return;
  const label = (button.dataset.label ??= button.textContent);
  const text = button.dataset.copy === "link" ? location.href : button.previousSibling.textContent;
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Can't copy";
  }
  setTimeout(() => (button.textContent = label), 1500);
});

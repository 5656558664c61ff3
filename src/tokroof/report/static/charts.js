// Draws the figures that the Python side wrote into the markup, in the page's theme.

const drawn = new Map(); // by name; Plotly updates a chart much faster than it makes one

function template() {
  const style = getComputedStyle(document.body);
  const [ink, soft, rule, panel] = ["--ink", "--soft", "--rule", "--panel"].map((name) =>
    style.getPropertyValue(name),
  );
  const axis = {
    fixedrange: true, // no zooming, so that a finger scrolls the page
    gridcolor: rule,
    zeroline: false,
    tickangle: 0,
    tickfont: { color: soft },
    title: { font: { size: 12, color: soft }, standoff: 10 },
    separatethousands: true,
    exponentformat: "none",
  };
  const layout = {
    font: { family: style.fontFamily, size: 12, color: ink },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 72, r: 14, t: 6, b: 44 },
    showlegend: false,
    dragmode: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: panel, bordercolor: soft, font: { color: ink }, align: "left" },
    xaxis: axis,
    yaxis: { ...axis, ticklabelstandoff: 3 },
  };
  return { layout };
}

export function drawCharts() {
  const gap = document.querySelector("[name=gap]:checked")?.value;
  for (const pane of document.querySelectorAll("[data-gap]")) pane.hidden = pane.dataset.gap !== gap;
  const theme = template();
  const visible = [...document.querySelectorAll(".chart")].filter((slot) => slot.offsetParent);
  const sized = visible.map((slot) => [slot, slot.clientWidth]);
  for (const [slot, width] of sized) {
    const { name, figure } = slot.dataset;
    const { data, layout } = JSON.parse(figure);
    if (!drawn.has(name)) drawn.set(name, document.createElement("div"));
    slot.replaceChildren(drawn.get(name));
    const whole = { height: 310, ...layout, width, template: theme };
    Plotly.react(drawn.get(name), data, whole, { displayModeBar: false });
  }
}

let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (drawnWidth !== innerWidth) drawCharts();
  drawnWidth = innerWidth;
});
addEventListener("change", (event) => event.target.name === "gap" && drawCharts());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);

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
    ticklabeloverflow: "allow", // spares measuring every label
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

function place(slot) {
  const { name, figure } = slot.dataset;
  const { data, layout } = JSON.parse(figure);
  if (!drawn.has(name)) drawn.set(name, document.createElement("div"));
  slot.replaceChildren(drawn.get(name));
  slot.style.height = `${(layout.height ??= 310)}px`;
  return { slot, data, layout };
}

const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
let latest;

// The charts in sight come first; the rest follow once those are painted, unless replaced by then.
export async function drawCharts() {
  const gap = document.querySelector("[name=gap]:checked")?.value;
  for (const pane of document.querySelectorAll("[data-gap]")) pane.hidden = pane.dataset.gap !== gap;
  const charts = (latest = [...document.querySelectorAll(":not([hidden]) > .chart")].map(place));
  const theme = template();
  for (const chart of charts) {
    const { top, bottom, width } = chart.slot.getBoundingClientRect();
    Object.assign(chart.layout, { width, template: theme });
    chart.inSight = bottom > 0 && top < innerHeight;
  }
  const draw = ({ slot, data, layout }) =>
    Plotly.react(slot.firstChild, data, layout, { displayModeBar: false });
  charts.filter((chart) => chart.inSight).forEach(draw);
  await painted();
  if (charts === latest) charts.filter((chart) => !chart.inSight).forEach(draw);
}

let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (drawnWidth !== innerWidth) drawCharts();
  drawnWidth = innerWidth;
});
addEventListener("change", (event) => event.target.name === "gap" && drawCharts());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);

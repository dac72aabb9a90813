// Several jobs side by side: their curves on one chart, the settings that differ, and their metrics.

import { get } from "./api.js";
import { badge, card, fill, h, jobLink, scroller } from "./dom.js";
import { count, number, printable, word } from "./format.js";
import { axisStyle, CONFIG, colour, layoutStyle, loadPlotly, plain } from "./plot.js";

const TONES = ["blue", "amber", "green", "violet", "red", "faint"];
const DASHES = ["solid", "dash", "dot"];
const FEWEST_POINTS_WITHOUT_MARKERS = 50;

const toneOf = (index) => TONES[index % TONES.length];

// Each row is a heading and a cell for each job.
function sideBySide(label, jobs, rows) {
  const heading = (job, i) =>
    h(
      "th",
      { scope: "col" },
      h("span", { style: `color: var(--${toneOf(i)})`, "aria-hidden": "true" }, "■ "),
      jobLink(job.id, job.name),
    );
  const row = ([name, cells]) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, printable(name)),
      cells.map((cell) => h("td", {}, cell)),
    );
  const head = h("thead", {}, h("tr", {}, h("td"), jobs.map(heading)));
  return scroller(label, h("table", { class: "side-by-side" }, head, h("tbody", {}, rows.map(row))), true);
}

function settingRows({ jobs, settings }) {
  const setting = ({ name, values }) => [name, values.map((value) => (value ? h("code", {}, printable(value)) : "–"))];
  return [
    ["state", jobs.map((job) => badge(word(job.state)))],
    ["step", jobs.map((job) => count(job.step))],
    ...settings.map(setting),
  ];
}

function metricRows({ name, best, values }) {
  const better = { BEST_LOWEST: "lowest", BEST_HIGHEST: "highest" }[best];
  const extremes = (end) => {
    const reached = values.filter((each) => each[end]).map((each) => each[end].value);
    if (reached.length === 0) return [];
    const winner = better && (end === "lowest" ? Math.min : Math.max)(...reached);
    const cell = ({ [end]: extreme }) =>
      extreme
        ? [
            h("span", { class: extreme.value === winner && "winner" }, number(extreme.value)),
            h("span", { class: "faint" }, ` at step ${count(extreme.step)}`),
          ]
        : "–";
    return [[`${name} ${better ? "best" : end}`, values.map(cell)]];
  };
  return [
    ...(better ? [better] : ["lowest", "highest"]).flatMap(extremes),
    [`${name} last`, values.map((each) => number(each.last))],
  ];
}

function traces({ jobs, curves }) {
  return curves.map(({ steps, values }, i) => ({
    name: plain(jobs[i].name),
    x: steps.map(Number),
    y: values,
    mode: steps.length < FEWEST_POINTS_WITHOUT_MARKERS ? "lines+markers" : "lines",
    line: { width: 1.4, color: colour(toneOf(i)), dash: DASHES[Math.floor(i / TONES.length) % DASHES.length] },
  }));
}

export function comparePage(query) {
  document.title = "Compare · Ballast";
  const title = h("h1", {}, "Compare");
  if (!query.jobs) {
    const hint = h("p", {}, "Tick some jobs in ", h("a", { href: "#/jobs" }, "the list"), " to compare them.");
    return { parts: [title, hint], update: () => get("jobs", {}) };
  }
  const choose = () => {
    location.hash = `#/compare?${new URLSearchParams({ ...query, metric: metric.value })}`;
  };
  const metric = h("select", { onchange: choose });
  const logarithmic = h("input", { type: "checkbox", onchange: () => draw() });
  const chart = h("div", { role: "img", "aria-label": "The jobs' curves. `ballast metrics --csv` has the numbers." });
  const controls = h(
    "div",
    { class: "row spread" },
    h("label", {}, "Metric ", metric),
    h("label", {}, logarithmic, " log scale"),
  );
  const [settings, metrics] = [card("Settings that differ"), card("Metrics")];
  let comparison;
  let closed = false;

  async function draw() {
    if (closed || !comparison) return;
    const layout = {
      ...layoutStyle(),
      height: 380,
      margin: { l: 44, r: 12, t: 12, b: 40 },
      legend: { orientation: "h", y: -0.2 },
      uirevision: "kept",
      xaxis: { ...axisStyle(), title: { text: "step" } },
      yaxis: { ...axisStyle(), type: logarithmic.checked ? "log" : "linear" },
    };
    await window.Plotly.react(chart, traces(comparison), layout, CONFIG);
  }

  async function update() {
    [comparison] = await Promise.all([get("compare", query), loadPlotly()]);
    const option = ({ name }) =>
      h("option", { value: name, selected: name === comparison.curve_metric && "" }, printable(name));
    fill(metric, ...comparison.metrics.map(option));
    fill(settings.body, sideBySide("settings", comparison.jobs, settingRows(comparison)));
    fill(metrics.body, sideBySide("metrics", comparison.jobs, comparison.metrics.flatMap(metricRows)));
    await draw();
  }

  function close() {
    closed = true;
    window.Plotly?.purge(chart);
  }

  return { parts: [title, card("Curves", controls, chart), settings, metrics], update, close };
}

// A job's metrics, each in a row of one chart, over a strip of its worker count.

import { get } from "./api.js";
import { card, h } from "./dom.js";
import { printable, word } from "./format.js";
import { axisStyle, CONFIG, colour, layoutStyle, loadPlotly, plain } from "./plot.js";

const ROW_PIXELS = 210;
const STRIP_PIXELS = 110;
const GAP_PIXELS = 30;

// `loss` and `eval_loss` share a row.
const rowOf = (metric, all) => (metric.startsWith("eval_") && all.includes(metric.slice(5)) ? metric.slice(5) : metric);

function marks(page, curves) {
  const { x, y } = curves.workers;
  const events = (...kinds) =>
    page.events
      .filter((event) => kinds.includes(word(event.kind)))
      .map((event) => [event.step, event.message.slice(0, 120)]);
  return [
    ["checkpoint", "triangle-up", "green", page.checkpoints.map((saved) => [saved.step, "saved"])],
    ["audit", "line-ns-open", "blue", curves.audits.map((step) => [step, "audited"])],
    ["repair", "cross", "amber", events("repair")],
    ["rollback", "triangle-left", "red", events("rollback")],
    ["fork", "star", "violet", page.job.parent ? [[page.job.parent.step, "forked"]] : []],
    [
      "resize",
      "diamond",
      "amber",
      x.flatMap((step, i) => (i > 0 && y[i] !== y[i - 1] ? [[step, `${y[i - 1]} to ${y[i]} workers`]] : [])),
    ],
    ["failure", "x", "red", events("failure", "worker_lost")],
    ["not finite", "circle-open", "violet", curves.not_finite.map(([name, step]) => [step, name])],
  ].filter(([, , , points]) => points.length > 0);
}

function stripTraces(page, curves) {
  const { x, y } = curves.workers;
  const top = Math.max(1, ...y);
  const workers = {
    name: "workers",
    x: [...x, curves.last_step],
    y: [...y, y.at(-1)],
    mode: "lines",
    fill: "tozeroy",
    line: { shape: "hv", width: 1, color: colour("faint") },
    fillcolor: colour("line"),
    showlegend: false,
  };
  const markers = marks(page, curves).map(([name, symbol, tone, points], level, all) => ({
    name,
    x: points.map(([step]) => Number(step)),
    y: points.map(() => (top * (level + 0.6)) / Math.max(4, all.length)),
    text: points.map(([, text]) => plain(text)),
    hovertemplate: "step %{x}: %{text}<extra></extra>",
    mode: "markers",
    marker: { symbol, size: 10, color: colour(tone) },
    cliponaxis: false,
  }));
  return [workers, ...markers];
}

export class Curves {
  #job;
  #choices = h("div", { class: "row", role: "group", "aria-label": "metrics to show" });
  #chart = h("div", {
    role: "img",
    "aria-label": "Metrics and workers by step. `ballast metrics --csv` has the numbers.",
  });
  #empty = h("p", { class: "faint" }, "It has reported no step.");
  #logarithmic = h("input", { type: "checkbox", onchange: () => this.#draw() });
  #rows = new Map();
  #theme = matchMedia("(prefers-color-scheme: dark)");
  #range = {};
  #requests = 0;
  #page;
  #curves;
  #parent;
  #shown;

  constructor(job) {
    this.#job = job;
    const scale = h("label", {}, this.#logarithmic, " log scale");
    this.section = card("Curves", h("div", { class: "row spread" }, this.#choices, scale), this.#empty, this.#chart);
    this.#theme.onchange = () => this.#draw();
  }

  async update(page) {
    this.#page = page;
    const { step, update_time: time, metrics } = page.job;
    const version = JSON.stringify([step, time, Object.entries(metrics).sort()]);
    if (version !== this.#shown) await this.#fetch();
    this.#shown = version;
  }

  close() {
    this.#requests += 1;
    this.#theme.onchange = null;
    window.Plotly?.purge(this.#chart);
  }

  async #fetch() {
    this.#requests += 1;
    const request = this.#requests;
    const { job, parent_name: parentName } = this.#page;
    const fetchCurves = (id) => get("curves", { job: id, ...this.#range });
    // The parent may be deleted at any time.
    const [curves, parent] = await Promise.all([
      fetchCurves(this.#job),
      parentName && fetchCurves(job.parent.job_id).catch(() => undefined),
      loadPlotly(),
    ]);
    if (request !== this.#requests) return;
    this.#curves = curves;
    this.#parent = parent;
    const names = Object.keys(curves.metrics);
    for (const row of names.map((name) => rowOf(name, names))) {
      if (this.#rows.has(row)) continue;
      const evaluated = (row.startsWith("eval_") && row !== "eval_count") || names.includes(`eval_${row}`);
      const usual = row === "loss" || (evaluated && this.#checked().length < 3);
      this.#rows.set(row, h("input", { type: "checkbox", checked: usual, onchange: () => this.#draw() }));
      this.#choices.append(h("label", {}, this.#rows.get(row), " ", printable(row)));
    }
    await this.#draw();
  }

  // From the top, with the loss first.
  #checked() {
    const rows = [...this.#rows].filter(([, box]) => box.checked).map(([name]) => name);
    return rows.sort((a, b) => (b === "loss") - (a === "loss"));
  }

  // A zoom fetches that range again, in more detail.
  #zoomed(change) {
    const [from, to] = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (from === undefined && !change["xaxis.autorange"]) return;
    this.#range = from === undefined ? {} : { from: Math.floor(from), to: Math.ceil(to) };
    this.#fetch().catch(() => (this.#shown = undefined));
  }

  async #draw() {
    if (!this.#curves?.workers.x.length) return;
    this.#empty.hidden = true;
    const rows = this.#checked();
    const height = STRIP_PIXELS + rows.length * ROW_PIXELS;
    const axis = { ...axisStyle(), fixedrange: true };
    const label = (text, y) => ({
      text: plain(text),
      y,
      x: 0,
      xref: "paper",
      yref: "paper",
      xanchor: "left",
      yanchor: "bottom",
      showarrow: false,
    });
    const stripTop = (STRIP_PIXELS - GAP_PIXELS) / height;
    const traces = stripTraces(this.#page, this.#curves);
    const failures = traces.find((trace) => trace.name === "failure")?.x ?? [];
    const layout = {
      height: height + 70,
      margin: { l: 44, r: 12, t: 6, b: 64 },
      ...layoutStyle(),
      legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
      uirevision: "kept",
      xaxis: { ...axis, fixedrange: false },
      yaxis: {
        ...axis,
        domain: [0, stripTop],
        rangemode: "tozero",
        dtick: Math.ceil(Math.max(1, ...this.#curves.workers.y) / 2),
      },
      annotations: [label("workers, by step", stripTop)],
      shapes: failures.slice(0, 50).map((x) => ({
        type: "line",
        x0: x,
        x1: x,
        yref: "paper",
        y0: 0,
        y1: 1,
        line: { color: colour("red"), width: 1, dash: "dot" },
      })),
    };
    const names = Object.keys(this.#curves.metrics);
    rows.forEach((row, i) => {
      const top = 1 - (i * ROW_PIXELS + GAP_PIXELS) / height;
      const members = names.filter((name) => rowOf(name, names) === row).sort((a, b) => a.length - b.length);
      const domain = [1 - ((i + 1) * ROW_PIXELS) / height, top];
      layout[`yaxis${i + 2}`] = { ...axis, domain, type: this.#logarithmic.checked ? "log" : "linear" };
      layout.annotations.push(label(members.join(" and ") || row, top));
      for (const name of members) {
        const sparse = name.startsWith("eval_");
        const inherited = this.#parent?.metrics[name];
        if (inherited) {
          const style = {
            line: { width: 1, color: colour("faint") },
            legendgroup: "parent",
            showlegend: !traces.some((each) => each.legendgroup),
          };
          traces.push({
            ...inherited,
            ...style,
            name: plain(`parent ${this.#page.parent_name}`),
            yaxis: `y${i + 2}`,
            mode: "lines",
          });
        }
        const line = { width: 1.3, color: colour(sparse ? "violet" : "blue") };
        traces.push({
          ...this.#curves.metrics[name],
          name: plain(name),
          yaxis: `y${i + 2}`,
          mode: sparse ? "lines+markers" : "lines",
          line,
          showlegend: false,
        });
      }
    });
    const first = !this.#chart.data;
    await window.Plotly.react(this.#chart, traces, layout, CONFIG);
    if (first) this.#chart.on("plotly_relayout", (change) => this.#zoomed(change));
  }
}

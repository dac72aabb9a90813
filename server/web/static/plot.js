// What the charts have in common.

import { h } from "./dom.js";
import { printable } from "./format.js";

let library;
export function loadPlotly() {
  library ??= new Promise((resolve, reject) => {
    const onerror = () => {
      library = undefined;
      reject(new Error("Cannot load the charts."));
    };
    document.head.append(h("script", { src: "plotly.min.js", onload: () => resolve(window.Plotly), onerror }));
  });
  return library;
}

// Plotly reads tags and links in any text that it is given.
export const plain = (text) => printable(text).replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export const axisStyle = () => ({ gridcolor: colour("line"), zeroline: false, automargin: true });

export const layoutStyle = () => ({
  paper_bgcolor: colour("card"),
  plot_bgcolor: colour("card"),
  font: { color: colour("text"), family: "system-ui, sans-serif" },
  showlegend: true,
});

export const CONFIG = { responsive: true, displayModeBar: false, doubleClick: "autosize" };

import { get } from "./api.js";
import { badge, bar, card, figure, fill, h, jobLink, pager, table } from "./dom.js";
import { age, count, firstLine, number, printable, word } from "./format.js";

// The ids of the jobs to compare. They stay chosen through a search or a change of page.
const chosen = new Set();
const compare = h("a");

function showChoice() {
  compare.href = `#/compare?${new URLSearchParams({ jobs: [...chosen].join(",") })}`;
  compare.textContent = chosen.size > 0 ? `Compare ${chosen.size} selected` : "Compare";
}

function checkbox(job) {
  const onchange = (event) => {
    chosen[event.target.checked ? "add" : "delete"](job.id);
    showChoice();
  };
  return h("input", {
    type: "checkbox",
    "aria-label": `Select ${job.name} (${job.id})`,
    checked: chosen.has(job.id) && "",
    onchange,
  });
}

const JOB = { Job: (job) => [checkbox(job), " ", jobLink(job.id, job.name)], Owner: (job) => job.owner };
const step = (job) => count(job.step) + (job.total_steps > 0 ? ` / ${count(job.total_steps)}` : "");
const loss = (job) => number(job.metrics.loss);
const message = (job) => printable(firstLine(job.message));

const RUNNING = {
  ...JOB,
  Workers: (job) => job.worker_count,
  Progress: (job) => bar({ running: job.total_steps > 0 ? job.step / job.total_steps : 0 }),
  Step: step,
  Loss: loss,
  "Samples/s": (job) => count(Math.round(job.samples_per_second)),
  Activity: message,
};
const QUEUED = {
  ...JOB,
  Priority: (job) => job.priority,
  Submitted: (job) => age(job.create_time),
  "Why it waits": message,
};
const REST = {
  ...JOB,
  State: (job) => badge(word(job.state)),
  Step: step,
  Loss: loss,
  Ended: (job) => age(job.update_time),
  Message: message,
};

export function jobsPage(query) {
  document.title = "Jobs · Ballast";
  const figures = h("dl", { class: "figures" });
  const [running, queued, rest] = [card("Running"), card("Queue"), card("Finished and paused")];
  const search = h("input", {
    type: "search",
    placeholder: "Name contains",
    "aria-label": "Name contains",
    value: query.name ?? "",
  });
  const filter = (event) => {
    event.preventDefault();
    location.hash = `#/jobs?${new URLSearchParams({ name: search.value })}`;
  };

  async function update() {
    const page = await get("jobs", query);
    const { slots, job_counts: jobs } = page;
    fill(
      figures,
      figure("Running", count(jobs.running)),
      figure("Queued", count(jobs.queued)),
      figure("Slots in use", `${count(slots.busy)} of ${count(slots.ready)}`, `${count(slots.wanted)} wanted`),
      figure("Succeeded", count(jobs.succeeded)),
      figure("Failed", count(jobs.failed)),
    );
    for (const [section, state, columns] of [
      [running, "running", RUNNING],
      [queued, "queued", QUEUED],
    ]) {
      const shown = page[state].length;
      const more =
        !query.name &&
        shown < jobs[state] &&
        h("p", { class: "faint" }, `The first ${shown} of ${count(jobs[state])}.`);
      fill(section.body, table(`${state} jobs`, page[state], columns), more);
    }
    fill(rest.body, table("other jobs", page.rest, REST, { tall: true }), pager("jobs", query, page.next_page));
  }

  const heading = h(
    "div",
    { class: "row spread" },
    h("h1", {}, "Jobs"),
    h("div", { class: "row" }, compare, h("form", { onsubmit: filter }, search)),
  );
  showChoice();
  return { parts: [heading, figures, running, queued, rest], update };
}

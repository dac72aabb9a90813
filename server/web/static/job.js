import { get } from "./api.js";
import { Curves } from "./curves.js";
import { badge, bar, card, figure, fill, h, jobLink, table } from "./dom.js";
import {
  afterFirstLine,
  age,
  bytes,
  clock,
  count,
  duration,
  firstLine,
  number,
  percent,
  printable,
  word,
} from "./format.js";

const MOST_LOG_LINES = 2000;
const PHASES = { data: "Data", compute: "Compute", waiting: "Waiting for peers", saving: "Saving" };

const total = (time) => time.data + time.compute + time.waiting + time.saving;

function heading({ job, parent_name: parentName }) {
  const facts = [job.id, `submitted ${age(job.create_time)} by ${job.owner}`];
  const tail = job.failure?.log_tail ?? [];
  return [
    h(
      "div",
      { class: "row" },
      h("h1", {}, job.name),
      badge(word(job.state)),
      h("span", { class: "faint" }, facts.join(" · ")),
    ),
    h("p", { class: word(job.state) === "failed" && "failed" }, printable(firstLine(job.message))),
    h("p", { class: "faint" }, h("code", {}, printable(job.spec.command.join(" ")))),
    job.parent &&
      h(
        "p",
        {},
        "A fork of ",
        parentName ? jobLink(job.parent.job_id, parentName) : `the deleted job ${job.parent.job_id}`,
        ` at step ${count(job.parent.step)}`,
      ),
    job.same_bits_ended_by.map((reason) => h("p", { class: "warning" }, `Same bits ended: ${printable(reason)}`)),
    job.missed_checkpoints.map(({ step, cause }) =>
      h("p", { class: "warning" }, `Step ${step} was not kept: ${printable(cause)}`),
    ),
    job.skipped_steps > 0 &&
      h(
        "p",
        { class: "warning" },
        `Skipped steps: ${count(job.skipped_steps)}, most recently step ${count(job.last_skipped_step)}`,
      ),
    job.warnings.map(({ message }) => h("p", { class: "warning" }, `Warning: ${printable(message)}`)),
    word(job.state) === "failed" && h("pre", {}, printable(afterFirstLine(job.message) || tail.join("\n"))),
  ].flat();
}

function figures({ job, all_steps: steps, running_seconds: held }) {
  const speed = job.samples_per_second;
  const left =
    speed > 0 &&
    job.total_steps > 0 &&
    `${duration(((job.total_steps - job.step) * job.training.global_batch) / speed)} left`;
  const training = Math.min(1, (total(steps) - steps.saving) / held);
  const bits = job.same_bits ? "yes" : "no";
  return [
    figure("Step", count(job.step), job.total_steps > 0 && `of ${count(job.total_steps)}`),
    figure("Loss", number(job.metrics.loss)),
    figure("Samples/s", speed > 0 ? count(Math.round(speed)) : "–", left),
    figure("Workers", job.workers.length, job.training && `for ${job.training.replicas} replicas`),
    figure("Time training", steps.steps > 0 ? percent(training) : "–", held > 0 && `of ${duration(held)} with slots`),
    figure(
      "Same bits",
      job.training ? h("span", { class: bits }, bits) : "–",
      job.same_bits && job.verified_step > 0 && `verified up to step ${count(job.verified_step)}`,
    ),
  ];
}

function workers(job) {
  const most = Math.max(...job.workers.map((worker) => worker.peak_memory_bytes));
  const share = ({ memory_bytes: now, peak_memory_bytes: peak }) =>
    bar({ running: now / most, peak: (peak - now) / most });
  const columns = {
    Rank: (worker) => worker.rank,
    Node: (worker) => h("span", { title: worker.slot }, printable(worker.node)),
    Replicas: (worker) => worker.replica_count || word(worker.state),
    Now: (worker) => bytes(worker.memory_bytes),
    Peak: (worker) => bytes(worker.peak_memory_bytes),
    "Side by side": share,
  };
  return table(
    "workers",
    job.workers.toSorted((a, b) => a.rank - b.rank),
    columns,
    { empty: "It has no workers now." },
  );
}

function stepTime(time) {
  if (time.steps === 0) return [h("p", { class: "faint" }, "No step has been timed.")];
  const phases = Object.keys(PHASES);
  const columns = {
    Phase: (phase) => [h("span", { class: phase, "aria-hidden": "true" }, "■ "), PHASES[phase]],
    "Per step": (phase) => duration(time[phase] / time.steps),
    Share: (phase) => percent(time[phase] / total(time)),
  };
  return [
    bar(Object.fromEntries(phases.map((phase) => [phase, time[phase] / total(time)])), "thick"),
    table("phases", phases, columns),
    h("p", { class: "faint" }, `The first worker's mean over the last ${time.steps} steps.`),
  ];
}

const EVENTS = {
  Time: (event) => clock(event.time),
  Step: (event) => count(event.step),
  Kind: (event) => h("span", { class: word(event.kind) }, word(event.kind).replaceAll("_", " ")),
  Message: ({ message }) => {
    const [summary, traceback] = [firstLine(message), afterFirstLine(message)].map(printable);
    return traceback ? h("details", {}, h("summary", {}, summary), h("pre", {}, traceback)) : summary;
  },
};
const checkpointColumns = (job) => ({
  Step: (saved) => count(saved.step),
  ...(job.best_checkpoint && {
    Score: (saved) => number(saved.score) + (saved.uri === job.best_checkpoint.uri ? " (best)" : ""),
  }),
  Saved: (saved) => age(saved.time),
  Size: (saved) => bytes(saved.size_bytes),
  Digest: (saved) => h("code", {}, saved.digest),
  Place: (saved) => h("code", {}, printable(saved.uri)),
});

// Follows the end of the log, unless the reader has scrolled up.
function appendLines(box, lines) {
  const atEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
  for (const line of lines) {
    box.querySelector(`[data-unfinished="${line.worker}"]`)?.remove();
    const marks = { "data-unfinished": line.unfinished && line.worker };
    box.append(h("div", marks, h("span", { class: "faint" }, `[${line.rank}] `), printable(line.text)));
  }
  while (box.childElementCount > MOST_LOG_LINES) box.firstElementChild.remove();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

export function jobPage(query) {
  const [head, numbers] = [h("div"), h("dl", { class: "figures" })];
  const [memory, time] = [card("Memory per worker"), card("Where a step's time goes")];
  const [events, checkpoints] = [card("Events"), card("Checkpoints")];
  const log = h("pre", { class: "scroll", tabindex: 0, role: "log", "aria-live": "off", "aria-label": "output" });
  const curves = new Curves(query.job);
  let after = 0;
  let closed = false;

  async function update() {
    const [page, { lines }] = await Promise.all([get("job", query), get("logs", { ...query, after })]);
    if (closed) return;
    document.title = `${page.job.name} · Ballast`;
    fill(head, ...heading(page));
    fill(numbers, ...figures(page));
    fill(memory.body, workers(page.job));
    fill(time.body, ...stepTime(page.recent_steps));
    fill(events.body, table("events", page.events, EVENTS));
    fill(checkpoints.body, table("checkpoints", page.checkpoints, checkpointColumns(page.job)));
    appendLines(log, lines);
    after = lines.at(-1)?.sequence ?? after;
    await curves.update(page);
  }

  function close() {
    closed = true;
    curves.close();
  }

  const pair = h("div", { class: "columns" }, memory, time);
  return { parts: [head, numbers, curves.section, pair, events, checkpoints, card("Logs", log)], update, close };
}

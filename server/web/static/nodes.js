import { get } from "./api.js";
import { badge, bar, fill, h, jobLink, pager, table } from "./dom.js";
import { bytes, printable, word } from "./format.js";

function memory(slot) {
  const [used, total] = [Number(slot.memory_used_bytes), Number(slot.memory_total_bytes)];
  if (total > 0) return [`${bytes(used)} of ${bytes(total)}`, bar({ running: used / total })];
  return used > 0 ? bytes(used) : "–";
}

function nodeCard(node, jobNames) {
  const labels = Object.entries(node.labels)
    .sort()
    .map(([name, value]) => printable(`${name}=${value}`));
  const holder = (slot) => {
    if (slot.fault) return h("span", { class: "failed" }, `withdrawn: ${slot.fault}`);
    return slot.job_id ? jobLink(slot.job_id, jobNames[slot.job_id]) : h("span", { class: "faint" }, "free");
  };
  // The start of a GPU's UUID is enough to find it in nvidia-smi.
  const columns = { Slot: (slot) => h("span", { title: slot.id }, slot.id.slice(0, 12)), Memory: memory, Job: holder };
  return h(
    "section",
    { "aria-label": node.name },
    h("h2", {}, printable(node.name), " ", badge(node.stopped ? "stopped" : word(node.state))),
    h(
      "div",
      { class: "row faint" },
      [node.address, ...labels].map((text) => h("span", {}, text)),
    ),
    node.nccl_fault && h("p", { class: "warning" }, `Its GPUs get no new workers: ${printable(node.nccl_fault)}`),
    table(`slots of ${node.name}`, node.slots, columns, { empty: "It has no slots." }),
  );
}

export function nodesPage(query) {
  document.title = "Nodes · Ballast";
  const body = h("div");

  async function update() {
    const page = await get("nodes", query);
    fill(
      body,
      h(
        "div",
        { class: "columns" },
        page.nodes.map((node) => nodeCard(node, page.jobs)),
      ),
      page.nodes.length === 0 && h("p", {}, "No agent has called in yet."),
      pager("nodes", query, page.next_page),
    );
  }

  return { parts: [h("h1", {}, "Nodes"), body], update };
}

// Shows the page that the address names, and keeps it up to date.

import { SignedOut, signIn, signOut } from "./api.js";
import { comparePage } from "./compare.js";
import { h } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { nodesPage } from "./nodes.js";

const PAGES = new Map([
  ["/jobs", jobsPage],
  ["/job", jobPage],
  ["/compare", comparePage],
  ["/nodes", nodesPage],
]);
const PERIOD_MS = 2000;

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const leave = document.querySelector("#sign-out");
let current;

function tell(message) {
  trouble.hidden = !message;
  if (trouble.textContent !== message) trouble.textContent = message;
}

function askForToken(reason) {
  current.close?.();
  current = {};
  const input = h("input", { type: "password", autocomplete: "off", required: "" });
  const submit = (event) => {
    event.preventDefault();
    signIn(input.value.trim());
    route();
  };
  main.replaceChildren(
    h(
      "section",
      { class: "stack" },
      h("h1", {}, "Sign in"),
      h("p", {}, "Open the link that ", h("code", {}, "ballast dashboard"), " prints, or give a token."),
      h("form", { class: "row", onsubmit: submit }, h("label", {}, "Token ", input), h("button", {}, "Sign in")),
    ),
  );
  leave.hidden = true;
  tell(reason);
  input.focus();
}

async function keepUpToDate(page) {
  do {
    try {
      await page.update();
      if (page !== current) return;
      leave.hidden = false;
      tell("");
    } catch (error) {
      if (page !== current) return;
      if (error instanceof SignedOut) return askForToken(error.message);
      tell(error.message);
    }
    do await new Promise((wake) => setTimeout(wake, PERIOD_MS));
    while (document.hidden && page === current);
  } while (page === current);
}

function route() {
  if (location.hash.startsWith("#token=")) {
    signIn(decodeURIComponent(location.hash.slice("#token=".length)));
    history.replaceState(null, "", "#/jobs");
  }
  const [path, query] = location.hash.slice(1).split("?");
  const tab = path === "/nodes" ? "#/nodes" : "#/jobs";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === tab ? "page" : null;
  const arrived = current === undefined;
  current?.close?.();
  current = (PAGES.get(path) ?? jobsPage)(Object.fromEntries(new URLSearchParams(query)));
  main.replaceChildren(...current.parts);
  if (!arrived) main.focus({ preventScroll: true });
  keepUpToDate(current);
}

leave.addEventListener("click", () => {
  signOut();
  route();
});
addEventListener("hashchange", route);
route();

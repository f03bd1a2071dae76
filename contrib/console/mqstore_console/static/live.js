// Keeps a page with charts up to date: fetches it again, and takes over the parts that are marked data-live.

import { Chart } from "./chart.js";

const PERIOD_MS = 2000;
// A slow server is asked less often, so that it spends at most a tenth of its time on this page.
const REST_FACTOR = 9;
const MAX_PERIOD_MS = 30000;

const charts = [...document.querySelectorAll("[data-chart]")].map((figure) => new Chart(figure));
const stale = document.getElementById("stale");

function addSample(page) {
  const { at, sample } = page.getElementById("sample").dataset;
  if (!sample) return;
  const values = JSON.parse(sample);
  for (const chart of charts) chart.add(Number(at), values[chart.name]);
}

// Replacing a part would lose a selection, the keyboard's place, or a click that has begun.
function isInUse(part) {
  const selection = getSelection();
  return (!selection.isCollapsed && selection.containsNode(part, true)) ||
    part.querySelector(":focus-visible, :active") !== null;
}

function takeOver(page) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (!fresh || fresh.innerHTML === part.innerHTML || isInUse(part)) continue;
    const scrolled = [...part.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
    part.replaceChildren(...fresh.childNodes);
    part.querySelectorAll(".scroll").forEach((table, index) => { table.scrollLeft = scrolled[index] ?? 0; });
  }
}

// Returns what is wrong, if anything.
async function refresh() {
  let response, text;
  try {
    response = await fetch(location.href);
    text = await response.text();
  } catch {
    return "The console has stopped. Start it again, and open its new link.";
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!response.ok) return (page.getElementById("error") ?? page.body).textContent;
  addSample(page);
  takeOver(page);
  return null;
}

async function keepFresh() {
  const began = performance.now();
  const trouble = await refresh();
  stale.hidden = !trouble;
  stale.textContent = trouble ? `What you see is out of date. ${trouble}` : "";
  setTimeout(keepFresh, Math.min(Math.max(PERIOD_MS, REST_FACTOR * (performance.now() - began)), MAX_PERIOD_MS));
}

if (charts.length) {
  addSample(document);
  setTimeout(keepFresh, PERIOD_MS / 2);
}

// The page as a whole: the run, the view and the filter, and what the keys do.

import { bar, byId, explain, fill, make, setOptions } from "./dom.js";
import { bindKeys } from "./keys.js";
import { showOverview, showProgress } from "./overview.js";
import { filter, matching, showFilters } from "./queue.js";
import { compareNext, stopComparing } from "./related.js";
import { askName, remember, reviewer } from "./reviewer.js";
import { ask, listeners } from "./server.js";
import { Session, say } from "./session.js";
import * as viewer from "./viewer.js";
import { percent, scans, when } from "./words.js";

const POLL_MS = 3000;
const EVERYTHING = { status: "open", kind: "any", pair: null };
let [run, view, loads, recount] = [null, "workspace", 0, null];

const page = {
  overview: null,
  session: null,
  finished: () => load(),
  renamed: () => page.session?.viewing.blind !== reviewer.blind && setBlind(reviewer.blind),
  decided() {
    clearTimeout(recount);
    recount = setTimeout(() => count().catch(() => {}), 150);
  },
  empty(empty) {
    byId("stage").hidden = byId("case").hidden = empty;
    byId("nothing").hidden = !empty;
    if (empty) explainEmptiness();
    if (!byId("curtain").hidden) reveal(view);
  },
};

function reveal(id) {
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== id;
  byId("to-queue").ariaCurrent = view === "workspace" ? "page" : null;
  byId("to-overview").ariaCurrent = view === "overview" ? "page" : null;
}

function turnTo(id) {
  view = id;
  if (byId("curtain").hidden) reveal(id);
}

function explainEmptiness() {
  const { overview } = page;
  const waiting = matching(overview, EVERYTHING);
  const toOverview = ["See the overview", () => turnTo("overview")];
  const toDecided = ["Show the decided scans", () => openQueue({ status: "decided" })];
  const later = overview.closed ? "" : " The run has not finished, so more may come.";
  const tell = (...words) => explain(byId("nothing"), ...words);
  Object.assign(byId("workspace"), { ariaBusy: false }).dataset.scan = "";
  if (!overview.tally.some((sort) => sort.kind !== "none")) {
    const others = overview.runs.length > 1 ? " Other runs are listed at the top." : "";
    tell("Nothing to review", `This run has questioned none of this site's labels.${later}${others}`, overview.tally.length > 0 && toDecided);
  } else if (filter.status === "open" && !waiting) {
    tell("All reviewed", `Every questioned scan has a decision. Decisions count from the next round or run.${later}`, toOverview, toDecided);
  } else if (filter.status === "open" && filter.kind === "sample" && !filter.pair && overview.agreement.size) {
    tell("The sample is reviewed", "The overview shows how often reviewers agreed with the method.", toOverview, ["Go on with the rest", () => openQueue({})]);
  } else {
    tell("No scan fits these filters", `Without them, ${waiting ? scans(waiting) : "nothing"} would be left to review.`, ["Clear the filters", () => openQueue({})]);
  }
}

function draw() {
  const { overview } = page;
  const title = ({ method, time }, i) => `${method} · ${when(time)}${i || overview.runs.length < 2 ? "" : " (latest)"}`;
  setOptions(byId("run"), overview.runs.map((other, i) => [other.run, title(other, i)]), overview.run);
  byId("site").textContent = overview.site;
  document.title = `Label review · ${overview.site}`;
  showProgress(overview);
  showFilters(overview, reviewer.blind);
  showOverview(overview, openQueue, reviewer.blind);
}

async function count() {
  const before = loads;
  const overview = await ask("overview", { run });
  if (before !== loads || JSON.stringify(overview) === JSON.stringify(page.overview)) return;
  if (overview.runs.length > page.overview.runs.length) say("warning", "A new run has begun. You can choose it at the top.");
  page.overview = overview;
  draw();
}

/** Start the queue afresh, at `preferred` if it has that scan. */
async function load(preferred) {
  const mine = ++loads;
  page.session = null;
  try {
    const overview = await ask("overview", { run });
    if (mine !== loads) return;
    [page.overview, run] = [overview, overview.run];
    draw();
    page.session = new Session(page, filter);
    await page.session.start(preferred);
  } catch (error) {
    if (mine !== loads) return;
    page.session = null;
    explain(byId("curtain"), "The review cannot be opened", error.message, ["Try again", () => load()]);
    reveal("curtain");
  }
}

function openQueue(wanted) {
  Object.assign(filter, EVERYTHING, wanted);
  turnTo("workspace");
  return load();
}

function setBlind(blind) {
  remember({ blind });
  if (blind) filter.pair = null;
  say("");
  return load(page.session?.shown?.scan);
}

async function poll() {
  try {
    if (page.session) await Promise.all([page.session.watch(), count()]);
    byId("connection").hidden = true;
    if (page.session && !byId("nothing").hidden && matching(page.overview, filter)) await load();
  } catch (error) {
    Object.assign(byId("connection"), { hidden: false, className: "error", textContent: error.message });
  }
  setTimeout(poll, POLL_MS);
}

listeners.busy = (work) => {
  const banner = byId("connection");
  if (!work) banner.hidden ||= banner.className === "busy";
  else if (page.session) Object.assign(banner, { hidden: false, className: "busy", textContent: `${work.doing}: ${percent(work.share)}` });
  else {
    const note = make("p", "A long log takes a while the first time. After that, only what is new is read.");
    fill(byId("curtain"), make("h2", work.doing), bar([work.share, "proposed"]), note);
    reveal("curtain");
  }
};

const decide = (decision, label) => page.session?.decide(decision, label);
const digits = Array.from({ length: 9 }, (_, i) => [i + 1, () => page.overview.classes[i] && decide("relabel", page.overview.classes[i])]);
const [next, previous] = [1, -1].map((by) => () => page.session?.step(by));
const panning = Object.entries({ Left: [60, 0], Right: [-60, 0], Up: [0, 60], Down: [0, -60] });

bindKeys(
  {
    Decide: [
      ["A", "Accept the proposed label", { a: () => decide("accept") }],
      ["K", "Keep the recorded label", { k: () => decide("keep") }],
      ["1–9", "Choose a class", Object.fromEntries(digits)],
      ["C", "Choose from all classes", { c: () => page.session?.pick() }],
      ["X", "Exclude as ungradable", { x: () => decide("exclude") }],
      ["U", "Undo", { u: () => page.session?.undo() }],
      ["R", "Type a reason; Enter ends it", { r: () => byId("reason").focus() }],
    ],
    Look: [
      ["+ −", "Zoom", { "+": () => viewer.zoom(1.25), "=": () => viewer.zoom(1.25), "-": () => viewer.zoom(0.8) }],
      ["Shift arrows", "Pan", Object.fromEntries(panning.map(([way, by]) => [`Shift+Arrow${way}`, () => viewer.pan(...by)]))],
      ["Z", "Actual size", { z: viewer.actualSize }],
      [", .", "Brightness", { ",": () => viewer.adjust("brightness", -0.1), ".": () => viewer.adjust("brightness", 0.1) }],
      ["[ ]", "Contrast", { "[": () => viewer.adjust("contrast", -0.1), "]": () => viewer.adjust("contrast", 0.1) }],
      ["I", "Invert", { i: viewer.invert }],
      ["0", "Reset the view", { 0: viewer.reset }],
    ],
    Move: [
      ["↓ ↑", "Next and previous scan", { ArrowDown: next, ArrowRight: next, ArrowUp: previous, ArrowLeft: previous }],
      ["S", "Set a related scan beside it", { s: () => compareNext(1), "Shift+s": () => compareNext(-1) }],
      ["Esc", "Close the related scan", { Escape: stopComparing }],
    ],
    Page: [
      ["B", "Blind mode", { b: () => setBlind(!reviewer.blind) }],
      ["O", "Overview or queue", { o: () => turnTo(view === "workspace" ? "overview" : "workspace") }],
      ["?", "These keys", { "?": () => byId("help").showModal() }],
    ],
  },
  { once: ["Decide", "Page"], allowed: (heading) => heading === "Page" || !byId("workspace").hidden },
);

byId("to-queue").onclick = () => turnTo("workspace");
byId("to-overview").onclick = () => turnTo("overview");
byId("to-help").onclick = () => byId("help").showModal();
byId("blind").onclick = () => setBlind(!reviewer.blind);
byId("reviewer").onclick = () => askName().then(page.renamed);
byId("run").onchange = () => {
  [run, filter.pair] = [byId("run").value, null];
  say("");
  load();
};
byId("filters").onchange = () => openQueue({ status: byId("status").value, kind: byId("kind").value, pair: JSON.parse(byId("pair").value) });
addEventListener("unhandledrejection", ({ reason }) => say("error", reason.message));

if (!reviewer.name) await askName(); // first, so that a blind reviewer never glimpses a label
await load();
setTimeout(poll, POLL_MS);

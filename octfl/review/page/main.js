// The page as a whole: the run, the view and the filter, and what the keys do.

import { readAddress, writeAddress } from "./address.js";
import { skipped } from "./agreement.js";
import { settleUnanswered } from "./decisions.js";
import { bar, byId, explain, fill, make, setOptions } from "./dom.js";
import { hint, say } from "./footer.js";
import * as journal from "./journal.js";
import { bindKeys, offerFocus, scanHasFocus } from "./keys.js";
import { showOverview, showProgress } from "./overview.js";
import { EVERYTHING, filter, limitFilter, matching, showFilters } from "./queue.js";
import { compareNext, stopComparing } from "./related.js";
import { askName, changePassword, identify, isBlind, mayBeBlind, remember, rememberProtocol, reviewer, signOut } from "./reviewer.js";
import { Failure, ask, listeners } from "./server.js";
import { Session } from "./session.js";
import { firstShownSlice, isCase, stepSlice, toggleHeat } from "./slices.js";
import * as viewer from "./viewer.js";
import { items, percent, when } from "./words.js";

const POLL_MS = 3000;
let run = null;
let view = "workspace";
let scan = null;
let loads = 0;
let recount = null;
let searchText = null;
/** Whether the last load failed for want of an answer, and so is worth another try. */
let stalled = false;

const page = {
  overview: null,
  session: null,
  looking: () => view === "workspace",
  finished: () => load(null, true),
  renamed: () => load(scan),
  refresh: () => load(scan),
  returnTo(wantedRun, wantedScan) {
    run = wantedRun;
    view = "workspace";
    return load(wantedScan).then(() => page.session && reveal(view));
  },
  moved(to, step) {
    scan = to;
    requestAnimationFrame(() => setTimeout(keepPlace, 0, step)); // a change of address would hold up the painting
  },
  decided() {
    clearTimeout(recount);
    recount = setTimeout(() => count().catch(() => {}), 150);
  },
  empty(empty) {
    byId("stage").hidden = byId("case").hidden = empty;
    byId("nothing").hidden = !empty;
    if (empty) explainEmptiness();
    if (!byId("curtain").hidden) reveal(view);
    if (empty) offerFocus();
  },
};

const keepPlace = (step) => writeAddress({ run, view, scan, filter: { ...filter } }, step);

function reveal(id) {
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== id;
  byId("to-queue").ariaCurrent = view === "workspace" ? "page" : null;
  byId("to-overview").ariaCurrent = view === "overview" ? "page" : null;
}

function turnTo(id, step = true) {
  view = id;
  keepPlace(step);
  if (!byId("curtain").hidden) return;
  if (id === "workspace" && !page.session) return openCovered(scan, false);
  reveal(id);
  page.session?.hold();
  offerFocus();
}

function explainEmptiness() {
  const { overview } = page;
  const waiting = matching(overview, EVERYTHING);
  const withOthers = matching(overview, { ...EVERYTHING, status: "waiting" });
  const toOverview = ["See the overview", () => turnTo("overview")];
  const toDecided = [reviewer.masked ? "Show what I graded" : "Show the decided scans", () => openQueue({ status: "decided" })];
  const later = overview.closed ? "" : " The run has not finished, so more may come.";
  const tell = (...words) => explain(byId("nothing"), ...words);
  Object.assign(byId("workspace"), { ariaBusy: false, className: "" }).dataset.scan = "";
  if (filter.search) {
    const why = isBlind() ? "A blind search needs a whole patient id or file name." : "No patient id or file name in this run holds that text.";
    tell("No scan was found", why, ["Back to the queue", () => openQueue({})]);
  } else if (!overview.tally.length && filter.kind === "any") {
    const others = overview.runs.length > 1 ? " Other runs are listed at the top." : "";
    tell("Nothing to review", `This run has questioned none of this site's labels. To correct one all the same, search for it.${later}${others}`, toOverview);
  } else if (filter.status === "open" && !waiting && reviewer.masked) {
    tell("All graded", `Nothing is waiting for your grade.${later}`, toOverview, toDecided);
  } else if (filter.status === "open" && !waiting && withOthers && !reviewer.adjudicates) {
    tell("Your part is done", `You have passed ${items(withOthers, overview)} on to your colleagues.`, toOverview, toDecided);
  } else if (filter.status === "open" && !waiting && withOthers) {
    tell("No disagreement to settle", `The graders have ${items(withOthers, overview)} to go. Any that they disagree on will appear here.`, toOverview, toDecided);
  } else if (filter.status === "open" && !waiting) {
    tell("All reviewed", `Every questioned scan has a decision. Decisions count from the next round or run.${later}`, toOverview, toDecided);
  } else if (filter.status === "open" && filter.kind === "sample" && !filter.pair && overview.sample.length) {
    tell("Your part of the sample is done", "It measures how often reviewers agree with the method.", toOverview, ["Go on with the rest", () => openQueue({})]);
  } else if (filter.status === "open" && filter.kind === "held_back" && !reviewer.adjudicates && !filter.pair) {
    tell("Your part of the held-back set is done", "The next evaluation uses its grades.", toOverview, ["Go on with the rest", () => openQueue({})]);
  } else {
    tell("No scan fits these filters", `Without them, ${waiting ? items(waiting, overview) : "nothing"} would be left to review.`, ["Clear the filters", () => openQueue({})]);
  }
}

function draw() {
  const { overview } = page;
  const title = ({ method, time }, i) => `${method} · ${when(time)}${i || overview.runs.length < 2 ? "" : " (latest)"}`;
  setOptions(byId("run"), overview.runs.map((other, i) => [other.run, title(other, i)]), overview.run);
  byId("site").textContent = overview.site;
  document.title = `Label review · ${overview.site}`;
  showProgress(overview);
  showFilters(overview);
  fill(byId("skipped"), filter.kind === "sample" && !filter.search && overview.agreement && skipped(overview, openQueue));
  showOverview(overview, openQueue, page.decided);
}

/** Take a fresh overview, and announce a run that the one before did not have. */
function adopt(overview) {
  const grew = page.overview && overview.runs.length > page.overview.runs.length;
  if (grew && overview.run !== overview.runs[0].run) say("warning", "A new run has begun. You can choose it at the top.");
  page.overview = overview;
}

async function count() {
  const before = loads;
  const overview = await ask("overview", { run, blind: isBlind() });
  if (before !== loads || JSON.stringify(overview) === JSON.stringify(page.overview)) return;
  if (overview.two_graders !== page.overview.two_graders) return load(scan);
  adopt(overview);
  draw();
  if (page.session?.shown) await page.session.queue.follow(matching(overview, filter));
}

function fail(error, ...actions) {
  page.session = null;
  stalled = error.status === 0;
  explain(byId("curtain"), "The review cannot be opened", error.message, ...actions);
  reveal("curtain");
}

/**
 * Start afresh, at the item `preferred` if that is given. With `step`, the browser's Back leads to where it was.
 * The queue is fetched only once it is in view, since whoever is sent its labels is no longer blind to them.
 */
async function load(preferred = null, step = false) {
  const mine = ++loads;
  page.session = null;
  scan = preferred;
  stalled = false;
  byId("workspace").ariaBusy = true;
  try {
    const blind = isBlind();
    const overview = await ask("overview", { run, blind });
    if (mine !== loads) return;
    rememberProtocol(overview.two_graders);
    if (blind !== isBlind()) return await load(preferred, step);
    adopt(overview);
    run = overview.run;
    limitFilter(overview);
    keepPlace(step);
    draw();
    if (view === "overview") return reveal(view);
    page.session = new Session(page, filter);
    await page.session.start(preferred);
  } catch (error) {
    if (mine === loads) fail(error, ["Try again", () => load(preferred)], error.status === 422 && run && ["Open the latest run", () => chooseRun(null)]);
  }
}

/** Load the queue behind the curtain, which stays until the labels of the scan before are off the screen. */
function openCovered(preferred, step) {
  fill(byId("curtain"), make("p", "Opening…"));
  reveal("curtain");
  return load(preferred, step);
}

/** Show the queue under a filter. `wanted` may also name the `scan` to open, and turn `blind` mode on. */
function openQueue({ scan = null, blind, ...wanted }) {
  Object.assign(filter, EVERYTHING, wanted);
  if (blind) remember({ blind });
  const covered = view !== "workspace";
  view = "workspace";
  return covered ? openCovered(scan, true) : load(scan, true);
}

function chooseRun(wanted) {
  run = wanted;
  filter.pair = null;
  say("");
  return load(null, true);
}

function toggleBlind() {
  if (reviewer.masked) return say("warning", "At this site two graders each grade blind, so that neither is swayed.");
  if (!mayBeBlind()) return;
  remember({ blind: !reviewer.blind });
  say("");
  return load(scan, true);
}

/** Go to the place in the address, after a reload or the browser's Back. */
function follow(place) {
  const wanted = { ...EVERYTHING, ...place.filter };
  const same = page.session && place.run === run && JSON.stringify(wanted) === JSON.stringify(filter);
  run = place.run;
  view = place.view;
  Object.assign(filter, wanted);
  if (!same || !place.scan) return openCovered(place.scan, false);
  if (byId("curtain").hidden) reveal(view);
  return page.session.open(place.scan);
}

async function poll() {
  try {
    if (stalled) await load(scan);
    if (byId("curtain").hidden) await Promise.all([page.session?.watch(), count()]);
    await settleUnanswered(page);
    await page.session?.resume();
    byId("connection").hidden = true;
    if (page.session && !byId("nothing").hidden && !filter.search) await (matching(page.overview, filter) ? load() : explainEmptiness());
  } catch (error) {
    const textContent = `${error.message} Every decision that the page called saved is safe.`;
    Object.assign(byId("connection"), { hidden: false, className: "error", textContent });
  }
  setTimeout(poll, POLL_MS);
}

listeners.busy = (work) => {
  const banner = byId("connection");
  if (!work) banner.hidden ||= banner.className === "busy";
  else if (byId("curtain").hidden) Object.assign(banner, { hidden: false, className: "busy", textContent: `${work.doing}: ${percent(work.share)}` });
  else {
    const note = make("p", "A long log takes a while the first time. After that, only what is new is read.");
    fill(byId("curtain"), make("h2", work.doing), bar([work.share, "proposed"]), note);
    reveal("curtain");
  }
};

function allowed(heading) {
  if (heading === "Page") return true;
  if (byId("workspace").hidden) return false;
  if (heading === "Decide" && !scanHasFocus()) return hint("Keys decide only while the scan has the focus. Click it, or press ", make("kbd", "Esc"), ".");
  return true;
}

async function search(text) {
  searchText = text;
  viewer.enlarge(false);
  if (view !== "workspace") await turnTo("workspace");
  byId("search").focus();
  byId("search").value = searchText ?? filter.search;
  if (!searchText) byId("search").select();
}

/** Text that was typed on the scan goes to the search, where it was most likely meant to. */
function typed(text, slowly) {
  search(text);
  const quicken = slowly && make("button", { onclick: trustPace }, "I was grading: take my keys at this pace");
  say("warning", make("b", "That looked like typing, so nothing was decided. "), make("kbd", "Enter"), " searches, and ", make("kbd", "Esc"), " goes back to the scan. ", quicken);
}

/** Timing cannot tell a quick grader from a slow typist, so the reviewer says which they are. */
function trustPace() {
  remember({ quick: true });
  say("", "Decide on this scan again. To search, press ", make("kbd", "/"), " first.");
}

const beginsId = (text) => !reviewer.quick && Boolean(page.overview?.id_starts.some((start) => start.startsWith(text.toLowerCase())));

const decide = (decision, label) => (alone) => page.session?.decisions.decide(decision, label, alone);
const ifAlone = (action) => async (alone) => (await alone) && action();
const digit = (i) => (alone) => (page.overview.classes[i] ? decide("relabel", page.overview.classes[i])(alone) : typed(String(i + 1)));
const digits = Array.from({ length: 9 }, (_, i) => [i + 1, digit(i)]);
const [next, previous] = [1, -1].map((by) => () => page.session?.step(by));
const [right, left] = [1, -1].map((by) => () => (isCase() ? stepSlice(by) : page.session?.step(by)));
const panning = Object.entries({ Left: [60, 0], Right: [-60, 0], Up: [0, 60], Down: [0, -60] });

bindKeys(
  {
    Decide: [
      ["A", "Accept the proposed label", { a: decide("accept") }],
      ["K", "Keep the recorded label", { k: decide("keep") }],
      ["1–9", "Choose a diagnosis", Object.fromEntries(digits)],
      ["C", "Choose from all diagnoses", { c: ifAlone(() => page.session?.decisions.pick()) }],
      ["E", "Something else: other pathology", { e: decide("other") }],
      ["X", "Ungradable", { x: decide("exclude") }],
      ["Q", "Ask a colleague", { q: decide("ask") }],
      ["G", "Send to the graders (adjudicators)", { g: decide("send") }],
      ["U", "Undo the choice that the footer names", { u: (alone) => page.session?.decisions.undo(alone) }],
      ["R", "Type a reason; Enter ends it", { r: () => byId("reason").focus() }],
    ],
    Look: [
      ["H", "Heat map: why the model thinks so", { h: toggleHeat }],
      ["+ −", "Zoom", { "+": () => viewer.zoom(1.25), "=": () => viewer.zoom(1.25), "-": () => viewer.zoom(0.8) }],
      ["Shift arrows", "Pan", Object.fromEntries(panning.map(([way, by]) => [`Shift+Arrow${way}`, () => viewer.pan(...by)]))],
      ["F", "Full screen", { f: ifAlone(viewer.toggleLarge) }],
      ["Z", "Actual size", { z: viewer.actualSize }],
      [", .", "Brightness", { ",": () => viewer.adjust("brightness", -0.1), ".": () => viewer.adjust("brightness", 0.1) }],
      ["[ ]", "Contrast", { "[": () => viewer.adjust("contrast", -0.1), "]": () => viewer.adjust("contrast", 0.1) }],
      ["I", "Invert", { i: viewer.invert }],
      ["0", "Reset the view", { 0: viewer.reset }],
    ],
    Move: [
      ["↓ ↑", "Next and previous in the list", { ArrowDown: next, ArrowUp: previous }],
      ["→ ←", "Next and previous slice of a case", { ArrowRight: right, ArrowLeft: left, PageDown: () => stepSlice(1), PageUp: () => stepSlice(-1) }],
      ["Home", "Back to the slice it opened on", { Home: firstShownSlice }],
      ["S", "Set a related scan beside it", { s: () => compareNext(1), "Shift+s": () => compareNext(-1) }],
      ["Esc", "Back to the scan; close the related one", { Escape: stopComparing }],
    ],
    Page: [
      ["/", "Search by patient or file name", { "/": () => search() }],
      ["B", "Blind mode", { b: ifAlone(toggleBlind) }],
      ["O", "Overview or queue", { o: () => turnTo(view === "workspace" ? "overview" : "workspace") }],
      ["?", "These keys", { "?": () => byId("help").showModal() }],
    ],
  },
  { once: ["Decide", "Page"], allowed, beginsId, typed, saving: () => page.session?.decisions.saving },
);

byId("to-queue").onclick = () => turnTo("workspace");
byId("to-overview").onclick = () => turnTo("overview");
byId("to-help").onclick = () => byId("help").showModal();
byId("blind").onclick = toggleBlind;
byId("reviewer").onclick = () => (reviewer.role ? changePassword() : askName().then(page.renamed));
byId("sign-out").onclick = async () => {
  await page.session?.decisions.saving;
  await signOut();
};
byId("run").onchange = () => chooseRun(byId("run").value);
byId("filters").onchange = () => openQueue({ status: byId("status").value, kind: byId("kind").value, pair: JSON.parse(byId("pair").value) });
byId("searching").onsubmit = (event) => {
  event.preventDefault();
  say("");
  openQueue({ ...filter, search: byId("search").value.trim() });
};
byId("search").oninput = () => !byId("search").value && filter.search && openQueue({ ...filter, search: "" });
byId("search").onblur = () => document.hasFocus() && (byId("search").value = filter.search);
addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof Failure) event.preventDefault(); // any other is a fault of the page, for the console too
  say("error", event.reason.message);
});

try {
  await identify();
  addEventListener("popstate", () => follow(readAddress()));
  await follow(readAddress());
  setTimeout(poll, journal.unanswered() ? 0 : POLL_MS);
} catch (error) {
  fail(error, ["Try again", () => location.reload()]);
}

// The overview: progress, agreement with the method, and the table of class pairs.

import { kappas, withMethod } from "./agreement.js";
import { bar, byId, details, fill, make } from "./dom.js";
import { say } from "./footer.js";
import { isBlind, reviewer } from "./reviewer.js";
import { ask } from "./server.js";
import { KINDS, OUTCOMES, POLICIES, items, named, number, pair, when } from "./words.js";

const PATIENCE_S = 120; // for requests that cover many scans

const total = (sorts, test = () => true) => sorts.filter(test).reduce((sum, { count }) => sum + count, 0);
const questioned = ({ tally }) => tally.filter((sort) => sort.kind !== "none");
const decided = (sort) => sort.outcome;

function outcomes(sorts) {
  const all = total(sorts) || 1;
  return bar(...Object.keys(OUTCOMES).map((name) => [total(sorts, (sort) => sort.outcome === name) / all, name]));
}

/** A blind person is sent no outcomes, and one of two graders only their own progress. */
export function showProgress(overview) {
  const sorts = reviewer.masked ? overview.tally.filter((sort) => sort.status !== "waiting") : overview.tally;
  const done = total(sorts, (sort) => sort.status === "decided");
  const all = total(sorts);
  const text = `${number(done)} of ${number(all)} ${reviewer.masked ? "graded" : "decided"}`;
  fill(byId("progress"), all > 0 && [isBlind() ? bar([done / all, "proposed"]) : outcomes(sorts), text]);
}

function progress(overview, open) {
  const sorts = overview.tally;
  const line = (sort, text, count, wanted) => {
    const attributes = { onclick: () => open(wanted), "data-key": text, disabled: !wanted };
    return make("button.line", attributes, make(`i.dot.${sort}`), make("span", text), make("b", number(count)));
  };
  const meaning = { accepted: "The method's label was right", kept: "The recorded label was right", relabelled: "It was something else", other: "Other pathology", excluded: "Ungradable" };
  const kinds = Object.entries(KINDS).filter(([kind]) => sorts.some((sort) => sort.kind === kind));
  const left = (test) => total(sorts, (sort) => !sort.outcome && test(sort));
  const waiting = overview.two_graders
    ? ["Not graded yet", "Waiting for a second grade", "The graders disagree: for the adjudicator"].map((text, grades) =>
        line("open", text, left((sort) => sort.grade_count === grades), reviewer.adjudicates && { status: grades < 2 ? "waiting" : "open" }),
      )
    : kinds.map(([kind, [, text]]) => line("open", `${text}, not yet decided`, left((sort) => sort.kind === kind), { kind }));
  const referred = overview.two_graders ? 0 : left((sort) => sort.referred);
  return make(
    "section.card",
    { id: "team-progress" },
    make("h2", "How far is the review?"),
    make("p.figure", make("strong", number(total(sorts, decided))), ` of ${items(total(sorts), overview)} decided`),
    outcomes(sorts),
    Object.entries(meaning).map(([status, text]) => line(status, text, total(sorts, (sort) => sort.outcome === status), { status })),
    waiting,
    referred > 0 && line("open", "Of those, passed on to a colleague", referred, { kind: "referred", status: "any" }),
    make("div.actions", exporting(overview, "Export the grades", "grades.csv"), exporting(overview, "Export κ", "kappa.csv")),
  );
}

const exporting = (overview, text, name) => make("button", { onclick: () => download(overview, name), "data-key": name }, text);

async function download({ run }, name) {
  const tables = await ask("export", { run }, PATIENCE_S);
  const href = URL.createObjectURL(new Blob(["\ufeff", tables[name]], { type: "text/csv" })); // the mark tells Excel that it is UTF-8
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 1000 * PATIENCE_S);
}

function blindProgress(overview) {
  const done = total(overview.tally, (sort) => sort.status === "decided");
  return make(
    "section.card",
    make("h2", "How far is the review?"),
    make("p.figure", make("strong", number(done)), ` of ${items(total(overview.tally), overview)} decided`),
    make("p.soft", "Blind mode leaves out your colleagues' answers and the counts by label. Turn it off at the top to see those."),
    make("p.soft", "The queue then shows its labels too, so do any blind grading first."),
  );
}

function graders(overview) {
  if (!overview.graders.length) return null;
  const row = ({ name, graded, left }) => make("tr", make("th", { scope: "row" }, name), make("td", number(graded)), make("td", number(left)), make("td", bar([graded / (graded + left || 1), "proposed"])));
  const head = make("tr", ["Grader", "Graded", "Left", "Progress"].map((name) => make("th", { scope: "col" }, name)));
  return make("section.card.wide", { id: "graders" }, make("h2", "How far is each grader?"), make("table.plain", make("thead", head), make("tbody", overview.graders.map(row))));
}

function heldBack(overview, open, recount) {
  const sorts = overview.held_back;
  if (!sorts.length) return null;
  const done = total(sorts, (sort) => sort.status === "decided");
  const unsent = reviewer.adjudicates ? total(sorts, (sort) => sort.sendable) : 0;
  const button = (text, onclick) => make("button", { onclick, "data-key": text }, text);
  const send = async () => {
    say("", "Sending…");
    const { sent } = await ask("send-held-back", { run: overview.run }, PATIENCE_S);
    say("saved", make("b", `Sent ${items(sent, overview)} to the graders.`));
    recount();
  };
  const grades = reviewer.masked || (!overview.two_graders && reviewer.role !== "reader");
  return make(
    "section.card.wide",
    { id: "held-back" },
    make("h2", "The held-back set"),
    make("p.figure", make("strong", number(done)), ` of ${items(total(sorts), overview)} ${reviewer.masked ? "graded" : "decided"}`),
    make("p.soft", "Models are tested on these, and never trained on them. Once they are graded, a model is scored against people's grades."),
    make(
      "div.actions",
      unsent > 0 && button(`Send ${items(unsent, overview)} to the graders`, send),
      grades && total(sorts, (sort) => sort.status === "open") > 0 && button("Grade the held-back set, blind", () => open({ kind: "held_back", blind: true })),
      !isBlind() && button("See the held-back set", () => open({ kind: "held_back", status: "any" })),
    ),
  );
}

function ownProgress(overview, open) {
  const left = (sorts) => total(sorts, (sort) => sort.status === "open");
  const done = total(overview.tally, (sort) => sort.status === "decided");
  const toSample = { onclick: () => open({ kind: "sample" }), "data-key": "sample" };
  return make(
    "section.card.wide",
    make("h2", "How far are you?"),
    make("p.figure", make("strong", number(done)), ` of ${items(done + left(overview.tally), overview)} graded`),
    make("p.soft", "The adjudicator and readers see who agrees with whom. You do not, so that it cannot sway your grades."),
    left(overview.sample) > 0 && [
      make("p.soft", `A random sample measures how often the method is right. It has ${number(left(overview.sample))} left for you, and counts only up to the first that you skip.`),
      make("div.actions", make("button.primary", toSample, "Grade the random sample")),
    ],
  );
}

function pairs(overview, open) {
  const sorts = questioned(overview);
  if (!sorts.length) return null;
  const [rows, columns] = ["recorded", "proposed"].map((side) => {
    const used = new Set(sorts.map((sort) => sort[side]));
    return [...new Set([...overview.classes, ...used])].filter((name) => used.has(name) || overview.classes.length <= 6);
  });
  const between = (from, to) => sorts.filter((sort) => sort.recorded === from && sort.proposed === to);
  const most = Math.max(...rows.flatMap((from) => columns.map((to) => total(between(from, to)))));
  const cell = (from, to) => {
    const here = between(from, to);
    if (!here.length) return make("td.faint", "–");
    const attributes = {
      onclick: () => open({ pair: [from, to], status: "any" }),
      title: pair(from, to),
      "data-key": JSON.stringify([from, to]),
      style: { backgroundColor: `rgb(124 196 232 / ${0.04 + (0.2 * total(here)) / most})` },
    };
    const accepted = total(here, (sort) => sort.outcome === "accepted");
    const note = total(here, decided) ? `${number(accepted)} of ${number(total(here, decided))} accepted` : "none decided";
    return make("td", make("button", attributes, make("b", number(total(here))), make("span", note), outcomes(here)));
  };
  const head = make("tr", make("th.faint", "Recorded ↓  Proposed →"), columns.map((to) => make("th", { scope: "col" }, named(to))));
  const body = rows.map((from) => make("tr", make("th", { scope: "row" }, named(from)), columns.map((to) => cell(from, to))));
  return make(
    "section.card.wide",
    make("h2", "Which labels does the method want to change?"),
    make("div.scroll", make("table", make("thead", head), make("tbody", body))),
    make("p.faint", "Choose a cell to see its scans."),
  );
}

function cards() {
  if (reviewer.masked) return [ownProgress, heldBack];
  return isBlind() ? [blindProgress, withMethod, heldBack] : [progress, withMethod, graders, heldBack, kappas, pairs];
}

/** `open` shows the queue under a filter, and `recount` fetches the overview again. */
export function showOverview(overview, open, recount) {
  const { method, time } = overview.runs.find(({ run }) => run === overview.run);
  const about = `Method: ${method}. Run ${overview.run}, opened ${when(time)}, is ${overview.closed ? "finished" : "not finished"}.`;
  const two = overview.two_graders && " Two graders each grade blind. If they agree, that settles the label; if not, the adjudicator does.";
  const what = `A computer method has listed the labels at this site that deserve a person's look. ${POLICIES[overview.policy]}`;
  const intro = make("div.wide", make("p", what, two), details("run", make("p", about)));
  fill(byId("overview"), make("div", intro, cards().map((card) => card(overview, open, recount))));
}

// The overview: progress, agreement with the method, and the table of class pairs.

import { bar, byId, fill, make } from "./dom.js";
import { OUTCOMES, POLICIES, named, number, pair, percent, scans, when } from "./words.js";

const total = (sorts, test = () => true) => sorts.filter(test).reduce((sum, { count }) => sum + count, 0);
const questioned = ({ tally }) => tally.filter((sort) => sort.kind !== "none");
const decided = (sort) => sort.outcome;

function outcomes(sorts) {
  const all = total(sorts) || 1;
  return bar(...Object.keys(OUTCOMES).map((name) => [total(sorts, (sort) => sort.outcome === name) / all, name]));
}

export function showProgress(overview) {
  const sorts = questioned(overview);
  const text = `${number(total(sorts, decided))} of ${number(total(sorts))} decided`;
  fill(byId("progress"), sorts.length > 0 && [outcomes(sorts), text]);
}

function progress(overview, open) {
  const sorts = questioned(overview);
  const line = (sort, text, test, wanted) => {
    const attributes = { onclick: () => open(wanted), "data-key": text };
    return make("button.line", attributes, sort && make(`i.dot.${sort}`), make("span", text), make("b", number(total(sorts, test))));
  };
  const meaning = { accepted: "Accepted the method's label", kept: "Kept the recorded label", relabelled: "Chose another class", excluded: "Excluded as ungradable" };
  const waiting = { edit: "Edits in use, to review", propose: "Proposals to review", suspect: "Suspects to review" };
  const others = total(overview.tally) - total(sorts);
  return make(
    "section.card",
    make("h2", "Progress"),
    make("p.figure", make("strong", number(total(sorts, decided))), ` of ${scans(total(sorts))} decided`),
    outcomes(sorts),
    Object.entries(meaning).map(([status, text]) => line(status, text, (sort) => sort.outcome === status, { status })),
    Object.entries(waiting)
      .filter(([kind]) => sorts.some((sort) => sort.kind === kind))
      .map(([kind, text]) => line("open", text, (sort) => sort.kind === kind && !sort.outcome, { kind })),
    others > 0 && make("p.faint", `People have also decided on ${scans(others)} that this run does not question.`),
  );
}

function interval(share, [low, high]) {
  const span = make("i.span", { style: { left: `${100 * low}%`, width: `${100 * (high - low)}%` } });
  const point = make("i.point", { style: { left: `${100 * share}%` } });
  const ticks = make("div.ticks.faint", ["0%", "50%", "100%"].map((tick) => make("span", tick)));
  return make("div.interval", { "aria-hidden": "true" }, make("div", span, point), ticks);
}

function estimate({ population, size, reviewed, graded, agreed, interval: limits }) {
  if (!population) return make("p.soft", "The method changed no class in this run, so there is nothing to measure.");
  const sample = `The sample is ${size < population ? `${size} of` : "all"} the method's changes of class (${number(population)}), in random order.`;
  if (!graded) {
    return [make("p.figure", make("strong", "–"), " not measured yet"), make("p.soft", `${sample} Review it to see how often reviewers agree with the method.`)];
  }
  const range = reviewed === population ? " with every change reviewed" : ` ${limits.map(percent).join(" to ")}, at 95% confidence`;
  const excluded = reviewed > graded ? ` That leaves out ${scans(reviewed - graded)} excluded as ungradable.` : "";
  return [
    make("p.figure", make("strong", percent(agreed / graded)), range),
    interval(agreed / graded, limits),
    make("p.soft", `Reviewers agreed on ${agreed} of ${graded}.${excluded} ${sample}`),
  ];
}

function agreement({ agreement }, open) {
  const left = agreement.reviewed < agreement.size;
  const text = agreement.reviewed ? "Go on with the random sample" : "Review the random sample";
  return make(
    "section.card",
    { id: "agreement" },
    make("h2", "Agreement with the method"),
    estimate(agreement),
    left && [
      make("p.faint", "The sample counts up to its first undecided scan, so neither skipping hard scans nor starting with sure ones can flatter the method. Blind mode keeps its answer from swaying yours."),
      make("div.actions", make("button.primary", { onclick: () => open({ kind: "sample" }), "data-key": "sample" }, text)),
    ],
  );
}

function pairs(overview, open, blind) {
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
      disabled: blind,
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
    make("h2", "From class to class"),
    make("div.scroll", make("table", make("thead", head), make("tbody", body))),
    make("p.faint", blind ? "Leave blind mode to open one pair's scans." : "Edits, proposals and suspects. Choose a cell to see its scans."),
  );
}

/** `open` shows the queue under a filter. */
export function showOverview(overview, open, blind) {
  const { method, time } = overview.runs.find(({ run }) => run === overview.run);
  const about = `${method} · run ${overview.run} · opened ${when(time)} · ${overview.closed ? "finished" : "not finished"}`;
  const intro = make("div.wide", make("p", POLICIES[overview.policy]), make("p.faint", about));
  fill(byId("overview"), make("div", intro, progress(overview, open), agreement(overview, open), pairs(overview, open, blind)));
}

// The overview's two cards on agreement: with the method on a random sample, and Cohen's κ.

import { details, make } from "./dom.js";
import { isBlind, mayBeBlind, reviewer } from "./reviewer.js";
import { items, number, percent } from "./words.js";

/** Landis and Koch's names for the ranges of κ, by their upper ends. */
const STRENGTHS = [[0, "no better than chance"], [0.2, "slight"], [0.4, "fair"], [0.6, "moderate"], [0.8, "substantial"], [1, "almost perfect"]];
const FEWEST_TO_NAME = 30;
const strength = (kappa) => STRENGTHS.find(([upTo]) => Number(kappa.toFixed(2)) <= upTo)[1];

function interval(share, [low, high]) {
  const span = make("i.span", { style: { left: `${100 * low}%`, width: `${100 * (high - low)}%` } });
  const point = make("i.point", { style: { left: `${100 * share}%` } });
  const ticks = make("div.ticks.faint", ["0%", "50%", "100%"].map((tick) => make("span", tick)));
  return make("div.interval", { "aria-hidden": "true" }, make("div", span, point), ticks);
}

/** Decisions made blind give the figure, if there are any. */
function estimate(all, overview) {
  if (!all.population) return make("p.soft", "The method changed no label in this run, so there is nothing to measure.");
  if (!all.graded) {
    return [make("p.figure", make("strong", "–"), isBlind() ? " not measured by you yet" : " not measured yet"), make("p.soft", "Review a random sample of the method's changes to see how often it is right.")];
  }
  const { blind } = all;
  const { population, reviewed, graded, agreed, interval: limits } = blind.graded ? blind : all;
  const range = reviewed === population ? " with every change reviewed" : ` probably ${limits.map(percent).join(" to ")} over all its changes`;
  const excluded = reviewed > graded && ` That leaves out ${items(reviewed - graded, overview)} excluded as ungradable.`;
  const seen = all.graded - blind.graded;
  const who = isBlind() ? "You" : "Reviewers";
  return [
    make("p.figure", make("strong", percent(agreed / graded)), range),
    interval(agreed / graded, limits),
    make("p.soft", `${blind.graded ? `Deciding blind, ${who.toLowerCase()}` : who} agreed on ${agreed} of ${graded}.`, excluded),
    !blind.graded && make("p.warning", `${isBlind() ? "You" : "They"} had seen the method's answer, which tends to flatter it. Blind decisions would be a fairer test.`),
    blind.graded > 0 && seen > 0 && make("p.soft", `Not counted: ${number(seen)} decided by someone who had seen the labels. With ${seen > 1 ? "those" : "that"}, it is ${all.agreed} of ${all.graded}.`),
  ];
}

/** A warning, if someone who works through the sample has passed over some of it, with the way to the first gap. */
export function skipped(overview, open) {
  const { gap } = overview.agreement;
  if (!gap?.skipped) return null;
  const onclick = () => open({ kind: "sample", scan: gap.scan });
  const what = `${items(gap.skipped, overview)} of the sample ${gap.skipped > 1 ? "were" : "was"} skipped`;
  return make(
    "div.notice",
    make("p", `${what}, so the agreement leaves out the ${number(gap.uncounted)} decided further on. Passing over hard scans would make the method look better than it is.`),
    make("button", { onclick, "data-key": "skipped" }, "Go to the first undecided one"),
  );
}

function notYetCounted({ gap }) {
  if (!gap || gap.skipped) return null;
  return make("p.soft", `The sample counts in the order drawn, so ${number(gap.uncounted)} more will count once those before are decided.`);
}

function sampleButton({ size, reviewed }, open) {
  const button = (text, wanted) => make("div.actions", make("button.primary", { onclick: () => open(wanted), "data-key": "sample" }, text));
  if (reviewed === size) return null;
  if (!mayBeBlind()) return button("See the random sample", { kind: "sample", status: "any" });
  return button(reviewed ? "Go on with the random sample" : "Review the random sample, blind", { kind: "sample", blind: true });
}

export function withMethod(overview, open) {
  const { agreement } = overview;
  const { population, size } = agreement;
  return make(
    "section.card",
    { id: "agreement" },
    make("h2", "How often is the method right?"),
    estimate(agreement, overview),
    skipped(overview, open),
    notYetCounted(agreement),
    population > 0 && details(
      "agreement",
      make("p", `The sample is ${size < population ? `${size} of` : "all"} the method's ${number(population)} changes of diagnosis, in random order. It counts up to its first undecided scan. The range is a 95% Wilson interval.`),
    ),
    sampleButton(agreement, open),
  );
}

export function kappas({ kappas: found, two_graders: two }) {
  if (!found.length && !two) return null;
  const fixed = (value) => value.toFixed(2).replace("-", "−");
  const who = (against, graders) => (against === "graders" ? graders.join(" and ") : `${graders[0] ?? "Final decisions"} and the method`);
  const row = ({ against, graders, count, agreed, value, interval: limits, held_back: heldBack }) =>
    make(
      "tr",
      make("th", { scope: "row" }, who(against, graders), heldBack && ", on the held-back set"),
      make("td", `${number(agreed)} of ${number(count)}`),
      make("td", count < FEWEST_TO_NAME ? "too few to say yet" : limits ? strength(value) : "too little variety to say"),
      make("td", value === null ? "–" : fixed(value), limits && make("span.faint", ` ${limits.map(fixed).join(" to ")}`)),
    );
  const head = make("tr", ["Who", "Agreed on", "Agreement beyond chance", "κ, and its likely range"].map((name) => make("th", { scope: "col" }, name)));
  return make(
    "section.card.wide",
    { id: "kappas" },
    make("h2", "Who agrees with whom?"),
    found.length ? make("div.scroll", make("table.plain", make("thead", head), make("tbody", found.map(row)))) : make("p.soft", "No scan has two grades yet."),
    details(
      "kappas",
      make("p", "Cohen's κ is 1 for perfect agreement, and 0 for as much as chance would give. The range is a 95% interval, which is rough for few scans and takes them to be of different patients."),
      make("p", "It covers the scans reviewed so far, which are mostly ones that the method questioned, and not the site's scans in general. Only each grader's first grade counts. Between graders, ungradable and other pathology are answers like any class. Against the method they are left out."),
    ),
  );
}

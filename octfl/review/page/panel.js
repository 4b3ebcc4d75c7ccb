// The panel beside the scan: what the method found, the choices, and the history.

import { byId, details, fill, make } from "./dom.js";
import { reviewer } from "./reviewer.js";
import { OUTCOMES, answerName, deed, kindOf, named, noun, opinion, percent, told, when } from "./words.js";

const long = (labels) => labels.some((label) => label?.length > 14);

/** The log rounds a method's confidence, which is never certainty. */
function score([name, value]) {
  const title = name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
  return [make("dt", title), make("dd", name === "confidence" ? percent(Math.min(value, 0.999)) : String(Number(value.toPrecision(3))))];
}

function inUse({ label, decision, finding, kind }, policy) {
  if (decision?.action === "accept" && policy === "never") return `This run ignores that, and uses ${named(label)}.`;
  if (!label) return decision || kind === "edit" ? "It is left out of training." : "It has no label yet.";
  return decision ? `Training uses ${label} from its next round or run.` : `Training ${kind === "edit" ? "already uses" : finding ? "still uses" : "uses"} ${label}.`;
}

const heldBack = (shown) => shown.held_back && make("span.chip", { title: "No method trains on it or edits it" }, "Held back");

function masked(shown) {
  const { status, grade, seen, mine, obstacle: why } = shown;
  const taken = !reviewer.masked && { decided: "A colleague has decided on this. Your choice would overrule theirs.", waiting: mine && "You have asked a colleague." }[status];
  const until = reviewer.masked ? "You are not shown its labels or the other grader's choice." : "Its recorded label, the method's opinion and its file name stay hidden until you have chosen. To see them first, press B or turn Blind off.";
  return [
    make("p.heading", make("span.chip", "Blind"), heldBack(shown)),
    make("h2", grade ? `You ${deed({ action: "grade", answer: grade })}` : `What does this ${noun(shown)} show?`),
    make("p.soft", why ?? until),
    taken && !why && make("p.warning", taken),
    seen && !why && make("p.warning", "You were shown its labels before, so your choice will not count as blind."),
  ];
}

function gradesTitle(answers) {
  if (answers.length < 2) return "One grade so far";
  if (answers.includes("(ask a colleague)")) return "A grader asks for an opinion";
  return answers[0] === answers[1] ? "The graders agreed" : "The graders disagree";
}

function grades({ grades: given, decision, outcome }) {
  if (!given.length || (outcome && decision.agreed)) return null;
  const line = ({ actor, answer }) => [make("dt", actor), make("dd", make("b", answerName(answer)))];
  return make("div.notice", { id: "grades" }, make("h3", gradesTitle(given.map(({ answer }) => answer))), make("dl", given.toSorted((a, b) => a.actor.localeCompare(b.actor)).map(line)));
}

function finding(shown, policy) {
  if (shown.hidden) return masked(shown);
  const { finding, decision, kind, outcome, scores } = shown;
  const side = (sort, title, label) => make(`div.${sort}`, make("span", title), make("strong", named(label)));
  const source = finding && [make("dt", "Method"), make("dd", finding.actor), make("dt", "Round"), make("dd", finding.round)];
  return [
    make("p.heading", make(outcome ? "span.chip" : `span.chip.${kind}`, kindOf(shown)), outcome && make(`span.chip.${outcome}`, OUTCOMES[outcome]), heldBack(shown)),
    make(
      long([shown.recorded, shown.proposed]) ? "div.labels.long" : "div.labels",
      side("recorded", "Recorded", shown.recorded),
      finding && [make("span.arrow", "→"), side("proposed", ["suspect", "grade"].includes(kind) ? "Might be" : "Proposed", shown.proposed)],
    ),
    finding && make("p.soft", opinion(shown)),
    shown.referral && make("p.warning", `${shown.referral.actor} ${deed(shown.referral)}.`),
    grades(shown),
    make("p.use", decision && make("b", `${decision.actor} ${deed(decision)}. `), !shown.held_back && inUse(shown, policy)),
    shown.obstacle && make("p.warning", shown.obstacle),
    finding && details("scores", make("p", finding.reason), make("dl", Object.entries(scores).map(score), source)),
  ];
}

/** Why a decision cannot be made on this item, or null if it can. */
export function obstacle(decision, shown, policy) {
  if (!shown.held) return "This scan was removed or replaced after the run. Choose a later run.";
  if (decision === "send") return shown.sendable ? null : "Only an adjudicator can send a scan to the graders, and only one that they have not had.";
  if (shown.obstacle) return shown.obstacle;
  if (decision === "ask" && reviewer.adjudicates) return "An adjudicator has the last word. Leave the scan undecided until you have asked.";
  if (decision === "exclude" || decision === "ask") return null;
  if (shown.image instanceof Error) return "A scan that cannot be shown can only be excluded.";
  if (decision === "relabel" || decision === "other") return null;
  if (shown.hidden) return "In blind mode, choose a diagnosis by its number.";
  if (decision === "keep") return null;
  if (!shown.finding) return "The method proposes nothing for this scan.";
  return policy === "never" ? "This site uses none of the method's proposals. Choose the diagnosis by its number." : null;
}

function choices(shown, { classes, policy }, act) {
  const button = (sort, key, text, decision, label) => {
    const why = obstacle(decision, shown, policy);
    // The second half of a double click would fall on the next scan.
    const onclick = (event) => event.detail < 2 && (key === "C" ? act.pick() : act.decide(decision, label));
    const attributes = { onclick, title: why, "aria-disabled": why && "true", "aria-keyshortcuts": key, "data-key": key };
    return make(`button.choice${sort}`, attributes, make("span", text), make("kbd", key));
  };
  const undo = { onclick: (event) => event.detail < 2 && act.undo(), "aria-keyshortcuts": "U", "data-key": "U" };
  return [
    shown.slices > 1 && make("h3", `One choice covers all ${shown.slices} slices`),
    shown.sendable && button(".proposed", "G", "Send to the graders", "send"),
    shown.finding && button(".accepted", "A", shown.proposed ? `Accept ${shown.proposed}` : "Withhold the label", "accept"),
    !shown.hidden && button(".kept", "K", shown.recorded ? `Keep ${shown.recorded}` : "Keep it unlabelled", "keep"),
    !shown.hidden && make("h3", "Or choose a diagnosis"),
    make("div.classes", classes.slice(0, 9).map((name, i) => button("", String(i + 1), name, "relabel", name))),
    classes.length > 9 && button("", "C", "All diagnoses…", "relabel"),
    make(
      "div.classes.others",
      button("", "E", "Other pathology", "other"),
      button("", "X", "Ungradable", "exclude"),
      !reviewer.adjudicates && button("", "Q", "Ask a colleague", "ask"),
    ),
    make("button.choice.quiet", undo, make("span", shown.mine ? "Undo my choice here" : "Undo my last choice"), make("kbd", "U")),
  ];
}

function history({ history, earlier }, run) {
  const item = (entry) => {
    const where = entry.round != null && entry.run !== run && "in another run";
    return make(
      "li",
      make("p", told(entry)),
      entry.round == null && entry.reason && make("q", entry.reason),
      make("p.faint", { title: `Entry ${entry.seq} of the audit log` }, [when(entry.time), where].filter(Boolean).join(" · ")),
    );
  };
  return [make("h3", "History"), make("ol", history.map(item)), earlier > 0 && make("p.faint", `And ${earlier} earlier entries.`)];
}

/** `act` holds the functions behind the buttons: decide, undo and pick. */
export function showPanel(shown, overview, act) {
  const gone = !shown.held && make("p.warning", obstacle("keep", shown));
  fill(byId("finding"), finding(shown, overview.policy), gone);
  byId("decide").hidden = reviewer.role === "reader";
  fill(byId("choices"), choices(shown, overview, act));
  fill(byId("history"), !shown.hidden && history(shown, overview.run));
}

/** Offer every class, for a run with more of them than there are number keys. */
export function pickClass(classes, choose) {
  const dialog = byId("picker");
  const button = (name) => make("button", { onclick: () => (dialog.close(), choose(name)) }, name);
  fill(dialog.querySelector("div"), classes.map(button));
  dialog.showModal();
}

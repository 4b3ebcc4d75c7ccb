// The panel beside the scan: what the method found, the choices, and the history.

import { bar, byId, fill, make } from "./dom.js";
import { OUTCOMES, confidence, deed, kindOf, named, told, when } from "./words.js";

const long = (labels) => labels.some((label) => label?.length > 9);

function score([name, value]) {
  const title = name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
  if (name !== "confidence") return [make("dt", title), make("dd", String(Number(value.toPrecision(3))))];
  return [make("dt", title), make("dd", bar([value, "proposed"]), confidence(value))];
}

function inUse({ label, decision, kind }, policy) {
  if (decision?.action === "accept" && policy === "never") return `This run ignores that, and uses ${named(label)}.`;
  if (!label) return "The scan is left out of training.";
  return decision ? `Training uses ${label} from its next round or run.` : `Training ${kind === "edit" ? "already" : "still"} uses ${label}.`;
}

function finding(shown, policy) {
  if (shown.hidden) {
    return [
      make("p.heading", make("span.chip", "Blind")),
      make("h2", "What does this scan show?"),
      make("p.soft", "Its labels, file name and history stay hidden until you have chosen."),
    ];
  }
  const { finding, decision, kind, outcome } = shown;
  const side = (sort, title, label) => make(`div.${sort}`, make("span", title), make("strong", named(label)));
  return [
    make("p.heading", make(outcome ? "span.chip" : `span.chip.${kind}`, kindOf(shown)), outcome && make(`span.chip.${outcome}`, OUTCOMES[outcome])),
    make(
      long([shown.recorded, shown.proposed]) ? "div.labels.long" : "div.labels",
      side("recorded", "Recorded", shown.recorded),
      finding && [make("span.arrow", "→"), side("proposed", kind === "suspect" ? "Suspected" : "Proposed", shown.proposed)],
    ),
    finding && [make("p.soft", finding.reason), make("dl", Object.entries(shown.scores).map(score))],
    make("p.use", decision && make("b", `${decision.actor} ${deed(decision)}. `), inUse(shown, policy)),
  ];
}

/** Why a decision cannot be made on this scan, or null if it can. */
export function obstacle(decision, shown, policy) {
  if (!shown.held) return "This scan was removed or replaced after the run. Choose a later run.";
  if (decision === "exclude") return null;
  if (shown.image instanceof Error) return "A scan that cannot be shown can only be excluded.";
  if (decision === "relabel") return null;
  if (shown.hidden) return "In blind mode, choose a class by its number.";
  if (decision === "keep") return null;
  if (!shown.finding) return "The method proposes nothing for this scan.";
  return policy === "never" ? "This run uses no proposals (label_edits: never). Choose the class by its number." : null;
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
    shown.finding && button(".accepted", "A", shown.proposed ? `Accept ${shown.proposed}` : "Withhold the label", "accept"),
    !shown.hidden && button(".kept", "K", shown.recorded ? `Keep ${shown.recorded}` : "Keep it unlabelled", "keep"),
    !shown.hidden && make("h3", "Or choose a class"),
    make(long(classes) ? "div.classes.long" : "div.classes", classes.slice(0, 9).map((name, i) => button("", String(i + 1), name, "relabel", name))),
    classes.length > 9 && button("", "C", "All classes…", "relabel"),
    button("", "X", "Exclude as ungradable", "exclude"),
    make("button.choice.quiet", undo, make("span", shown.decision ? "Undo this decision" : "Undo my last decision"), make("kbd", "U")),
  ];
}

function history({ history, earlier }, run) {
  const item = (entry) => {
    const where = entry.round != null && (entry.run === run ? `round ${entry.round}` : `run ${entry.run}`);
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

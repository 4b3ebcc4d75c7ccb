// How labels, numbers and the log's terms are put to a clinician.

export const named = (label) => label ?? "No label";
export const pair = (from, to) => `${named(from)} → ${named(to)}`;
export const number = (n) => n.toLocaleString("en");
/** At a site with cases, a single scan is a case of one. */
export const items = (n, { cases }) => `${number(n)} ${cases ? "case" : "scan"}${n === 1 ? "" : "s"}`;
export const when = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
export const place = ({ file, frame, slices }) => (frame > 1 && !(slices > 1) ? `${file}, frame ${frame}` : file);

export const noun = ({ slices }) => (slices > 1 ? "case" : "scan");

/** What an item is called: its file or patient, or if those are hidden, the start of its id. */
export function title(row) {
  if (row.hidden) return `${noun(row)} ${row.scan.slice(0, 6)}`;
  return row.slices > 1 && row.patient ? `the case of patient ${row.patient}` : place(row);
}

/** The answers that name no class, as the server spells them. */
const NOT_CLASSES = { "(ungradable)": "Ungradable", "(other pathology)": "Other pathology", "(ask a colleague)": "Ask a colleague" };
export const answerName = (answer) => (Object.hasOwn(NOT_CLASSES, answer) ? NOT_CLASSES[answer] : answer);

/** Rounding never turns a doubt into a certainty. */
export function percent(share) {
  if (share > 0.99 && share < 1) return ">99%";
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`;
}

export const sureness = (confidence) => (confidence >= 0.95 ? "very sure" : confidence >= 0.8 ? "fairly sure" : "unsure");

/** The method's finding in one sentence. Its own reason can be technical. */
export function opinion({ kind, recorded, proposed, confidence, slices }) {
  if (kind === "grade") return "The model would learn much from your answer.";
  if (!proposed) return "The method distrusts the recorded label, and names no other.";
  if (kind === "suspect" || proposed === recorded) return "The method doubts the recorded label, and leaves it to a person.";
  const sure = confidence == null ? "" : `, ${confidence < 0.8 ? "but" : "and"} is ${sureness(confidence)}`;
  return `The method thinks that this ${slices > 1 ? "case" : "scan"} shows ${proposed}${sure}.`;
}

/** Each kind of item: what one is called, and what its filter is. */
export const KINDS = {
  edit: ["Changed", "Already changed"],
  propose: ["Proposal", "Proposed changes"],
  suspect: ["Doubted", "Doubted labels"],
  grade: ["Worth grading", "Worth grading"],
  unlabelled: ["Proposal", "Proposed first labels"],
};
export const kindOf = ({ kind }) => KINDS[kind]?.[0] ?? "Not questioned";

export const OUTCOMES = { accepted: "Accepted", kept: "Kept", relabelled: "Corrected", other: "Other", excluded: "Excluded" };
export const POLICIES = {
  apply: "In this run its changes are used for training at once, unless a person overrules them.",
  review: "In this run a change is used for training only once a person has accepted it.",
  never: "In this run none of its changes is used, so none is waiting for you. A diagnosis that a person chooses is used.",
};

/** What a decision did, as a phrase that follows the person's name. */
export function deed({ action, new: label, answer, restores, to }) {
  if (answer === "(other pathology)") return "found other pathology";
  if (answer === "(ask a colleague)") return "asked a colleague";
  return {
    accept: label ? `accepted ${label}` : "agreed to withhold the label",
    keep: label ? `kept ${label}` : "left it unlabelled",
    relabel: `chose ${label}`,
    exclude: "excluded it",
    grade: `graded it ${answer === "(ungradable)" ? "ungradable" : answer}`,
    refer: to === "graders" ? "sent it to the graders" : "asked a colleague",
    retract: "took that back",
    undo: "undid the decision",
    restore: `undid the decision, so that of ${restores} stands again`,
    revert: "took back the method's change",
  }[action];
}

/** The `deed` of a choice that is about to be sent. */
export function deedOf(decision, label, isGrade) {
  if (decision === "send") return deed({ action: "refer", to: "graders" });
  const answer = { other: "(other pathology)", ask: "(ask a colleague)", exclude: "(ungradable)" }[decision] ?? label;
  return deed({ action: isGrade ? "grade" : decision, new: label, answer });
}

/** One entry of the log, as a sentence. */
export function told(entry) {
  const { action, actor, old, new: label } = entry;
  if (action === "import") return label ? `Recorded as ${label}` : "Recorded without a label";
  if (action === "remove") return "Removed from the site's data";
  const found = {
    edit: label ? `changed ${pair(old, label)}` : "withheld the label",
    propose: label ? `proposed ${label}` : "proposed withholding the label",
    suspect: label && label !== old ? `thought it might be ${label}` : "doubted the label",
    withdraw: "withdrew its finding",
  }[action];
  const who = entry.role === "adjudicator" ? `${actor}, as adjudicator,` : actor;
  return found ? `The method ${found}` : `${who} ${deed(entry) ?? action}${entry.blind ? ", blind" : ""}`;
}

/** The reason that is logged when the reviewer types none. */
export function usualReason(decision, label, isCase) {
  const it = isCase ? "The case" : "The scan";
  if (decision === "undo") return "The reviewer took the decision back.";
  if (decision === "exclude") return `${it} is ungradable.`;
  if (decision === "other") return `${it} shows a pathology that is none of the classes.`;
  if (decision === "ask") return `${it} needs a second opinion.`;
  if (decision === "send") return `${it} should be graded twice.`;
  if (!label) return `${it} should have no label.`;
  return decision === "keep" ? `${it} shows ${label}, as recorded.` : `${it} shows ${label}.`;
}

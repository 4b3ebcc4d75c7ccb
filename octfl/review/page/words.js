// How labels, numbers and the log's terms are put to a clinician.

export const named = (label) => label ?? "No label";
export const pair = (from, to) => `${named(from)} → ${named(to)}`;
export const number = (n) => n.toLocaleString("en");
export const scans = (n) => `${number(n)} ${n === 1 ? "scan" : "scans"}`;
export const when = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
export const place = ({ file, frame }) => (frame > 1 ? `${file}, frame ${frame}` : file);

/** Rounding never turns a doubt into a certainty. */
export function percent(share) {
  if (share > 0.99 && share < 1) return ">99%";
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`;
}

/** The log rounds a method's confidence, which is never certainty. */
export const confidence = (share) => percent(Math.min(share, 0.999));

const KINDS = { edit: "Edit", propose: "Proposal", suspect: "Suspect" };
export const kindOf = ({ kind, outcome }) => (kind === "edit" && !outcome ? "Edit in use" : (KINDS[kind] ?? "Not questioned"));

export const OUTCOMES = { accepted: "Accepted", kept: "Kept", relabelled: "Other class", excluded: "Excluded" };
export const POLICIES = {
  apply: "In this run the method's edits are used at once, unless a person overrules them.",
  review: "In this run a proposal is used only once a person has accepted it.",
  never: "In this run no proposal is used. A class that a person chooses is.",
};

/** What a decision did, as a phrase that follows the person's name. */
export function deed({ action, new: label }) {
  return {
    accept: label ? `accepted ${label}` : "agreed to withhold the label",
    keep: label ? `kept ${label}` : "left it unlabelled",
    relabel: `chose ${label}`,
    exclude: "excluded it",
    undo: "undid the decision",
    revert: "reverted the edit",
  }[action];
}

/** One entry of the log, as a sentence. */
export function told(entry) {
  const { action, actor, old, new: label } = entry;
  if (action === "import") return label ? `Recorded as ${label}` : "Recorded without a label";
  if (action === "remove") return "Removed from the site's data";
  const found = {
    edit: label ? `changed ${pair(old, label)}` : "withheld the label",
    propose: label ? `proposed ${label}` : "proposed withholding the label",
    suspect: label && label !== old ? `suspected ${label}` : "doubted the label",
    withdraw: "withdrew its finding",
  }[action];
  return `${actor} ${found ?? deed(entry) ?? action}${entry.blind ? ", blind" : ""}`;
}

/** The reason that is logged when the reviewer types none. */
export function usualReason(decision, label) {
  if (decision === "undo") return "The reviewer took the decision back.";
  if (decision === "exclude") return "The scan is ungradable.";
  if (!label) return "The scan should have no label.";
  return decision === "keep" ? `The scan shows ${label}, as recorded.` : `The scan shows ${label}.`;
}

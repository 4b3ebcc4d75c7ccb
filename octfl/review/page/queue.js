// The list of scans on the left, and its filters. Decided rows stay until it is loaded again.

import { byId, fill, make, setOptions } from "./dom.js";
import { isBlind, reviewer } from "./reviewer.js";
import { ask } from "./server.js";
import { KINDS, OUTCOMES, answerName, items, kindOf, named, number, pair, place, sureness } from "./words.js";

const list = byId("rows");

const FIRST_PAGE = [-1, ""];
/** The lists that a blind person may choose, since they say nothing of a label. */
const LISTS = { any: "All kinds", sample: "Random sample", held_back: "Held-back set" };

export const EVERYTHING = { status: "open", kind: "any", pair: null, search: "" };
export const filter = { ...EVERYTHING };

/** Drop the parts of the filter that this person may not use. */
export function limitFilter(overview) {
  if (!(filter.status in statuses(overview))) filter.status = "open";
  if (!isBlind()) return;
  filter.pair = null;
  if (!(filter.kind in LISTS)) filter.kind = "any";
}

/** The number of items that pass a filter, from the overview's counts. */
export function matching(overview, { status, kind, pair }) {
  const passes = (sort) =>
    ["any", sort.status, sort.outcome].includes(status) &&
    (kind in LISTS || kind === sort.kind || (kind === "referred" && sort.referred)) &&
    (!pair || (sort.kind !== "none" && sort.recorded === pair[0] && sort.proposed === pair[1]));
  return (["sample", "held_back"].includes(kind) ? overview[kind] : overview.tally).filter(passes).reduce((sum, { count }) => sum + count, 0);
}

function statuses({ two_graders: two }) {
  if (reviewer.masked) return { open: "To grade", decided: "Graded by me", any: "Any status" };
  const open = reviewer.adjudicates ? { open: "To settle", waiting: "With the graders" } : { open: "To review" };
  const asked = !two && reviewer.role !== "reader" && { waiting: "Passed on by me" };
  return { ...open, ...asked, decided: "Decided", ...(!isBlind() && OUTCOMES), any: "Any status" };
}

export function showFilters(overview) {
  const found = overview.tally.filter((sort) => sort.kind && sort.kind !== "none");
  const pairs = [...new Set([...found.map((sort) => [sort.recorded, sort.proposed]), filter.pair].filter(Boolean).map((both) => JSON.stringify(both)))].sort();
  const options = isBlind() ? [] : pairs.map((value) => [value, pair(...JSON.parse(value))]);
  const kinds = Object.entries(KINDS).filter(([kind]) => kind === filter.kind || found.some((sort) => sort.kind === kind));
  setOptions(byId("pair"), [["null", "From any label to any"], ...options], JSON.stringify(filter.pair));
  setOptions(byId("status"), Object.entries(statuses(overview)), filter.status);
  const lists = Object.entries(LISTS).filter(([kind]) => kind !== "held_back" || kind === filter.kind || overview.held_back.length);
  const referred = filter.kind === "referred" || overview.tally.some((sort) => sort.referred) ? [["referred", "Passed on"]] : [];
  setOptions(byId("kind"), [...lists, ...kinds.map(([kind, [, text]]) => [kind, text]), ...referred], filter.kind);
  byId("pair").hidden = isBlind();
  byId("filters").hidden = Boolean(filter.search);
  if (document.activeElement !== byId("search")) byId("search").value = filter.search;
  if (filter.search) return;
  const count = matching(overview, filter);
  const order = { sample: "in the order drawn", held_back: "in random order" }[filter.kind] ?? "most useful first";
  const ordered = count > 1 && !(isBlind() && filter.status !== "open");
  byId("count").textContent = items(count, overview) + (ordered ? `, ${order}` : "");
}

function mark(row) {
  if (row.outcome) return make(`span.chip.${row.outcome}`, OUTCOMES[row.outcome]);
  if (row.status === "decided") return make("span.chip", reviewer.masked ? "Graded" : "Decided");
  if (row.disputed) return make("span.chip.edit", "Disputed");
  if (row.status === "waiting" || row.referred) return make("span.chip", row.status === "waiting" ? "Waiting" : "Passed on");
  return row.confidence != null && !["grade", "suspect"].includes(row.kind) && make("span.soft", sureness(row.confidence));
}

/** The label after the arrow: a person's, or until there is one, the method's. Undefined if there is no change. */
function change({ outcome, kind, label, recorded, proposed }) {
  if (outcome) return ["accepted", "relabelled"].includes(outcome) ? label : undefined;
  if (["suspect", "grade"].includes(kind)) return proposed && proposed !== recorded ? `${proposed}?` : undefined;
  return kind && kind !== "none" ? proposed : undefined;
}

export class Queue {
  rows = [];
  #items = new Map();
  #next = FIRST_PAGE;
  #loading = null;
  #found = null;

  /** `asked` is the run, the blindness and the filter. `choose` hears of a click on a row. */
  constructor(asked, choose) {
    this.asked = asked;
    this.choose = choose;
  }

  /** Take over the list from the queue before. */
  mount() {
    fill(list, this.rows.map((row) => this.#items.get(row.scan)));
    if (this.asked.search) byId("count").textContent = `${number(this.#found)} found among all the site's scans`;
    list.scrollTop = 0;
    list.onscroll = () => list.scrollHeight - list.scrollTop < 2 * list.clientHeight && this.more();
  }

  #draw(row) {
    const item = this.#items.get(row.scan);
    const questioned = row.kind && row.kind !== "none";
    const first = row.hidden ? `${row.slices > 1 ? "Case" : "Scan"} ${row.scan.slice(0, 6)}` : named(row.recorded);
    const seen = row.slices > 1 && row.patient ? `Patient ${row.patient}` : place(row)?.split("/").at(-1);
    const name = row.hidden ? (answerName(row.grade) ?? "Labels hidden") : seen;
    const second = change(row);
    item.classList.toggle("decided", row.status === "decided");
    fill(
      item,
      make("b", make("span", first), second !== undefined && [" → ", make("span", named(second))]),
      make("span.mark", mark(row)),
      make("span.faint", { title: row.file && place(row) }, name),
      make("span.faint.mark", row.slices > 1 ? `${row.slices} slices` : questioned && kindOf(row)),
    );
  }

  #create(row) {
    const item = make("div.row", { role: "option", id: `row-${row.scan}`, onclick: () => this.choose(row.scan) });
    this.#items.set(row.scan, item);
    this.#draw(row);
    return item;
  }

  /** Load the next page. False if there is none. */
  async more() {
    if (!this.#next) return false;
    this.#loading ??= ask("queue", { ...this.asked, after: this.#next })
      .then(({ rows, next, count }) => {
        this.#found = count;
        const last = this.#items.get(this.rows.at(-1)?.scan);
        const added = rows.filter((row) => !this.#items.has(row.scan));
        const items = added.map((row) => this.#create(row));
        last?.after(...items);
        for (const row of rows) this.update(row);
        this.rows.push(...added);
        this.#next = next;
      })
      .finally(() => (this.#loading = null));
    await this.#loading;
    return true;
  }

  /** Add the items that have come to pass the filter since the list was loaded. `count` is how many now do. */
  async follow(count) {
    const { status, search } = this.asked;
    const passing = this.rows.filter((row) => ["any", row.status, row.outcome].includes(status));
    if (search || this.#next || passing.length === count) return;
    this.#next = FIRST_PAGE;
    const loaded = this.rows.length;
    do await this.more();
    while (this.#next && this.rows.length === loaded);
  }

  row(scan) {
    return this.rows[this.indexOf(scan)];
  }

  indexOf(scan) {
    return this.rows.findIndex((row) => row.scan === scan);
  }

  update(row) {
    const at = this.indexOf(row.scan);
    if (at < 0 || this.rows[at].version === row.version) return;
    this.rows[at] = { ...row, found: this.rows[at].found };
    this.#draw(this.rows[at]);
  }

  /** Highlight a row. One that the filter left out is put in before `beside`. */
  select(row, beside) {
    if (this.#items.has(row.scan)) this.update(row);
    else {
      const at = Math.max(this.indexOf(beside), 0);
      list.insertBefore(this.#create(row), list.children[at] ?? null);
      this.rows.splice(at, 0, row);
    }
    const item = this.#items.get(row.scan);
    list.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    item.setAttribute("aria-selected", true);
    list.setAttribute("aria-activedescendant", item.id);
    item.scrollIntoView({ block: "nearest" });
  }

  /** The loaded items after `scan` that await this person, and that no other reviewer has open. */
  waitingAfter(scan, taken) {
    const later = this.rows.slice(this.indexOf(scan) + 1);
    return later.filter((row) => row.status === "open" && !taken.includes(row.scan)).map((row) => row.scan);
  }
}

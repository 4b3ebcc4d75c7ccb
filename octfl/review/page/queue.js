// The list of scans on the left, and its filters. Decided rows stay until it is loaded again.

import { byId, fill, make, setOptions } from "./dom.js";
import { ask } from "./server.js";
import { OUTCOMES, confidence, kindOf, named, pair, place, scans } from "./words.js";

const list = byId("rows");
const isOpen = (row) => !row.outcome && (row.hidden || row.kind);

export const filter = { status: "open", kind: "any", pair: null };

/** The number of scans that pass a filter, from the overview's counts. */
export function matching(overview, { status, kind, pair }) {
  const passes = (sort) =>
    ({ open: !sort.outcome, decided: sort.outcome, any: true }[status] ?? sort.outcome === status) &&
    ["any", "sample", sort.kind].includes(kind) &&
    (!pair || (sort.kind !== "none" && sort.recorded === pair[0] && sort.proposed === pair[1]));
  return (kind === "sample" ? overview.sample : overview.tally).filter(passes).reduce((sum, { count }) => sum + count, 0);
}

export function showFilters(overview, blind) {
  const found = overview.tally.filter((sort) => sort.kind !== "none").map((sort) => [sort.recorded, sort.proposed]);
  const pairs = [...new Set([...found, filter.pair].filter(Boolean).map((both) => JSON.stringify(both)))].sort();
  const options = blind ? [] : pairs.map((value) => [value, pair(...JSON.parse(value))]);
  setOptions(byId("pair"), [["null", "All class pairs"], ...options], JSON.stringify(filter.pair));
  byId("pair").disabled = blind;
  for (const name of ["status", "kind"]) if (byId(name).value !== filter[name]) byId(name).value = filter[name];
  const count = matching(overview, filter);
  const order = filter.kind === "sample" ? "in the order drawn" : "most useful first";
  byId("count").textContent = count > 1 ? `${scans(count)}, ${order}` : scans(count);
}

export class Queue {
  rows = [];
  #items = new Map();
  #next = [-1, ""];
  #loading = null;

  /** `asked` is the run, the blindness and the filter. `choose` hears of a click on a row. */
  constructor(asked, choose) {
    this.asked = asked;
    this.choose = choose;
  }

  /** Take over the list from the queue before. */
  mount() {
    fill(list, this.rows.map((row) => this.#items.get(row.scan)));
    list.scrollTop = 0;
    list.onscroll = () => list.scrollHeight - list.scrollTop < 2 * list.clientHeight && this.more();
  }

  #draw(row) {
    const item = this.#items.get(row.scan);
    const questioned = row.kind && row.kind !== "none";
    const first = row.hidden ? `Scan ${row.scan.slice(0, 6)}` : named(row.recorded);
    const mark = row.outcome ? make(`span.chip.${row.outcome}`, OUTCOMES[row.outcome]) : row.confidence != null && confidence(row.confidence);
    const name = row.hidden ? "Labels hidden" : place(row).split("/").at(-1);
    item.classList.toggle("decided", Boolean(row.outcome));
    fill(
      item,
      make("b", make("span", first), questioned && [" → ", make("span", named(row.proposed))]),
      make("span.mark", mark),
      make("span.faint", { title: !row.hidden && place(row) }, name),
      make("span.faint.mark", questioned && kindOf(row)),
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
      .then(({ rows, next }) => {
        const last = this.#items.get(this.rows.at(-1)?.scan);
        const added = rows.filter((row) => !this.#items.has(row.scan));
        const items = added.map((row) => this.#create(row));
        last?.after(...items);
        this.rows.push(...added);
        this.#next = next;
      })
      .finally(() => (this.#loading = null));
    await this.#loading;
    return true;
  }

  indexOf(scan) {
    return this.rows.findIndex((row) => row.scan === scan);
  }

  update(row) {
    const at = this.indexOf(row.scan);
    if (at < 0 || this.rows[at].version === row.version) return;
    this.rows[at] = row;
    this.#draw(row);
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

  /** The loaded scans after `scan` that await a decision, and that no other reviewer has open. */
  waitingAfter(scan, taken) {
    const later = this.rows.slice(this.indexOf(scan) + 1);
    return later.filter((row) => isOpen(row) && !taken.includes(row.scan)).map((row) => row.scan);
  }
}

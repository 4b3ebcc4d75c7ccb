// Working through one queue: which item is on screen, and which are loaded ahead.

import { Decisions } from "./decisions.js";
import { byId, fill } from "./dom.js";
import { say } from "./footer.js";
import { offerFocus } from "./keys.js";
import { showPanel } from "./panel.js";
import { picture, thumbnail } from "./pictures.js";
import { Queue } from "./queue.js";
import { relatedScans, showRelated } from "./related.js";
import { clearReason, isBlind } from "./reviewer.js";
import { ask } from "./server.js";
import { loadSlices, showItem } from "./slices.js";

const AHEAD = 3;
const ROWS_WATCHED = 40;
/** How long a scan must have been on screen, with no other try at a decision, before one is taken. */
const LOOK_MS = 500;

const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));

export class Session {
  /** The item on screen. Null while one is loading, so that no key can decide on a scan unseen. */
  shown = null;
  /** The id of the item that is on screen or loading. */
  at = null;
  #items = new Map();
  #taken = [];
  #stuck = false;
  /** While the reviewer has had no time to look, {timer}. */
  #held = null;
  #turn = 0;

  /** `page` has the run's `overview`, says if the reviewer is `looking` at the queue, and hears `moved`,
   * `decided`, `renamed`, `finished`, and whether the queue is `empty`. */
  constructor(page, filter) {
    this.page = page;
    this.viewing = { run: page.overview.run, blind: isBlind() };
    this.filter = structuredClone(filter);
    this.queue = new Queue({ ...this.viewing, ...this.filter }, (scan) => this.#choose(scan));
    this.decisions = new Decisions(this);
  }

  get live() {
    return this.page.session === this;
  }

  get loading() {
    return Boolean(this.at && !this.shown);
  }

  get held() {
    return Boolean(this.#held);
  }

  /** Show `preferred`, or else the first item that is free. */
  async start(preferred) {
    await Promise.all([this.queue.more(), this.watch()]);
    if (!this.live) return;
    this.queue.mount();
    const wanted = preferred && (await this.#load(preferred).catch((error) => (error.status === 404 ? null : Promise.reject(error))));
    const free = !this.filter.search && this.queue.waitingAfter(null, this.#taken)[0];
    const first = wanted ? preferred : free || this.queue.rows[0]?.scan;
    if (first) await this.open(first);
    else if (this.live) this.page.empty(true);
    this.decisions.offerUndo();
  }

  async #fetch(scan) {
    const found = await ask(`scans/${scan}`, this.viewing);
    const opening = this.queue.row(found.scan)?.found ?? found.picture; // the slice that a search found
    // A scan that the server refuses can be excluded, but a stalled connection says nothing about the scan.
    const image = await picture(this.viewing.run, opening).catch((error) => (error.status === 0 ? Promise.reject(error) : error));
    return { ...found, opening, image };
  }

  #load(scan) {
    if (!this.#items.has(scan)) {
      const entry = { ready: this.#fetch(scan).then((found) => (entry.found = found)) };
      entry.ready.catch(() => this.#items.delete(scan));
      this.#items.set(scan, entry);
    }
    return this.#items.get(scan).ready;
  }

  /** Drop what was loaded of an item, so that it is fetched afresh. */
  forget(scan) {
    this.#items.delete(scan);
  }

  /** Show an item again as it was, which needs no server. */
  async goBack(shown) {
    this.#items.set(shown.scan, { ready: Promise.resolve(shown), found: shown });
    await this.open(shown.scan);
  }

  /** Show the item that holds `scan`. With `step`, the browser's Back leads to the one before. */
  async open(scan, step = false) {
    const turn = ++this.#turn;
    const before = this.at;
    this.shown = null;
    this.at = scan;
    this.#stuck = false;
    this.showBusy();
    const shown = await this.#load(scan).catch((error) => {
      this.#stuck = turn === this.#turn && error.status === 0;
      throw error;
    });
    if (turn !== this.#turn || !this.live) return;
    if (scan !== before) clearReason();
    this.shown = shown;
    this.at = shown.scan;
    this.page.empty(false);
    this.queue.select(shown, before);
    const thumbnails = showRelated(this.viewing.run, shown, (other) => this.#choose(other));
    showPanel(shown, this.page.overview, this.decisions);
    showItem(this.viewing, shown);
    fill(byId("taken"));
    this.decisions.offerUndo();
    byId("workspace").dataset.scan = shown.scan;
    this.page.moved(shown.scan, step);
    this.hold();
    offerFocus();
    this.#prepare(turn, thumbnails).catch(() => {}); // whatever failed is tried again, and reported, when it is needed
  }

  async #choose(scan) {
    await this.decisions.saving;
    await this.open(scan, true);
  }

  async step(by) {
    await this.decisions.saving;
    const row = this.queue.rows[this.queue.indexOf(this.at) + by];
    if (row) await this.open(row.scan);
  }

  /** Take no decision until what is on screen has been painted, and could be looked at. */
  hold() {
    clearTimeout(this.#held?.timer);
    const held = (this.#held = {});
    const release = () => {
      if (this.#held !== held) return;
      this.#held = null;
      this.showBusy();
    };
    requestAnimationFrame(() => (held.timer = setTimeout(release, LOOK_MS)));
    this.showBusy();
  }

  /** Once the scan is painted, load those that the reviewer may go to next. */
  async #prepare(turn, thumbnails) {
    await painted();
    if (turn !== this.#turn) return;
    loadSlices().catch(() => {});
    const { rows } = this.queue;
    const at = this.queue.indexOf(this.at);
    const waiting = this.queue.waitingAfter(this.at, this.#taken).slice(0, AHEAD);
    const wanted = [...waiting, rows[at + 1]?.scan, rows[at - 1]?.scan].filter(Boolean);
    for (const scan of this.#items.keys()) if (scan !== this.at && !wanted.includes(scan)) this.#items.delete(scan);
    const [[next]] = await Promise.all([Promise.all(wanted.map((scan) => this.#load(scan))), this.watch(), thumbnails]);
    if (turn !== this.#turn) return;
    if (rows.length - at < 20) await this.queue.more();
    if (next) await Promise.all(relatedScans(next).map((row) => thumbnail(this.viewing.run, row.picture)));
  }

  /** The part of a request that says where this tab is, and asks for news of `scans` and of the rows nearby. */
  watching(...scans) {
    const at = Math.max(this.queue.indexOf(this.at) - ROWS_WATCHED / 4, 0);
    const near = this.queue.rows.slice(at, at + ROWS_WATCHED).map((row) => row.scan);
    return { ...this.viewing, at: this.page.looking() ? this.at : null, scans: [...scans, ...near] };
  }

  /** Hear what jobs and other reviewers have done. The item on screen stays as it is, so a key means what was seen. */
  async watch() {
    const { exchanges } = this.decisions;
    const news = await ask("news", this.watching());
    if (exchanges === this.decisions.exchanges) this.hear(news);
  }

  hear({ rows, taken }) {
    this.#taken = taken;
    const versions = new Map(rows.map((row) => [row.scan, row.version]));
    const outdated = (row) => (versions.get(row.scan) ?? row.version) !== row.version;
    for (const [scan, { found }] of this.#items) {
      if (found && [found, ...relatedScans(found)].some(outdated)) this.#items.delete(scan);
    }
    for (const row of rows) this.queue.update(row);
    if (!this.shown || !this.live) return;
    const changed = outdated(this.shown) && !this.decisions.saving && "This scan has changed since it was shown";
    fill(byId("taken"), changed || (taken.includes(this.at) && "Another reviewer has this scan open"));
  }

  /** Now that the server answers, open the item that a stall kept from loading. */
  async resume() {
    if (!this.#stuck) return;
    say("");
    await this.open(this.at);
  }

  showBusy() {
    if (!this.live) return;
    byId("workspace").classList.toggle("waiting", this.loading);
    byId("workspace").ariaBusy = this.loading || this.held || Boolean(this.decisions.saving);
  }

  get #advances() {
    return !this.filter.search && ["open", "any"].includes(this.filter.status);
  }

  /** The item that follows a decision on `scan`, if it is loaded already. */
  readyAfter(scan) {
    const [next] = this.#advances ? this.queue.waitingAfter(scan, this.#taken) : [];
    return this.#items.get(next)?.found?.scan;
  }

  /** A decision may have changed a related scan of the item that is on screen already. */
  async #refreshRelated() {
    if (this.#items.has(this.at)) return;
    const turn = this.#turn;
    const fresh = await this.#load(this.at);
    if (turn === this.#turn) showRelated(this.viewing.run, fresh, (other) => this.#choose(other));
  }

  /** Go to the item that follows a decision on `scan`. */
  async moveOn(scan) {
    if (!this.live) return;
    while (this.#advances) {
      const [next] = this.queue.waitingAfter(scan, this.#taken);
      if (next) return next === this.at ? this.#refreshRelated() : this.open(next, true);
      if (!(await this.queue.more())) break;
    }
    return this.#advances && this.filter.status === "open" ? this.page.finished() : this.open(scan);
  }
}

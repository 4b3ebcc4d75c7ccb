// Working through one queue: which scan is on screen, which are loaded ahead, and the decisions on them.

import { byId, fill, make } from "./dom.js";
import { obstacle, pickClass, showPanel } from "./panel.js";
import { picture, thumbnail } from "./pictures.js";
import { Queue } from "./queue.js";
import { relatedScans, showRelated } from "./related.js";
import { askName, clearReason, reviewer, typedReason } from "./reviewer.js";
import { ask } from "./server.js";
import * as viewer from "./viewer.js";
import { deed, named, place, told, usualReason } from "./words.js";

const AHEAD = 3;
const ROWS_WATCHED = 40;

/** This tab's decisions, as {run, scan, version}, for undoing. They outlast a change of filter. */
const made = [];

/** After an unexpected change of scan, a key already on its way must not decide on it. */
const pause = () => new Promise((resolve) => setTimeout(resolve, 600));

export function say(tone, ...text) {
  byId("said").className = tone;
  fill(byId("said"), text);
}

export class Session {
  /** The case on screen. Null while one is loading, so that no key can decide on a scan unseen. */
  shown = null;
  #at = null;
  #cases = new Map();
  #taken = [];
  #saving = false;
  #turn = 0;
  #saves = 0;

  /** `page` has the run's `overview`, and hears `decided`, `renamed`, `finished`, and whether the queue is `empty`. */
  constructor(page, filter) {
    this.page = page;
    this.viewing = { run: page.overview.run, blind: reviewer.blind };
    this.filter = structuredClone(filter);
    this.queue = new Queue({ ...this.viewing, ...this.filter }, (scan) => this.#saving || this.open(scan));
  }

  get #live() {
    return this.page.session === this;
  }

  /** Show the first scan that is free, or `preferred` if the queue has it. */
  async start(preferred) {
    await Promise.all([this.queue.more(), this.watch()]);
    if (!this.#live) return;
    this.queue.mount();
    const free = this.queue.waitingAfter(null, this.#taken)[0];
    const first = this.queue.indexOf(preferred) >= 0 ? preferred : (free ?? this.queue.rows[0]?.scan);
    if (first) await this.open(first);
    else this.page.empty(true);
  }

  #load(scan) {
    if (!this.#cases.has(scan)) {
      const image = picture(this.viewing.run, scan).catch((error) => error);
      const entry = { ready: Promise.all([ask(`scans/${scan}`, this.viewing), image]) };
      entry.ready = entry.ready.then(([found, image]) => (entry.found = { ...found, image }));
      entry.ready.catch(() => this.#cases.delete(scan));
      this.#cases.set(scan, entry);
    }
    return this.#cases.get(scan).ready;
  }

  async open(scan) {
    const [turn, before] = [++this.#turn, this.#at];
    [this.shown, this.#at] = [null, scan];
    this.#showBusy();
    const shown = await this.#load(scan);
    if (turn !== this.#turn || !this.#live) return;
    if (scan !== before) clearReason();
    this.shown = shown;
    this.page.empty(false);
    this.queue.select(shown, before);
    const thumbnails = showRelated(this.viewing.run, shown, (other) => this.open(other));
    showPanel(shown, this.page.overview, this);
    const size = shown.image.naturalWidth && `${shown.image.naturalWidth} × ${shown.image.naturalHeight}`;
    const title = shown.hidden ? `Scan ${scan.slice(0, 6)}` : place(shown);
    const about = [shown.patient && `Patient ${shown.patient}`, size].filter(Boolean).join(" · ");
    viewer.show(shown.image, make("span", { title }, title), make("span.warning", { id: "taken" }), make("span.faint", about));
    byId("workspace").dataset.scan = scan;
    this.#showBusy();
    this.#prepare(turn, thumbnails).catch(() => {}); // whatever failed is tried again, and reported, when it is needed
  }

  /** Once the scan is painted and any decision saved, load those that the reviewer may go to next. */
  async #prepare(turn, thumbnails) {
    do await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    while (this.#saving);
    if (turn !== this.#turn) return;
    const { rows } = this.queue;
    const at = this.queue.indexOf(this.#at);
    const waiting = this.queue.waitingAfter(this.#at, this.#taken).slice(0, AHEAD);
    const wanted = [...waiting, rows[at + 1]?.scan, rows[at - 1]?.scan].filter(Boolean);
    for (const scan of this.#cases.keys()) if (!wanted.includes(scan)) this.#cases.delete(scan);
    const [[next]] = await Promise.all([Promise.all(wanted.map((scan) => this.#load(scan))), this.watch(), thumbnails]);
    if (turn !== this.#turn) return;
    if (rows.length - at < 20) await this.queue.more();
    if (next) await Promise.all(relatedScans(next).map((row) => thumbnail(this.viewing.run, row.scan)));
  }

  async step(by) {
    const row = this.queue.rows[this.queue.indexOf(this.#at) + by];
    if (row && !this.#saving) await this.open(row.scan);
  }

  #watching(...scans) {
    const at = Math.max(this.queue.indexOf(this.#at) - ROWS_WATCHED / 4, 0);
    const near = this.queue.rows.slice(at, at + ROWS_WATCHED).map((row) => row.scan);
    return { ...this.viewing, tab: reviewer.tab, at: this.#at, scans: [...scans, ...near] };
  }

  /** Hear what jobs and other reviewers have done. The case on screen stays as it is, so a key means what was seen. */
  async watch() {
    const saves = this.#saves;
    const news = await ask("news", this.#watching());
    if (saves === this.#saves) this.#hear(news);
  }

  #hear({ rows, taken }) {
    this.#taken = taken;
    const versions = new Map(rows.map((row) => [row.scan, row.version]));
    const outdated = (row) => (versions.get(row.scan) ?? row.version) !== row.version;
    for (const [scan, { found }] of this.#cases) {
      if (found && [found, ...relatedScans(found)].some(outdated)) this.#cases.delete(scan);
    }
    for (const row of rows) this.queue.update(row);
    if (!this.shown || !this.#live) return;
    const changed = outdated(this.shown) && !this.#saving && "This scan has changed since it was shown";
    fill(byId("taken"), changed || (taken.includes(this.#at) && "Another reviewer has this scan open"));
  }

  pick() {
    if (this.shown) pickClass(this.page.overview.classes, (name) => this.decide("relabel", name));
  }

  async decide(decision, label) {
    const { shown } = this;
    if (!shown || this.#saving) return;
    const why = obstacle(decision, shown, this.page.overview.policy);
    if (why) return say("warning", why);
    if (decision === "accept") {
      label = shown.proposed;
      if (!shown.stands) decision = label ? "relabel" : "exclude"; // a method withdraws what was once accepted
    }
    const seen = decision === "keep" ? shown.recorded : label;
    const [next] = this.#advances ? this.queue.waitingAfter(shown.scan, this.#taken) : [];
    const saved = async (after) => {
      made.push({ run: this.viewing.run, scan: shown.scan, version: after.version });
      const labels = `Recorded: ${named(after.recorded)}.${after.kind === "none" ? "" : ` The method: ${named(after.proposed)}.`}`;
      say("saved", make("b", `Saved: you ${deed({ action: decision, new: seen })}.`), ` ${shown.hidden ? labels : place(shown)}`, make("span.faint", make("kbd", "U"), " undoes it"));
      await this.#moveOn(shown.scan);
    };
    const choice = { decision, label, reason: usualReason(decision, seen) };
    await this.#save(shown, choice, saved, this.#cases.get(next)?.found?.scan);
  }

  /** Undo the decision on screen, or else this tab's last. */
  async undo() {
    if (this.#saving || (this.#at && !this.shown)) return;
    const target = this.shown?.decision ? this.shown : made.findLast(({ run }) => run === this.viewing.run);
    if (!target) return say("warning", "There is nothing to undo. To take back an earlier decision, open its scan.");
    await this.#save(target, { decision: "undo", reason: usualReason("undo") }, async () => {
      say("saved", make("b", "Undone."), " The log keeps the decision and its undoing.");
      await this.open(target.scan);
    });
  }

  /** Log a choice, and then call `then`. The scan `ahead` is shown meanwhile, but takes no key until that is done. */
  async #save({ scan, version }, choice, then, ahead) {
    if (!reviewer.name) {
      await askName();
      say("warning", reviewer.name ? "Nothing is saved yet. Now make your decision." : "A decision needs your name.");
      return this.page.renamed();
    }
    const [before, typed] = [this.shown, typedReason()];
    const reason = (scan === this.#at && typed) || choice.reason;
    const asked = { ...this.#watching(scan), ...choice, reason, version, by: reviewer.name, at: ahead ?? this.#at };
    this.#saving = true;
    this.#saves++;
    say("", "Saving…");
    try {
      this.#showBusy();
      if (ahead) await this.open(ahead);
      const answer = await ask(`scans/${scan}/decision`, asked).catch((error) => error);
      this.#saves++;
      if (answer instanceof Error && answer.status !== 409) {
        say("error", make("b", answer.status ? "Not saved. " : "Perhaps not saved. "), answer.message);
        if (ahead) await this.#goBack(before, typed);
        return;
      }
      this.#cases.delete(scan);
      made.splice(0, Infinity, ...made.filter((earlier) => earlier.scan !== scan));
      this.page.decided();
      if (answer instanceof Error) return await this.#showAfresh(scan, typed);
      if (!ahead) clearReason();
      this.#hear(answer);
      await then(answer.decided);
    } finally {
      this.#saving = false;
      this.#showBusy();
    }
  }

  #showBusy() {
    if (this.#live) byId("workspace").ariaBusy = this.#saving || Boolean(this.#at && !this.shown);
  }

  async #goBack(shown, typed) {
    this.#cases.set(shown.scan, { ready: shown, found: shown });
    await this.open(shown.scan);
    byId("reason").value = typed;
    await pause();
  }

  async #showAfresh(scan, typed) {
    say("warning", make("b", "Not saved: this scan changed while you were looking. "));
    await this.open(scan);
    if (!this.#live) return;
    const latest = this.shown?.history?.[0];
    byId("said").append(latest ? `${told(latest)}. ` : "", "Here it is afresh.");
    byId("reason").value = typed;
    await pause();
  }

  get #advances() {
    return ["open", "any"].includes(this.filter.status);
  }

  async #moveOn(scan) {
    if (!this.#live) return;
    while (this.#advances) {
      const [next] = this.queue.waitingAfter(scan, this.#taken);
      if (next) return (next === this.#at && this.#cases.has(next)) || this.open(next);
      if (!(await this.queue.more())) break;
    }
    return this.filter.status === "open" ? this.page.finished() : this.open(scan);
  }
}

// Making, undoing and saving the choices of one session, and finding out what became of one that had no answer.

import { byId, fill, make } from "./dom.js";
import { hint, say } from "./footer.js";
import * as journal from "./journal.js";
import { focusScan } from "./keys.js";
import { obstacle, pickClass } from "./panel.js";
import { askName, clearReason, reviewer, typedReason } from "./reviewer.js";
import { ask } from "./server.js";
import { deed, deedOf, named, title, told, usualReason } from "./words.js";

const TOO_SOON = "Your last key or click came too soon, and did nothing. Look at the scan, then decide.";

/** The request of the choice that is being saved. Until that ends, it is too early to ask for a receipt. */
let underWay = null;

/** Once the server answers, say whether the choice without an answer was saved. If it was not, return to its scan. */
export async function settleUnanswered(page) {
  const choice = journal.unanswered();
  if (!choice || choice.request === underWay) return;
  const { run, scan, request, what, where, typed, undoing } = choice;
  const receipt = await ask(`scans/${scan}/receipt`, { run, request }).catch((error) => (error.status === 404 ? { saved: false } : Promise.reject(error)));
  journal.setUnanswered(null);
  if (receipt.saved) {
    if (undoing) journal.forgetMade(scan);
    else journal.addMade({ ...choice, version: receipt.version });
    await page.refresh();
    return say("saved", make("b", `Your last choice, on ${where}, was saved: you ${what}.`));
  }
  await page.returnTo(run, scan);
  byId("reason").value = typed;
  say("warning", make("b", `Your last choice, on ${where}, was not saved `), `(you ${what}). Here is that scan again.`);
}

export class Decisions {
  /** While a choice is being saved, a promise of the end of that. */
  saving = null;
  /** Goes up as a choice is sent and as it is answered, so that news which crossed it can be dropped. */
  exchanges = 0;
  #session;

  constructor(session) {
    this.#session = session;
  }

  /** Whether a choice can be taken now. A try that comes too soon starts the wait again, so that no run of them gets through. */
  #ready(needsLook) {
    const session = this.#session;
    if (this.saving || session.loading || (needsLook && session.held)) {
      session.hold();
      return hint(TOO_SOON);
    }
    if (journal.unanswered()) return hint("Wait until it is known whether your last choice was saved.");
    return true;
  }

  pick() {
    const { shown, page } = this.#session;
    if (shown) pickClass(page.overview.classes, (name) => this.decide("relabel", name));
  }

  /** `alone` is a promise that the key was meant as a command, and not as the start of a text. */
  async decide(decision, label, alone) {
    const session = this.#session;
    const { shown } = session;
    if (!this.#ready(true) || !shown) return;
    const why = obstacle(decision, shown, session.page.overview.policy);
    if (why) return say("warning", why);
    if (decision === "accept") {
      label = shown.proposed;
      if (!shown.stands) decision = label ? "relabel" : "exclude"; // a method withdraws what was once accepted
    }
    const seen = decision === "keep" ? shown.recorded : label;
    const what = deedOf(decision, seen, reviewer.masked);
    const where = title(shown);
    const saved = async (after) => {
      journal.addMade({ run: session.viewing.run, scan: after.scan, version: after.version, what, where });
      const whole = shown.slices > 1 ? `, for all ${shown.slices} slices` : "";
      const method = after.kind === "none" ? "" : ` The method: ${named(after.proposed)}.`;
      const labels = shown.hidden && !after.hidden && ` Recorded: ${named(after.recorded)}.${method}`;
      say("saved", make("b", `Saved: you ${what}${whole}.`), labels);
      await session.moveOn(shown.scan);
    };
    const choice = { decision, label, reason: usualReason(decision, seen, shown.slices > 1) };
    await this.#save({ ...shown, what, where }, choice, alone, saved, session.readyAfter(shown.scan));
  }

  /** The choice that an undo takes back: one's own on the item on screen, or else this tab's last. */
  #undoTarget() {
    const { shown, viewing } = this.#session;
    if (!shown?.mine) return journal.lastMade(viewing.run);
    const retracted = shown.grade ? { action: "grade", answer: shown.grade } : { action: "refer", to: shown.referral?.to };
    const own = shown.retractable ? retracted : shown.decision;
    return { scan: shown.scan, version: shown.version, what: deed(own), where: title(shown) };
  }

  /** Have the footer name what an undo would take back. */
  offerUndo() {
    if (!this.#session.live) return;
    const target = this.#undoTarget();
    const text = target && ` undoes “you ${target.what}” on ${target.where}`;
    fill(byId("undoes"), target && [make("kbd", "U"), text]);
    byId("undoes").title = text ?? "";
  }

  async undo(alone) {
    if (!this.#ready(false)) return;
    const session = this.#session;
    const target = this.#undoTarget();
    const theirs = session.shown?.decision;
    if (!target && theirs) return say("warning", `This was decided by ${theirs.actor}, and you can undo only your own decisions.`);
    if (!target) return say("warning", "There is nothing to undo. To take back an earlier decision, open its scan.");
    const undone = async () => {
      await session.open(target.scan, true);
      const earlier = session.shown?.outcome && session.shown.decision;
      const now = earlier ? ` An earlier decision stands again: ${earlier.actor} ${deed(earlier)}.` : "";
      say("saved", make("b", `Undone: “you ${target.what}” on ${target.where}.`), now);
    };
    const choice = { decision: "undo", reason: usualReason("undo") };
    await this.#save({ ...target, what: `undid “you ${target.what}”` }, choice, alone, undone);
  }

  /** Log a choice, and then call `then`. The scan `ahead` is shown meanwhile, but takes no key until that is done. */
  async #save(target, choice, alone, then, ahead) {
    const session = this.#session;
    if (!reviewer.name) {
      if ((await alone) === false) return;
      await askName();
      say("warning", reviewer.name ? "Nothing is saved yet. Now make your decision." : "A decision needs your name.");
      return session.page.renamed();
    }
    const work = this.#send(target, choice, alone, then, ahead);
    this.saving = work.catch(() => {});
    session.showBusy();
    try {
      await work;
    } finally {
      this.saving = underWay = null;
      session.showBusy();
      this.offerUndo();
    }
  }

  async #send({ scan, version, what, where }, choice, alone, then, ahead) {
    const session = this.#session;
    const before = session.shown;
    const typed = scan === session.at ? typedReason() : "";
    const request = (underWay = crypto.randomUUID());
    const goBack = async () => {
      if (ahead) await session.goBack(before);
      byId("reason").value ||= typed;
    };
    journal.setUnanswered({ run: session.viewing.run, scan, request, what, where, typed, undoing: choice.decision === "undo" });
    say("", "Saving…");
    focusScan(); // and off any button, which a key that is still down would press again
    if (ahead) await session.open(ahead, true);
    if ((await alone) === false) {
      journal.setUnanswered(null);
      return goBack();
    }
    const sample = session.filter.kind === "sample" && !session.filter.search;
    const asked = { ...session.watching(scan), ...choice, reason: typed || choice.reason, version, request, sample };
    this.exchanges++;
    const answer = await ask(`scans/${scan}/decision`, asked).catch((error) => error);
    this.exchanges++;
    if (answer instanceof Error && [0, 401].includes(answer.status)) {
      const unknown = `It is not known yet whether your choice on ${where} was saved (you ${what}). All before it were. `;
      say("error", make("b", unknown), answer.message, " This page will tell you once it answers.");
      return goBack();
    }
    journal.setUnanswered(null);
    if (answer instanceof Error && answer.status !== 409) {
      say("error", make("b", `Your choice on ${where} was not saved. `), answer.message);
      return goBack();
    }
    session.forget(scan);
    journal.forgetMade(scan);
    session.page.decided();
    if (answer instanceof Error) return this.#showAfresh(scan, typed);
    if (!ahead) clearReason();
    session.hear(answer);
    await then(answer.decided);
  }

  async #showAfresh(scan, typed) {
    const session = this.#session;
    say("warning", make("b", "Not saved: this scan changed while you were looking. "));
    await session.open(scan);
    if (!session.live) return;
    const latest = session.shown?.history?.[0];
    byId("said").append(latest ? `${told(latest)}. ` : "", "Here it is afresh.");
    byId("reason").value = typed;
  }
}

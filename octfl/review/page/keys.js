// The keyboard and its focus, and the help that lists the keys. The keys and the help come from one table.

import { byId, fill, make } from "./dom.js";

/** Two characters that come within this time are text, such as a patient's id, and no commands. */
const TYPING_MS = 700;
/** Within this time they are text too, if they are no commands or begin the id of one of the site's patients. */
const SLOW_TYPING_MS = 3000;
const STARTS_TEXT = /^[\p{L}\p{N}]$/u;
const CONTINUES_TEXT = /^([\p{L}\p{N}_./:-]|Enter)$/u;
const MODIFIERS = ["Shift", "CapsLock", "AltGraph"];

/** What was typed last, as {text, time, slow, timer, resolve}, for as long as a further character would belong to it. */
let recent = null;

const stand = () => byId(byId("nothing").hidden ? "scan" : "nothing");
export const scanHasFocus = () => document.activeElement === stand();
export const focusScan = () => stand().focus({ preventScroll: true });

/** Give the scan the focus, unless the reviewer has put it in something that is still there. */
export function offerFocus() {
  const now = document.activeElement;
  if (now === document.body || !now?.checkVisibility()) focusScan();
}

function settle(alone) {
  clearTimeout(recent?.timer);
  recent?.resolve(alone);
  recent = null;
}

/** A promise that says whether what was just typed stands alone, and so is meant as a command. */
function watch(text, slow = false) {
  const timer = setTimeout(settle, slow ? SLOW_TYPING_MS : TYPING_MS, true);
  return new Promise((resolve) => (recent = { text, time: performance.now(), slow, timer, resolve }));
}

function listKeys(groups) {
  const line = ([shown, meaning]) => [make("dt", shown.split(" ").map((key) => make("kbd", key))), make("dd", meaning)];
  const sections = Object.entries(groups).map(([heading, lines]) => make("section", make("h3", heading), make("dl", lines.map(line))));
  fill(byId("help").querySelector("div"), sections);
  byId("close-help").onclick = () => byId("help").close();
}

/**
 * `groups` maps a heading to its [keys as shown, meaning, {key: function}] lines. Each function is given the promise of
 * `watch`, and must wait for it before it does anything that lasts. Keys under the headings in `once` do not repeat.
 * `allowed` is asked about each key, and `beginsId` about one or two characters. `typed` is given the first characters
 * of a text, and whether they came slowly. `saving` gives a promise of the end of any decision that is under way.
 */
export function bindKeys(groups, { once, allowed, beginsId, typed, saving }) {
  const actions = new Map();
  for (const [heading, lines] of Object.entries(groups)) {
    for (const [, , keys] of lines) {
      for (const [key, action] of Object.entries(keys)) actions.set(key, { action, heading });
    }
  }
  listKeys(groups);

  document.addEventListener("keydown", async (event) => {
    const { target, key } = event;
    if (event.repeat && (key === "Enter" || (key === " " && target.matches("button")))) return event.preventDefault();
    const command = event.metaKey || ((event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph"));
    if (command || !key || MODIFIERS.includes(key) || event.isComposing || document.querySelector("dialog[open]")) return;
    if ((key === "Escape" && !scanHasFocus()) || (key === "Enter" && target === byId("reason"))) {
      event.preventDefault();
      settle(true);
      return focusScan();
    }
    if (target.matches("select, input")) return; // its keys are its own
    const name = key.length === 1 ? key.toLowerCase() : key;
    const bound = (event.shiftKey && actions.get(`Shift+${name}`)) || actions.get(name);
    const repeats = bound && !once.includes(bound.heading);
    const pressedAgain = repeats && key === recent?.text && /\D/.test(key);
    const late = Boolean(recent?.slow) && performance.now() - recent.time > TYPING_MS;
    const continues = CONTINUES_TEXT.test(key) && !pressedAgain && (!late || !bound || beginsId(recent.text + key));
    const isText = recent ? continues : !bound && STARTS_TEXT.test(key);
    if (isText && !event.repeat) {
      const text = (recent?.text ?? "") + (key === "Enter" ? "" : key);
      event.preventDefault();
      settle(false);
      watch(text);
      return typed(text, late);
    }
    if (event.repeat && !repeats) return bound && event.preventDefault();
    settle(true);
    const alone = STARTS_TEXT.test(key) ? watch(key, beginsId(key)) : Promise.resolve(true);
    if (!bound || !allowed(bound.heading)) return;
    event.preventDefault();
    if (late) await saving(); // the key before was held back until now, so this one has not come too soon
    bound.action(alone);
  });

  addEventListener("beforeunload", (event) => recent?.slow && saving() && event.preventDefault());

  document.addEventListener("pointerdown", () => settle(true), true);

  // A button, row or slider that was used with the mouse hands the focus back to the scan. A list or field keeps it.
  document.addEventListener("click", ({ target, detail }) => {
    if (!detail || !target.closest("button, summary, .row, [type=range]") || document.querySelector("dialog[open]")) return;
    document.activeElement.blur();
    focusScan();
  }, true);
}

// The keyboard and its focus, and the help that lists the keys. The keys and the help come from one table.

import { byId, fill, make } from "./dom.js";

/** Two characters that come within this time are text, such as a patient's id, and no commands. */
const TYPING_MS = 700;
const STARTS_TEXT = /^[\p{L}\p{N}]$/u;
const CONTINUES_TEXT = /^([\p{L}\p{N}_./:-]|Enter)$/u;
const MODIFIERS = ["Shift", "CapsLock", "AltGraph"];

/** What was typed last, as {text, timer, resolve}, for as long as a further character would belong to it. */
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
function watch(text) {
  return new Promise((resolve) => (recent = { text, resolve, timer: setTimeout(settle, TYPING_MS, true) }));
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
 * `allowed` is asked about each key, and `typed` is given the first characters of a text.
 */
export function bindKeys(groups, { once, allowed, typed }) {
  const actions = new Map();
  for (const [heading, lines] of Object.entries(groups)) {
    for (const [, , keys] of lines) {
      for (const [key, action] of Object.entries(keys)) actions.set(key, { action, heading });
    }
  }
  listKeys(groups);

  document.addEventListener("keydown", (event) => {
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
    const isText = recent ? CONTINUES_TEXT.test(key) && !pressedAgain : !bound && STARTS_TEXT.test(key);
    if (isText && !event.repeat) {
      const text = (recent?.text ?? "") + (key === "Enter" ? "" : key);
      event.preventDefault();
      settle(false);
      watch(text);
      return typed(text);
    }
    if (event.repeat && !repeats) return bound && event.preventDefault();
    settle(true);
    const alone = STARTS_TEXT.test(key) ? watch(key) : Promise.resolve(true);
    if (!bound || !allowed(bound.heading)) return;
    event.preventDefault();
    bound.action(alone);
  });

  document.addEventListener("pointerdown", () => settle(true), true);

  // A button, row or slider that was used with the mouse hands the focus back to the scan. A list or field keeps it.
  document.addEventListener("click", ({ target, detail }) => {
    if (!detail || !target.closest("button, summary, .row, [type=range]") || document.querySelector("dialog[open]")) return;
    document.activeElement.blur();
    focusScan();
  }, true);
}

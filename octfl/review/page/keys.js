// The keyboard, and the help that lists it. Both come from one table.

import { byId, fill, make } from "./dom.js";

const NATIVE = /^(Arrow|Shift\+Arrow|Home|End|Page|Enter| )/; // what a focused list or slider needs for itself

/**
 * `groups` maps a heading to its [keys as shown, meaning, {key: function}] lines. Holding a key down repeats it, but
 * not under the headings in `once`. `allowed` is asked about each key.
 */
export function bindKeys(groups, { once, allowed }) {
  const actions = new Map();
  for (const [heading, lines] of Object.entries(groups)) {
    for (const [, , keys] of lines) {
      for (const [key, action] of Object.entries(keys)) actions.set(key, { action, heading });
    }
  }
  const line = ([shown, meaning]) => [make("dt", shown.split(" ").map((key) => make("kbd", key))), make("dd", meaning)];
  const sections = Object.entries(groups).map(([heading, lines]) => make("section", make("h3", heading), make("dl", lines.map(line))));
  fill(byId("help").querySelector("div"), sections);
  byId("close-help").onclick = () => byId("help").close();

  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    const command = event.metaKey || ((event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph"));
    if (command || !key || event.isComposing || document.querySelector("dialog[open]")) return;
    if (target === byId("reason")) {
      if (key === "Enter" || key === "Escape") target.blur();
      return;
    }
    if (target.matches("select, input") && NATIVE.test(key)) return;
    if (key === "Enter" && event.repeat) event.preventDefault();
    const name = key.length === 1 ? key.toLowerCase() : key;
    const bound = (event.shiftKey && actions.get(`Shift+${name}`)) || actions.get(name);
    if (!bound || !allowed(bound.heading)) return;
    event.preventDefault();
    if (!event.repeat || !once.includes(bound.heading)) bound.action();
  });

  // After a choice made with the mouse, the arrows go back to moving through the queue.
  let pointing = false;
  document.addEventListener("pointerdown", () => (pointing = true));
  document.addEventListener("keydown", () => (pointing = false));
  document.addEventListener("change", ({ target }) => pointing && target.matches("select, [type=range]") && target.blur());
}

// The footer: what the last action did on the left, and a hint on the right.

import { byId, fill } from "./dom.js";

export const hint = (...text) => fill(byId("hint"), text);

export function say(tone, ...text) {
  byId("said").parentElement.className = tone;
  fill(byId("said"), text);
  hint();
}

// The reviewer's place, kept so that reloading and going back find it again.
// A filter can name a label and a search a patient, so they are kept with the browser's history entry and not in the
// address. They count only until the reviewer signs out.

import { reviewer } from "./reviewer.js";

let waiting = null;

export function readAddress() {
  clearTimeout(waiting);
  const given = new URLSearchParams(location.hash.slice(1));
  return {
    run: given.get("run"),
    view: given.get("view") === "overview" ? "overview" : "workspace",
    scan: /^[0-9a-f]{32}$/.test(given.get("scan")) ? given.get("scan") : null,
    filter: history.state?.tab === reviewer.tab ? history.state.filter : {},
  };
}

/** With `step`, going back leads to the place before. Browsers limit how often the address may change. */
export function writeAddress(place, step) {
  const { run, view, scan, filter } = place;
  const parts = Object.entries({ run, view: view === "overview" && view, scan }).filter(([, value]) => value);
  const hash = `#${new URLSearchParams(parts)}`;
  const state = { tab: reviewer.tab, filter };
  const isKept = () => hash === location.hash && JSON.stringify(state) === JSON.stringify(history.state);
  clearTimeout(waiting);
  if (isKept()) return;
  try {
    history[step ? "pushState" : "replaceState"](state, "", hash);
  } catch {} // over the limit, where some browsers throw and others do nothing
  if (!isKept()) waiting = setTimeout(() => writeAddress(place, step), 1000);
}

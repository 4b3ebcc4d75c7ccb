// Which picture of the item is on screen: which of a case's slices, and whether with its heat map.

import { byId, fill, make } from "./dom.js";
import { heatmap, picture } from "./pictures.js";
import * as viewer from "./viewer.js";
import { place } from "./words.js";

const NOTCH = 50; // of a wheel or a touchpad, in pixels, for each slice
const MOST_LOADED_AHEAD = 128;
const EYES = { R: "Right eye (OD)", L: "Left eye (OS)" };

/** {viewing, shown, at, heat, drawing}. `at` is the slice wanted, which `draw` catches up with. */
let now = null;
let rolled = 0;

export const isCase = () => now?.shown.pictures.length > 1;

function caption({ shown }, at, image) {
  const scan = shown.pictures[at];
  const title = shown.hidden ? `${isCase() ? "Case" : "Scan"} ${shown.scan.slice(0, 6)}` : place(shown.places[scan]);
  const { eye, visit, device } = image.about ?? {};
  const facts = [shown.patient && `Patient ${shown.patient}`, EYES[shown.eye ?? eye], shown.visit ?? visit, shown.device ?? device];
  fill(byId("title"), title);
  byId("title").title = title;
  fill(byId("about"), facts.filter(Boolean).map((fact, i) => make("span", i > 0 && " · ", fact)));
  fill(byId("size"), image.naturalWidth && `${image.naturalWidth} × ${image.naturalHeight}`);
  fill(byId("slice-number"), `Slice ${at + 1} of ${shown.pictures.length}`);
  byId("scan").dataset.picture = scan;
}

function explainHeat(...words) {
  byId("heat-note").hidden = !words.length;
  fill(byId("heat-note"), words);
  byId("heat").ariaPressed = Boolean(now?.heat);
}

async function withHeat(mine, scan) {
  explainHeat("Working out the heat map. The first one takes a few seconds.");
  const found = await heatmap(mine.viewing, scan).catch((error) => error);
  if (now !== mine || !mine.heat) return null;
  if (found instanceof Error) {
    mine.heat = false;
    explainHeat(make("span.warning", found.message));
    return null;
  }
  const differs = found.answer !== found.label && ` By itself, it would call this slice ${found.answer}.`;
  explainHeat(`Orange marks what looks most like ${found.label} to the model.`, differs, " It is a hint, not a finding.");
  return found.image;
}

/** Draw what is wanted. Slices that the wheel passes while one is loading are skipped. */
async function draw() {
  const mine = now;
  if (mine.drawing) return;
  mine.drawing = true;
  let [at, heat] = [];
  while (now === mine && (at !== mine.at || heat !== mine.heat)) {
    ({ at, heat } = mine);
    const scan = mine.shown.pictures[at];
    const plain = await picture(mine.viewing.run, scan).catch((error) => error);
    const image = Object.assign((heat && (await withHeat(mine, scan))) || plain, { about: plain.about });
    if (now !== mine) return;
    viewer.swap(image);
    caption(mine, at, image);
  }
  mine.drawing = false;
}

export function goToSlice(at) {
  if (!isCase()) return;
  byId("slice").value = 1 + (now.at = Math.min(Math.max(at, 0), now.shown.pictures.length - 1));
  draw();
}

export const stepSlice = (by) => goToSlice(now?.at + by);
export const firstShownSlice = () => goToSlice(now?.shown.pictures.indexOf(now.shown.picture));

export function toggleHeat() {
  if (!now) return;
  if (now.viewing.blind) return explainHeat(make("span.warning", "The heat map shows what the model thinks, so a blind review has none."));
  now.heat = !now.heat;
  explainHeat();
  draw();
}

/** Show an item, at the picture that is loaded already. */
export function showItem(viewing, shown) {
  const at = shown.pictures.indexOf(shown.opening);
  now = { viewing, shown, at, heat: false, drawing: false };
  byId("slices").hidden = !isCase();
  byId("heat").hidden = viewing.blind;
  byId("driver").hidden = shown.hidden || !shown.finding;
  fill(byId("driver"), `Most telling: slice ${shown.pictures.indexOf(shown.picture) + 1}`);
  Object.assign(byId("slice"), { max: shown.pictures.length, value: at + 1 });
  explainHeat();
  viewer.show(shown.image);
  caption(now, at, shown.image);
}

/** Load the case's other slices, nearest first, for as long as it is on screen. */
export async function loadSlices() {
  const mine = now;
  const order = mine.shown.pictures.map((scan, i) => [Math.abs(i - mine.at), scan]).sort(([a], [b]) => a - b);
  for (const [, scan] of order.slice(1, MOST_LOADED_AHEAD)) if (now === mine) await picture(mine.viewing.run, scan);
}

viewer.listeners.wheel = ({ deltaY, ctrlKey }) => {
  if (!isCase() || ctrlKey) return false;
  rolled = deltaY + (rolled * deltaY > 0 ? rolled : 0);
  if (Math.abs(rolled) >= NOTCH) {
    stepSlice(Math.sign(rolled));
    rolled = 0;
  }
  return true;
};
byId("slice").oninput = () => goToSlice(byId("slice").valueAsNumber - 1);
byId("driver").onclick = firstShownSlice;
byId("heat").onclick = toggleHeat;

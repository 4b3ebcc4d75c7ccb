// The strips under the scan: the patient's other scans, and this site's examples of each class.

import { byId, fill, make } from "./dom.js";
import { picture, thumbnail } from "./pictures.js";
import * as viewer from "./viewer.js";
import { named, number, place } from "./words.js";

let tiles = [];
let compared = null;

export const relatedScans = (shown) => [shown.siblings, ...shown.examples].flatMap((group) => group.scans);

export function stopComparing() {
  compared?.button.setAttribute("aria-pressed", false);
  compared = null;
  viewer.compare(null);
}

/** Compare with the next related scan, or the one before, and after the last with none. */
export function compareNext(step) {
  const tile = compared ? tiles[tiles.indexOf(compared) + step] : tiles.at(step > 0 ? 0 : -1);
  return tile ? compare(tile) : stopComparing();
}

async function compare(tile) {
  compared?.button.setAttribute("aria-pressed", false);
  compared = tile;
  tile.button.setAttribute("aria-pressed", true);
  tile.button.scrollIntoView({ block: "nearest", inline: "nearest" });
  const image = await picture(tile.run, tile.picture).catch((error) => error);
  if (compared !== tile) return;
  viewer.compare(
    image,
    make("span", { title: tile.file && place(tile) }, tile.title),
    make("button", { onclick: tile.review }, "Review this"),
    make("button", { onclick: stopComparing }, "Close"),
  );
}

function makeTile(run, row, title, caption, review) {
  const tile = { ...row, run, title, review: () => review(row.scan) };
  const frame = make("span.frame");
  const onclick = () => (compared === tile ? stopComparing() : compare(tile));
  const attributes = { onclick, title, "aria-label": `Compare with: ${title}`, "aria-pressed": "false" };
  tile.button = make("button.tile", attributes, frame, caption && make("span.tag", caption));
  tile.load = () => thumbnail(run, row.picture).then((image) => fill(frame, image.cloneNode()), () => fill(frame, "Missing"));
  tiles.push(tile);
  return tile.button;
}

function strip(title, buttons, otherwise) {
  return make("section.strip", make("h3", title), make("div", buttons.length ? buttons : make("p.faint", otherwise)));
}

/** Draw the strips. The promise settles once their thumbnails are in. `review` opens a scan as the case. */
export function showRelated(run, { siblings, examples }, review) {
  tiles = [];
  compared = null;
  const others = siblings.scans.map((row) => {
    const doubted = row.kind && row.label && !row.outcome ? "?" : "";
    const label = [!row.hidden && named(row.label) + doubted, row.slices > 1 && `${row.slices} slices`].filter(Boolean).join(", ");
    return makeTile(run, row, label ? `Same patient, ${label}` : "Same patient", label, review);
  });
  const more = siblings.count > others.length && make("span.faint", ` nearest ${others.length} of ${number(siblings.count)}`);
  const classes = examples.map(({ label, scans }) => {
    const buttons = scans.map((row) => makeTile(run, row, `Example of ${label}`, row.outcome && "Confirmed", review));
    return strip(`Examples of ${label}`, buttons, "None here.");
  });
  const alone = siblings.known ? "This patient has no other scan." : "The patient is not known.";
  fill(byId("related"), strip(["Same patient", more], others, alone), make("div.examples", classes));
  return Promise.all(tiles.toReversed().map((tile) => tile.load()));
}

// Scans as decoded images, of which the latest are kept.

import { download } from "./server.js";

const THUMBNAILS_AT_ONCE = 2; // a browser has six connections, and a decision must never wait for one
const waiting = [];
let running = 0;

async function decoded(run, scan, options = {}) {
  const image = new Image();
  image.alt = "B-scan";
  image.draggable = false;
  image.src = URL.createObjectURL(await download(`scans/${scan}/picture?${new URLSearchParams({ run, ...options })}`));
  await image.decode();
  return image;
}

/** Remembers the `most` latest images, and no failure. */
function remembering(most, load) {
  const kept = new Map();
  return (run, scan) => {
    const key = `${run} ${scan}`;
    const image = kept.get(key) ?? load(run, scan);
    kept.delete(key);
    kept.set(key, image);
    image.catch(() => kept.delete(key));
    if (kept.size > most) {
      const [[oldest, dropped]] = kept;
      kept.delete(oldest);
      dropped.then(({ src }) => URL.revokeObjectURL(src), () => {});
    }
    return image;
  };
}

/** The latest asked for goes first, since the reviewer has moved on from the others. */
async function inTurn(run, scan) {
  if (running < THUMBNAILS_AT_ONCE) running++;
  else await new Promise((resolve) => waiting.push(resolve));
  try {
    return await decoded(run, scan, { small: 1 });
  } finally {
    if (waiting.length) waiting.pop()();
    else running--;
  }
}

export const picture = remembering(24, decoded);
export const thumbnail = remembering(200, inTurn);

// Scans as decoded images, of which the latest are kept.

import { request } from "./server.js";

const THUMBNAILS_AT_ONCE = 2; // a browser has six connections, and a decision must never wait for one
const HEATMAP_PATIENCE_S = 90; // the first one loads PyTorch and the model
const waiting = [];
let running = 0;

/** The image's `about` is what its file says: the `eye`, `visit`, `device`, and height and width in `millimetres`. */
async function imageOf({ headers, body }) {
  const image = new Image();
  image.about = JSON.parse(headers.get("About")) ?? {};
  image.alt = "B-scan";
  image.draggable = false;
  image.src = URL.createObjectURL(body);
  await image.decode();
  return image;
}

const decoded = async (run, scan, options = {}) => imageOf(await request(`scans/${scan}/picture?${new URLSearchParams({ run, ...options })}`));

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

export const picture = remembering(160, decoded); // a whole volume, and the scans that come next
export const thumbnail = remembering(200, inTurn);

/** The tinted `image`, the `label` whose signs it shows, and the model's own `answer`. */
export async function heatmap(viewing, scan) {
  const response = await request(`scans/${scan}/heatmap`, viewing, HEATMAP_PATIENCE_S);
  const image = await imageOf(response);
  URL.revokeObjectURL(image.src);
  return { image, ...JSON.parse(response.headers.get("Heatmap")) };
}

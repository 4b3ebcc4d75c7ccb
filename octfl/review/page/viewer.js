// The scan, and beside it one to compare with. Both take the same zoom and contrast.

import { byId, explain, fill, make } from "./dom.js";

const figures = [byId("scan"), byId("other")];
const [main] = figures.map((figure) => figure.querySelector(".pane"));
const view = { zoom: 1, x: 0, y: 0, inverted: false };
const MOST_ZOOM = 16;
const SCALE_MICRONS = [200, 100, 50, 20, 10];
const LONGEST_SCALE = 140; // in pixels

/** `wheel` hears the wheel over the scan first, and says whether it had a use for it. */
export const listeners = { wheel: () => false };

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const fitted = (pane, image) => Math.min(pane.clientWidth / image.naturalWidth, pane.clientHeight / image.naturalHeight);

/** Size the scale bar for the scan as it is shown, `width` by `height` pixels. Its pixels are seldom square. */
function drawScale(millimetres, width, height) {
  byId("scale").hidden = !millimetres;
  if (!millimetres) return;
  const down = height / millimetres[0] / 1000;
  const across = width / millimetres[1] / 1000;
  const microns = SCALE_MICRONS.find((length) => length * Math.max(down, across) <= LONGEST_SCALE) ?? SCALE_MICRONS.at(-1);
  Object.assign(byId("scale").firstElementChild.style, { width: `${microns * across}px`, height: `${microns * down}px` });
  byId("scale").lastElementChild.textContent = `${microns} µm`;
}

function draw() {
  byId("scale").hidden = true;
  const [brightness, contrast] = ["brightness", "contrast"].map((id) => 2 ** byId(id).valueAsNumber);
  const untouched = brightness === 1 && contrast === 1 && !view.inverted; // without a GPU, even an idle filter is slow
  for (const image of byId("panes").querySelectorAll("img")) {
    const pane = image.parentElement;
    const scale = fitted(pane, image) * view.zoom;
    const [width, height] = [image.naturalWidth * scale, image.naturalHeight * scale];
    if (pane === main) {
      const spare = [Math.abs(width - pane.clientWidth) / 2, Math.abs(height - pane.clientHeight) / 2];
      [view.x, view.y] = [clamp(view.x, -spare[0], spare[0]), clamp(view.y, -spare[1], spare[1])];
      byId("zoom").value = `${Math.round(100 * scale * devicePixelRatio)}%`;
      drawScale(image.about.millimetres, width, height);
    }
    Object.assign(image.style, {
      width: `${width}px`,
      height: `${height}px`,
      transform: `translate(calc(${view.x}px - 50%), calc(${view.y}px - 50%))`,
      filter: untouched ? "none" : `brightness(${brightness}) contrast(${contrast}) invert(${Number(view.inverted)})`,
    });
  }
  byId("invert").ariaPressed = view.inverted;
}

function actualZoom() {
  const image = main.querySelector("img");
  return image ? 1 / fitted(main, image) / devicePixelRatio : 1;
}

/** Zoom about a point, given from the pane's centre. */
export function zoom(factor, x = 0, y = 0) {
  const before = view.zoom;
  view.zoom = clamp(before * factor, Math.min(1, actualZoom()), Math.max(MOST_ZOOM, actualZoom()));
  view.x = x - ((x - view.x) * view.zoom) / before;
  view.y = y - ((y - view.y) * view.zoom) / before;
  draw();
}

export function pan(x, y) {
  view.x += x;
  view.y += y;
  draw();
}

export function adjust(id, step) {
  byId(id).valueAsNumber += step;
  draw();
}

export function invert() {
  view.inverted = !view.inverted;
  draw();
}

export function actualSize() {
  Object.assign(view, { zoom: actualZoom(), x: 0, y: 0 });
  draw();
}

export function reset() {
  byId("brightness").value = byId("contrast").value = 0;
  Object.assign(view, { zoom: 1, x: 0, y: 0, inverted: false });
  draw();
}

function setLarge(large) {
  document.body.classList.toggle("large", large);
  byId("full").ariaPressed = large;
}

export const toggleLarge = () => enlarge(!document.body.classList.contains("large"));

/** Give the scan the whole screen but for the decision panel, or go back. */
export async function enlarge(large) {
  setLarge(large);
  if (large && document.fullscreenEnabled) await document.documentElement.requestFullscreen();
  else if (document.fullscreenElement) await document.exitFullscreen();
}

function hang(figure, image) {
  let content = image;
  if (image instanceof Error) explain((content = make("div.empty")), "This scan cannot be shown", image.message);
  fill(figure.querySelector(".pane"), content);
  draw();
}

/** Show an image, or the error that stands for it, whole. Contrast carries over from the scan before. */
export function show(image) {
  Object.assign(view, { zoom: 1, x: 0, y: 0 });
  byId("zoom").value = "";
  compare(null);
  swap(image);
}

/** Show another picture of the same item, at the same zoom. */
export const swap = (image) => hang(figures[0], image);

export function compare(image, ...caption) {
  figures[1].hidden = !image;
  fill(figures[1].querySelector("figcaption"), caption);
  hang(figures[1], image);
}

function drag(pane, start) {
  const from = { ...view, brightness: byId("brightness").valueAsNumber, contrast: byId("contrast").valueAsNumber };
  pane.setPointerCapture(start.pointerId);
  pane.onlostpointercapture = () => (pane.onpointermove = null);
  pane.onpointermove = (event) => {
    const [x, y] = [event.clientX - start.clientX, event.clientY - start.clientY];
    if (start.button === 2) {
      byId("brightness").value = from.brightness - y / 200;
      byId("contrast").value = from.contrast + x / 200;
    } else Object.assign(view, { x: from.x + x, y: from.y + y });
    draw();
  };
}

for (const pane of byId("panes").querySelectorAll(".pane")) {
  pane.onpointerdown = (event) => pane.querySelector("img") && drag(pane, event);
  pane.oncontextmenu = (event) => event.preventDefault();
  pane.ondblclick = () => zoom(view.zoom === 1 ? 2.5 : 1 / view.zoom);
  pane.onwheel = (event) => {
    event.preventDefault();
    if (pane === main && listeners.wheel(event)) return;
    const { left, top, width, height } = pane.getBoundingClientRect();
    zoom(2 ** (-event.deltaY / 400), event.clientX - left - width / 2, event.clientY - top - height / 2);
  };
}
byId("brightness").oninput = byId("contrast").oninput = draw;
byId("zoom-in").onclick = () => zoom(1.25);
byId("zoom-out").onclick = () => zoom(0.8);
byId("actual").onclick = actualSize;
byId("invert").onclick = invert;
byId("reset").onclick = reset;
byId("full").onclick = toggleLarge;
document.onfullscreenchange = () => setLarge(Boolean(document.fullscreenElement));
new ResizeObserver(draw).observe(main);

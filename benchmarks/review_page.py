"""How fast the review page opens and moves on at a large site, timed in Chromium up to the painted scan."""

import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.common import OCTFL, measure_once, parser, print_table, recorded
from benchmarks.large_state import CLASSES, made_up_scans, write_state
from octfl.common.seeds import stream
from octfl.data.phantoms import phantom
from octfl.data.readers import read_frames

PICTURES, SIZE = 64, (768, 496)
SECONDS_LOOKING = 0.2
"""Beyond the half second for which the page takes no decision on a new scan."""
_TIMER = """
sessionStorage.setItem("reviewer", JSON.stringify({ name: "benchmark" }));
let pressed = 0;
addEventListener("keydown", (event) => (pressed = event.timeStamp), true);
const frameAfter = (attribute, holds) => new Promise((resolve) => {
  const observer = new MutationObserver((changes) => {
    if (!changes.some(({ target }) => holds(target))) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - pressed)));
  });
  observer.observe(document, { subtree: true, attributeFilter: [attribute] });
});
window.expect = () => {
  window.painted = frameAfter("data-scan", () => true);
  window.saved = frameAfter("class", (changed) => changed.id === "workspace" && !changed.className);
};
expect();
"""
"""Milliseconds from the last key, or else from navigation: until a scan is `painted`, and until any decision is
`saved`, which it is once it is synced to disk."""


def write_site(folder: Path, scans: int, entries: int) -> None:
    """Each scan has a file of its own, linked to one of a few JPEG phantoms of a real B-scan's size."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in CLASSES:
        (folder / "data" / name).mkdir(parents=True)
    originals = [folder / f"{i}.jpeg" for i in range(PICTURES)]
    for i, path in enumerate(originals):
        drawn = Image.fromarray(phantom(CLASSES[i % len(CLASSES)], stream(0, "phantom", i))).resize(SIZE)
        Image.blend(drawn, Image.effect_noise(SIZE, 60), 0.15).save(path, quality=90)
    hashes = [next(read_frames(path)).pixel_hash() for path in originals]
    listed = [replace(scan, pixel_hash=hashes[i % PICTURES]) for i, scan in enumerate(made_up_scans(scans))]
    for i, scan in enumerate(listed):
        (folder / "data" / scan.file).hardlink_to(originals[i % PICTURES])
    write_state(folder / "state", listed, entries)


@contextmanager
def opened(browser: Browser, folder: Path) -> Iterator[tuple[Page, dict[str, float]]]:
    """Start the command, and open its page in a browser that has nothing cached."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.add_init_script(_TIMER)
    command = [OCTFL, "review", str(folder / "state"), "--port", "0", "--data", str(folder / "data")]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().strip()
            page.goto(address, wait_until="commit")
            page.wait_for_selector("#scan img", timeout=900_000)
            times = {"open_s": page.evaluate("painted") / 1000, "start_s": time.perf_counter() - began}
            yield page, times
            times["server_mib"] = psutil.Process(server.pid).memory_info().rss / 2**20
        finally:
            page.close()
            server.terminate()


def spread(taken: Sequence[float]) -> dict[str, int]:
    """The median, the 95th percentile and the largest."""
    high = statistics.quantiles(taken, n=20, method="inclusive")[-1]
    return {"median": round(statistics.median(taken)), "p95": round(high), "most": round(max(taken))}


def press(page: Page, key: str, times: int, pause: float) -> list[dict[str, int]]:
    """Milliseconds from a key until the next scan is painted, and until any decision is saved."""
    taken = []
    for _ in range(times):
        page.wait_for_selector("#workspace[aria-busy=false]")
        time.sleep(pause)
        page.evaluate("expect()")
        page.keyboard.press(key)
        taken.append(page.evaluate("Promise.all([painted, saved])"))
    return [spread(column) for column in zip(*taken, strict=True)]


def measure(work: Path, scans: int, entries: int, presses: int) -> dict[str, Any]:
    """A first start, which verifies and indexes the whole log, and then a later one, with a review."""
    folder = work / "review-page"
    write_site(folder, scans, entries)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with opened(browser, folder) as (_, first):
            pass
        with opened(browser, folder) as (page, later):
            decide, saved = press(page, "a", presses, SECONDS_LOOKING)
            skip, _ = press(page, "ArrowDown", presses, SECONDS_LOOKING)
            hurried, _ = press(page, "k", presses, 0)
        moves = {"decide_ms": decide, "saved_ms": saved, "skip_ms": skip, "hurried_ms": hurried}
        version = browser.version
    index = sum(path.stat().st_size for path in (folder / "state/cache").glob("review.sqlite*"))
    starts = {"first": first, "later": later}
    rounded = {start: {name: round(value, 2) for name, value in times.items()} for start, times in starts.items()}
    return rounded | moves | {"index_mib": round(index / 2**20), "chromium": version}


def main() -> None:
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--scans", type=int, default=100_000)
    arguments.add_argument("--entries", type=int, default=1_000_000)
    arguments.add_argument("--presses", type=int, default=60, help="of each key")
    given = arguments.parse_args()
    case = {"scans": given.scans, "entries": given.entries, "presses": given.presses}
    measure_once("review-page", case, partial(measure, given.work))
    moves = {
        "decide_ms": "next scan, after a decision",
        "saved_ms": "that decision confirmed as on disk",
        "skip_ms": "next scan, after an arrow key",
        "hurried_ms": "next scan, deciding as fast as the page allows",
    }
    for row in recorded("review-page"):
        first, later = row["first"], row["later"]
        lines: list[list[object]] = [
            ["first start, from the command to the first scan", f"{first['start_s']:.1f} s"],
            ["later start, from the command to the first scan", f"{later['start_s']:.1f} s"],
            ["of which opening the page", f"{later['open_s']:.2f} s"],
            ["server's memory after the first start", f"{first['server_mib']:.0f} MiB"],
            ["index on disk", f"{row['index_mib']} MiB"],
        ]
        for name, what in moves.items():
            taken = "{median}, {p95}, {most} ms".format(**row[name])
            lines.append([f"{what}: median, 95th percentile, most", taken])
        print_table([f"{row['case']['scans']:,} scans, {row['case']['entries']:,} entries", "measured"], lines)


if __name__ == "__main__":
    main()

"""How fast the review page opens and moves on at a large site, timed in Chromium up to the painted scan."""

import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.support.commands import OCTFL
from benchmarks.support.large_state import CLASSES, made_up_scans, write_state
from benchmarks.support.results import Case, Row, print_table
from octfl.common.seeds import stream
from octfl.data.phantoms import phantom
from octfl.data.readers import read_frames

SEEDS = ()
PICTURES = 64
SIZE = (768, 496)
SECONDS_LOOKING = 0.2
"""Beyond the time for which the page takes no decision on a new scan."""
_TIMER = """
sessionStorage.setItem("reviewer", JSON.stringify({ name: "benchmark", blind: false, quick: true }));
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
  window.saved = frameAfter("class", (changed) => changed.matches("footer.saved"));
};
expect();
"""
"""Milliseconds from the last key, or else from navigation: until a scan is `painted`, and until any decision is
`saved`. That includes the 700 ms for which the page waits for a second character, and the sync to disk."""


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    yield {"scans": 100_000, "entries": 1_000_000, "presses": 60}


def write_site(folder: Path, scans: int, entries: int) -> None:
    """Each scan has a file of its own, linked to one of a few JPEG phantoms of a real B-scan's size."""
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
    """The median and the largest of some times."""
    return {"median": round(statistics.median(taken)), "most": round(max(taken))}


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


def measure(case: Case, data: Path | None, scratch: Path) -> Row:
    """Time a first start, which verifies and indexes the whole log, and then a later start with a review."""
    write_site(scratch, case["scans"], case["entries"])
    row: Row = {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with opened(browser, scratch) as (_, first):
            row["first"] = first
        with opened(browser, scratch) as (page, later):
            row["later"] = later
            row["decide_ms"], row["saved_ms"] = press(page, "a", case["presses"], SECONDS_LOOKING)
            row["hurried_ms"], _ = press(page, "k", case["presses"], 0)
            page.get_by_role("switch", name="Blind").click()
            page.wait_for_selector("#finding >> text=Blind")
            row["blind_ms"], _ = press(page, "1", case["presses"], SECONDS_LOOKING)
        row["chromium"] = browser.version
    index_bytes = sum(path.stat().st_size for path in (scratch / "state/cache").glob("review.sqlite*"))
    return row | {"index_mib": round(index_bytes / 2**20)}


def report(rows: list[Row]) -> None:
    delays = {
        "decide_ms": "next scan after a decision",
        "saved_ms": "that decision confirmed as on disk",
        "hurried_ms": "next scan, deciding as fast as the page allows",
        "blind_ms": "next scan in blind mode",
    }
    for row in rows:
        lines = [
            ["first start, from the command to the first scan", f"{row['first']['start_s']:.1f} s"],
            ["later start", f"{row['later']['start_s']:.1f} s"],
            ["server's memory after the first start", f"{row['first']['server_mib']:.0f} MiB"],
            ["index on disk", f"{row['index_mib']} MiB"],
        ]
        for key, description in delays.items():
            lines.append([description, "median {median} ms, at most {most} ms".format(**row[key])])
        print_table([f"{row['case']['scans']:,} scans", "measured"], lines)

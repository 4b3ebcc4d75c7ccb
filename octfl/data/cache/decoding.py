"""Decoding each file once, on every core, into the cache."""

import os
import stat
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from octfl.common.aborting import stop_if_aborted
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.data.cache.contents import BY_STAMP, BatchReader, Content, Task, complete, image_store
from octfl.data.cache.store import Cache, Rows
from octfl.data.cache.workers import in_processes
from octfl.data.readers.formats import may_crash
from octfl.data.readers.frame import DecodeOptions
from octfl.data.records import Preparation, Scan
from octfl.storage.files import usable_cores

_BATCH_FILES, _BATCH_BYTES = 256, 16 * 2**20
"""The limits of a batch. Work that fits one is quicker done here than in a new process."""
_CRASHED = "its decoder crashed or ran out of memory; export it again, uncompressed"
_SECONDS_BETWEEN_MESSAGES = 5


def _batches(tasks: list[Task], cores: int, preparing: bool) -> deque[list[Task]]:
    """Batch the files in their order. A file that outweighs a core's share of the work is prepared by all cores."""
    total = sum(task.size for task in tasks)
    most_files = min(_BATCH_FILES, -(-len(tasks) // (4 * cores)))
    batches: deque[list[Task]] = deque([[]])
    size = 0
    for task in tasks:
        if preparing and task.size > max(total / cores, _BATCH_BYTES):
            batches.extendleft([task._replace(part=part, parts=cores)] for part in range(cores))
            continue
        if len(batches[-1]) >= most_files or size > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(task)
        size += task.size
    return deque(filter(None, batches))


def _read(tasks: list[Task], cache: Cache, preparation: Preparation | None) -> Iterator[tuple[Task, Content]]:
    small = len(tasks) <= _BATCH_FILES and sum(task.size for task in tasks) <= _BATCH_BYTES
    if small and not any(may_crash(Path(task.path)) for task in tasks):
        yield from zip(tasks, map(Content.loads, BatchReader(cache, preparation).read(tasks)), strict=True)
        return
    batches = _batches(tasks, usable_cores(), preparation is not None)
    with closing(in_processes(batches, usable_cores(), cache, preparation)) as results:
        for batch, contents in results:
            stop_if_aborted()
            if contents is not None:
                yield from zip(batch, map(Content.loads, contents), strict=True)
            elif len(batch) == 1:
                yield batch[0], Content(reason=_CRASHED, refused=True)
            else:
                batches.extend([task] for task in batch)


def _task(path: str, options: DecodeOptions, how: str) -> Task:
    status = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time of a second start)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is not a regular file")
    stamp = f"{path!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {how}"
    return Task(path, status.st_size, stamp, options)


def decode_files(
    folder: Path, options_by_file: Mapping[str, DecodeOptions], cache: Cache, preparation: Preparation | None
) -> dict[str, Content]:
    """Decode files and return their contents. With `preparation`, every scan is prepared into the cache too."""
    root, hows = folder.resolve(), {options: ascii(tuple(options)) for options in set(options_by_file.values())}
    contents, tasks = {}, {}
    for file, options in options_by_file.items():
        try:
            tasks[file] = _task(f"{root}/{file}", options, hows[options])
        except OSError as error:
            contents[file] = Content(reason=f"{error.strerror}; check the file and its permissions", refused=True)
    known = complete(cache.get(BY_STAMP, (task.stamp for task in tasks.values())), cache, preparation)
    if new := [task for task in tasks.values() if task.stamp not in known]:
        before, last = len(known), time.monotonic()
        for task, content in _read(new, cache, preparation):
            if content.refused or task.stamp not in known:
                known[task.stamp] = content
            if time.monotonic() - last > _SECONDS_BETWEEN_MESSAGES:
                log.info("Reading files: %d of %d", len(known) - before, len(new))
                last = time.monotonic()
    cache.trim()
    return {file: contents.get(file) or known[tasks[file].stamp] for file in options_by_file}


def prepared_images(cache: Cache, preparation: Preparation, scans: Sequence[Scan]) -> Rows:
    """Return the images of scans that have been prepared."""
    return image_store(cache, preparation).rows([preparation.key(scan.pixel_hash, scan.depth) for scan in scans])


def prepare_scans(folder: Path, scans: Sequence[Scan], cache: Cache, preparation: Preparation) -> None:
    """Prepare, in another way, scans that an inventory has loaded."""
    store = image_store(cache, preparation)
    keys = [preparation.key(scan.pixel_hash, scan.depth) for scan in scans]
    missing = store.missing(keys)
    options_by_file = {
        s.file: DecodeOptions(s.crop, True, True) for s, key in zip(scans, keys, strict=True) if key in missing
    }
    decode_files(folder, options_by_file, cache, preparation)
    if store.missing(missing):
        raise InputError(f"Files in {folder} changed while they were in use. Start again.")

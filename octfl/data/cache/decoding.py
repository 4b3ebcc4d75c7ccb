"""Decoding each file once, on every core, into the cache."""

import math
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
from octfl.data.cache.contents import BatchReader, Content, Task, image_store, ready_contents
from octfl.data.cache.index import FileKey
from octfl.data.cache.store import Cache, Rows
from octfl.data.cache.workers import in_processes
from octfl.data.readers.formats import may_crash
from octfl.data.readers.frame import DecodeOptions
from octfl.data.records import Preparation, Scan
from octfl.storage.files import usable_cores

# The limits of a batch. Work that fits one is quicker done here than in a new process.
_BATCH_FILES = 256
_BATCH_BYTES = 16 * 2**20
_CRASHED = "its decoder crashed or ran out of memory; export it again, uncompressed"
_SECONDS_BETWEEN_MESSAGES = 5


def _batches(tasks: list[Task], cores: int, preparing: bool) -> deque[list[Task]]:
    """Batch the files in their order. A file that outweighs a core's share of the work is prepared by all cores."""
    too_large_for_one_core = max(sum(task.size for task in tasks) / cores, _BATCH_BYTES)
    max_files = min(_BATCH_FILES, math.ceil(len(tasks) / (4 * cores)))
    batches: deque[list[Task]] = deque([[]])
    size = 0
    for task in tasks:
        if preparing and task.size > too_large_for_one_core:
            batches.extendleft([task._replace(part=part, parts=cores)] for part in range(cores))
            continue
        if len(batches[-1]) >= max_files or size > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(task)
        size += task.size
    return deque(filter(None, batches))


def _read(tasks: list[Task], cache: Cache, preparation: Preparation | None) -> Iterator[tuple[Task, Content]]:
    """Yield each file's content. The files of a batch whose process crashed are tried again one by one."""
    small = len(tasks) <= _BATCH_FILES and sum(task.size for task in tasks) <= _BATCH_BYTES
    if small and not any(may_crash(Path(task.path)) for task in tasks):
        yield from zip(tasks, BatchReader(cache, preparation).read(tasks), strict=True)
        return
    cores = usable_cores()
    batches = _batches(tasks, cores, preparing=preparation is not None)
    with closing(in_processes(batches, cores, cache, preparation)) as results:
        for batch, contents in results:
            stop_if_aborted()
            if contents is not None:
                yield from zip(batch, contents, strict=True)
            elif len(batch) == 1:
                yield batch[0], Content(reason=_CRASHED, refused=True)
            else:
                batches.extend([task] for task in batch)


def _task(path: str, options: DecodeOptions) -> Task:
    status = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time of a second start)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is not a regular file")
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return Task(path, status.st_size, stamp, options)


def _read_with_progress(tasks: list[Task], cache: Cache, preparation: Preparation | None) -> dict[FileKey, Content]:
    contents: dict[FileKey, Content] = {}
    last_message = time.monotonic()
    for task, content in _read(tasks, cache, preparation):
        if content.refused or task.key not in contents:  # a refusal of any part of a file refuses the whole
            contents[task.key] = content
        if time.monotonic() - last_message > _SECONDS_BETWEEN_MESSAGES:
            log.info("Reading files: %d of %d", len(contents), len(tasks))
            last_message = time.monotonic()
    return contents


def decode_files(
    folder: Path, options_by_file: Mapping[str, DecodeOptions], cache: Cache, preparation: Preparation | None
) -> dict[str, Content]:
    """Decode files and return their contents. With `preparation`, every scan is prepared into the cache too."""
    root = folder.resolve()
    contents = {}
    tasks = {}
    for file, options in options_by_file.items():
        try:
            tasks[file] = _task(f"{root}/{file}", options)
        except OSError as error:
            contents[file] = Content(reason=f"{error.strerror}; check the file and its permissions", refused=True)
    keys = {file: task.key for file, task in tasks.items()}
    known = ready_contents(cache.index.contents_by_key(keys.values()), cache, preparation)
    new = [task for file, task in tasks.items() if keys[file] not in known]
    if new:
        known |= _read_with_progress(new, cache, preparation)
    cache.trim()
    return {file: contents.get(file) or known[keys[file]] for file in options_by_file}


def prepared_images(cache: Cache, preparation: Preparation, scans: Sequence[Scan]) -> Rows:
    """Return the images of scans that have been prepared."""
    return image_store(cache, preparation).rows([preparation.key(scan.pixel_hash, scan.depth) for scan in scans])


def prepare_scans(folder: Path, scans: Sequence[Scan], cache: Cache, preparation: Preparation) -> None:
    """Prepare scans that an inventory has loaded, unless the cache has them with this preparation."""
    store = image_store(cache, preparation)
    keys = [preparation.key(scan.pixel_hash, scan.depth) for scan in scans]
    missing = store.missing(keys)
    options_by_file = {
        scan.file: DecodeOptions(scan.crop, burned_in=True, secondary_captures=True)
        for scan, key in zip(scans, keys, strict=True)
        if key in missing
    }
    decode_files(folder, options_by_file, cache, preparation)
    if store.missing(missing):
        raise InputError(f"Files in {folder} changed while they were in use. Start again.")

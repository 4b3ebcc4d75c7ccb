"""The pool of decoding processes. It uses every core, and a decoder that crashes takes only its own process down.

Each process takes lines of JSON and ends when its input does, so none outlives its parent by more than a batch.

No library pool does this. In `multiprocessing`, forking a process that holds PyTorch is unsafe, and spawning runs the
caller's script again. In loky 3.7, one crash fails every pending batch, the workers were still there 10 s after their
parent was killed, and 400 JPEGs took 5.6 s of CPU against 4.8 s here.
"""

import json
import os
import selectors
import subprocess
import sys
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

from octfl.common.errors import RunError
from octfl.data.cache.contents import BatchReader, Content, Task
from octfl.data.cache.index import CacheError
from octfl.data.cache.store import Cache
from octfl.data.readers.frame import Crop, DecodeOptions
from octfl.data.records import Preparation

_PACKAGE = Path(__file__).absolute().parents[2]  # an exported model carries this package under another name
_MODULE = f"{_PACKAGE.name}.data.cache.workers"
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),  # glibc would otherwise map and fault in every scan's arrays afresh
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}


class _Worker:
    """One decoding process. It prints an empty line when it is ready, and then one line for each batch."""

    def __init__(self, cache: Cache, preparation: Preparation | None) -> None:
        arguments = [str(cache.root), json.dumps(astuple(preparation) if preparation else None)]
        python_path = os.pathsep.join([str(_PACKAGE.parent), *map(str, sys.path)])
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", _MODULE, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": python_path},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self.started = False

    def send(self, batch: list[Task]) -> None:
        if not self.started and not self.process.stdout.readline():
            raise RunError(f"A decoding process did not start. Free some memory, or reinstall {_PACKAGE}.")
        self.started = True
        with suppress(BrokenPipeError):  # `receive` notices
            self.process.stdin.write(json.dumps(batch, default=astuple).encode() + b"\n")
            self.process.stdin.flush()

    def receive(self) -> list[Content] | None:
        """Read the contents of the last batch, or return None if the process died."""
        line = self.process.stdout.readline()
        if not line.endswith(b"\n"):
            return None
        answer = json.loads(line)
        if "error" in answer:
            raise CacheError(answer["error"])
        return [Content.loads(text) for text in answer["contents"]]

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


def in_processes(
    batches: deque[list[Task]], count: int, cache: Cache, preparation: Preparation | None
) -> Generator[tuple[list[Task], list[Content] | None]]:
    """Yield each batch with its contents, or None if its process died. The caller may add batches meanwhile."""
    workers = [_Worker(cache, preparation) for _ in range(min(count, len(batches)))]
    idle = list(workers)
    try:
        with selectors.DefaultSelector() as busy:
            while batches or busy.get_map():
                while batches and len(busy.get_map()) < count:
                    if not idle:
                        workers.append(_Worker(cache, preparation))
                        idle.append(workers[-1])
                    worker = idle.pop()
                    batch = batches.popleft()
                    worker.send(batch)
                    busy.register(worker.process.stdout, selectors.EVENT_READ, (worker, batch))
                for key, _ in busy.select():
                    busy.unregister(key.fileobj)
                    worker, batch = key.data
                    contents = worker.receive()
                    if contents is None:
                        workers.remove(worker)
                        worker.stop()
                    else:
                        idle.append(worker)
                    yield batch, contents
    finally:
        for worker in workers:
            worker.stop()


def _parse_task(path: str, size: int, stamp: str, options: list[Any], part: int, parts: int) -> Task:
    crop, *flags = options
    return Task(path, size, stamp, DecodeOptions(crop and Crop(*crop), *flags), part, parts)


def _answer(reader: BatchReader, line: str, cache: Path) -> dict[str, Any]:
    try:
        contents = reader.read([_parse_task(*fields) for fields in json.loads(line)])
    except CacheError as error:
        return {"error": str(error)}
    except OSError as error:
        return {"error": f"The cache in {cache} cannot be written: {error.strerror}. Free some disk space, or move it."}
    return {"contents": [content.dumps() for content in contents]}


def _serve(cache: Path, preparation: list[Any] | None) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # keep what decoders print out of the answers
    reader = BatchReader(Cache(cache), Preparation(*preparation) if preparation else None)
    print(file=answers)
    for line in sys.stdin:
        print(json.dumps(_answer(reader, line, cache)), file=answers)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), json.loads(sys.argv[2]))

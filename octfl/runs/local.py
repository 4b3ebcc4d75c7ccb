"""The `local` engine: every site in this process, behind the same encoding as on NVFlare."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType

from octfl.federation.client.runtime import SiteRuntime


class LocalLink:
    """The link that runs `workers` sites at a time, in threads. No site is ever late, so deadlines do not apply."""

    def __init__(self, runtimes: Mapping[str, SiteRuntime], workers: int) -> None:
        self._runtimes = runtimes
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="site")
        self._seconds = dict.fromkeys(runtimes, 0.0)

    def __enter__(self) -> "LocalLink":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._pool.shutdown(wait=error is None, cancel_futures=True)

    def sites(self) -> list[str]:
        """The names of all the sites."""
        return list(self._runtimes)

    def _answer(self, site: str, message: bytes) -> bytes:
        began = time.monotonic()
        answer = self._runtimes[site].handle(message)
        self._seconds[site] += time.monotonic() - began
        return answer

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        """Deliver each message and return the answers. Slow sites go first, so that the cores finish together."""
        order = sorted(messages.keys() & self._runtimes.keys(), key=lambda site: -self._seconds[site])
        return dict(zip(order, self._pool.map(self._answer, order, [messages[site] for site in order]), strict=True))

"""The server's job store. NVFlare takes only an absolute path for it, which would tie a kit to one place."""

import threading
from pathlib import Path
from typing import Any

from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_context import FLContext

from octfl.flare.internals import PathStorage
from octfl.flare.supervisor import Supervisor

_META_LOCK = threading.Lock()
_ROOT = "/"


class KitStorage(PathStorage, FLComponent):
    """Storage in a folder of the kit, which is the server's working directory.

    Kits name no other octfl class for the server's own process to load, so this one also hosts the `Supervisor`.
    """

    def __init__(self, folder: str, root_dir: str | None = None, uri_root: str = _ROOT) -> None:
        """`nvflare deploy prepare` and `poc prepare` move storage by adding `root_dir`, or by making URIs absolute.

        Args:
            folder: With `.`, a URI is a path, as NVFlare's job manager takes it to be.
            root_dir: Outranks `folder`. It and `uri_root` mean what they do for NVFlare's `FilesystemStorage`.
        """
        if root_dir is None and folder == ".":
            PathStorage.__init__(self, Path.cwd(), _ROOT, uri_root)
        else:
            PathStorage.__init__(self, Path(_ROOT), root_dir or str(Path(folder).absolute()), uri_root)
        FLComponent.__init__(self)
        self._supervisor = Supervisor()

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        self._supervisor.handle_event(event_type, fl_ctx)

    def update_meta(self, uri: str, meta: dict[str, Any], replace: bool) -> None:
        """Update a job's metadata in one thread at a time, since NVFlare reads the file and writes it back."""
        with _META_LOCK:
            super().update_meta(uri, meta, replace)

"""The server's job store. NVFlare takes only an absolute path for it, which would tie a kit to one place."""

from pathlib import Path

from nvflare.app_common.storages.filesystem_storage import FilesystemStorage


class KitStorage(FilesystemStorage):
    """Storage in a folder of the kit, which is the server's working directory."""

    def __init__(self, folder: str) -> None:
        super().__init__(root_dir=str(Path(folder).absolute()))

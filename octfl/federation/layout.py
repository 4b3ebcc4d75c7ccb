"""A federation folder: one data folder per site, and optionally `test/`, all on this machine."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from octfl.common.errors import InputError
from octfl.data.inventory.walk import is_system_file
from octfl.federation.config import SiteConfig
from octfl.storage.files import usable_cores

TEST_FOLDER = "test"
_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")


def site_folders(federation: Path) -> dict[str, Path]:
    """Each site's data folder, by name."""
    if not federation.is_dir():
        raise InputError(f"{federation} is not a folder. Give a federation folder, as 'octfl data split' writes.")
    entries = sorted(path for path in federation.iterdir() if not is_system_file(path.name))
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110 (it never raises)
            raise InputError(
                f"{entry} is a link to {entry.readlink()}, which cannot be reached. Mount or restore that folder, or "
                f"remove the link to go on without {entry.name}."
            )
    folders = [entry for entry in entries if entry.is_dir()]
    sites = {folder.name: folder.absolute() for folder in folders if folder.name != TEST_FOLDER}
    if not sites:
        raise InputError(f"{federation} holds no site. Give it one data folder per site, as 'octfl data split' does.")
    require_plain_names(sites)
    return sites


def test_folder(federation: Path) -> Path | None:
    """The central test set, if there is one."""
    return (federation / TEST_FOLDER).absolute() if (federation / TEST_FOLDER).is_dir() else None


def require_plain_names(sites: Iterable[str]) -> None:
    """Refuse a site name with a control character or a line break, which could forge a line of a log."""
    for site in sites:
        if any(unicodedata.category(character) in ("Cc", "Zl", "Zp") for character in site):
            raise InputError(f"The name of the site {site!r} holds a control character or line break. Rename the site.")


def require_nvflare_names(sites: Iterable[str]) -> None:
    """Refuse site names that NVFlare cannot use."""
    for site in sites:
        if not _SITE_NAME.fullmatch(site) or site in ("server", "local", "startup", "localhost"):
            raise InputError(
                f"NVFlare cannot have a site named '{site}'. Rename its folder, using only the letters A to Z, "
                "digits, '-' and '_'."
            )


def sharing_one_machine(
    folders: dict[str, Path], states: Path, cache: Path, threads: int | None
) -> dict[str, SiteConfig]:
    """Configure sites that apply edits at once, and share a cache and this machine's cores."""
    return {
        name: SiteConfig(
            data=folder,
            state=states / name,
            label_edits="apply",
            threads=threads or max(1, usable_cores() // len(folders)),
            cache=cache,
        )
        for name, folder in folders.items()
    }

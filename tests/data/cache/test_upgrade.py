import hashlib
import json
import sqlite3
import zlib
from contextlib import closing

import numpy as np
import pytest

from octfl.audit.withdrawn import erase_cached
from octfl.data.cache.contents import Task
from octfl.data.cache.store import ArrayStore, Cache
from octfl.data.readers.frame import DecodeOptions
from octfl.data.records import ImageKey

SMITH, LOCALIZER, JONES = (hashlib.sha256(name.encode()).hexdigest() for name in ("smith", "localizer", "jones"))
ARRAYS = {SMITH: b"smith-2mm", f"{SMITH}-384": b"smith-3mm", LOCALIZER: b"localizer", JONES: b"jones-2mm"}


def content(pixel_hash=None, patient=None):
    """A picture's entry, or an XML list's, as release 0.2.0 stored it."""
    metadata = [None, patient, *[None] * 5, False, *[None] * 4, False, None, None, None]
    frames = [[pixel_hash], [[1, metadata]], []] if pixel_hash else [[], [], [["b1.png", metadata]]]
    return json.dumps([*frames, [], None, False])


def write_layout_2(root, data):
    files = {
        f"{data}/Müller's/b1.png": content(SMITH),
        f"{data}/Müller's/fundus.png": content(LOCALIZER),
        f"{data}/lists/export.xml": content(patient="MRN7000"),
        "/before/a/move/export.xml": content(patient="MRN7000"),
        f"{data}/CNV/jones.png": content(JONES),
    }
    options = "(None, False, False, 1)"
    items = [("by-stamp-3", f"{path!a} 100 1 1 7 {options}", text) for path, text in files.items()]
    for text in set(files.values()):
        items.append(("by-bytes-3", f"IMAGE {hashlib.sha256(text.encode()).hexdigest()} {options}", text))
    items += [("band-9", key, f"{9 * row} 9 {zlib.crc32(ARRAYS[key])}") for row, key in enumerate(ARRAYS)]
    items.append(("features-trunk-9", JONES, f"0 9 {zlib.crc32(b'bf16-or-?')}"))
    (root / "v2").mkdir(parents=True)
    (root / "v2/features-trunk-9.bin").write_bytes(b"bf16-or-?")
    (root / "v2/band-9.bin").write_bytes(b"".join(ARRAYS.values()))
    with closing(sqlite3.connect(root / "v2/index.sqlite")) as database, database:
        database.execute("CREATE TABLE items (section, key, value, used, PRIMARY KEY (section, key)) WITHOUT ROWID")
        database.executemany("INSERT INTO items VALUES (?, ?, ?, 0)", items)


def stored_bytes(root):
    return b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())


def test_a_released_cache_serves_no_image_feature_or_metadata(tmp_path):
    """Release 0.2.0 prepared signed and inverted slivers as blank images, and recorded no warning of them."""
    write_layout_2(tmp_path, tmp_path / "data")

    cache = Cache(tmp_path)

    keys = {ImageKey(JONES), ImageKey(SMITH, 384), ImageKey(SMITH)}
    assert ArrayStore(cache, "band", (9,), np.uint8).missing(keys) == keys
    options = Task("", 0, "", DecodeOptions()).key.options
    digests = [(file.digest, options) for file in cache.index.file_traces()]
    assert len(digests) == 5
    assert not cache.index.contents_by_digest(digests)
    assert not (tmp_path / "v2").exists()
    assert b"bf16-or-?" not in stored_bytes(tmp_path)


@pytest.mark.parametrize("written_again", [False, True])
def test_a_withdrawal_leaves_no_byte_of_the_patient_in_a_released_cache(written_again, tmp_path):
    root = tmp_path / "cache"
    data = tmp_path.resolve() / "data"
    (data / "Müller's").mkdir(parents=True)
    (data / "Müller's/fundus.png").touch()
    write_layout_2(root, data)
    if written_again:  # by the release, after the upgrade
        Cache(root)
        write_layout_2(root, data)
    (root / "v1").mkdir()
    (root / "v1/index.sqlite").write_bytes(b"MRN7000")

    erase_cached(
        Cache(root), data, [SMITH], files=["Müller's/b1.png"], patients=["MRN7000"], other_files=["CNV/jones.png"]
    )

    stored = stored_bytes(root)
    traces = [SMITH, LOCALIZER, "smith", "localizer", "ller's", "MRN7000", "export.xml", JONES, "jones-2mm"]
    assert [trace for trace in traces if trace.encode() in stored] == [JONES]


def test_a_damaged_released_cache_is_deleted_and_a_folder_that_is_no_cache_stays(tmp_path):
    write_layout_2(tmp_path, tmp_path / "data")
    (tmp_path / "v2/index.sqlite").write_bytes(b"no database" * 100)
    (tmp_path / "v1").mkdir()

    Cache(tmp_path)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["v1", "v3"]
    assert b"smith" not in stored_bytes(tmp_path)

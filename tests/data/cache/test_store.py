import sys
import time

import numpy as np
import pytest

from octfl.data.cache.store import ArrayStore, Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import ImageKey, Preparation
from tests.support import save_pictures

MIB = 2**20


def keys(letters):
    return [ImageKey(letter) for letter in letters]


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms have folders of their own")
def test_the_shared_cache_is_in_the_platforms_folder_unless_octfl_cache_names_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OCTFL_CACHE", str(tmp_path / "own"))
    assert user_cache() == tmp_path / "own"
    monkeypatch.delenv("OCTFL_CACHE")
    assert user_cache() == tmp_path / "octfl"


def test_half_a_row_left_by_a_crash_does_not_shift_later_rows(cache):
    store = ArrayStore(cache, "rows", (4,), np.uint8)
    store.add({ImageKey("a"): np.arange(4)})
    with (cache.folder / "rows-4.bin").open("ab") as file:
        file.write(b"\xff\xff")
    store.add({ImageKey("b"): np.arange(4, 8)})
    assert store.rows(keys("ba"))[:].tolist() == [[4, 5, 6, 7], [0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda content: content[:-1], {"c"}),
        (lambda content: content[:9] + b"\xff" + content[10:], {"b"}),
        (lambda content: content[8:] + content[:8], {"a", "b", "c"}),
        (lambda content: b"", {"a", "b", "c"}),
    ],
)
def test_damaged_features_count_as_missing(damage, lost, cache):
    store, path = ArrayStore(cache, "features", (4,), np.float16), cache.folder / "features-4.bin"
    store.add({key: np.arange(4) + number for number, key in enumerate(keys("abc"))})
    path.write_bytes(damage(path.read_bytes()))
    assert store.missing(keys("abc")) == set(keys(lost))


def test_over_its_limit_the_cache_drops_what_was_used_least_recently(tmp_path, monkeypatch):
    cache, now = Cache(tmp_path, gib=3.5 / 1024), time.time()
    pixels, features = (ArrayStore(cache, name, (MIB,), np.uint8) for name in ("pixels", "features"))
    for day, (store, key) in enumerate([(pixels, "a"), (pixels, "b"), (features, "a"), (pixels, "c"), (pixels, "d")]):
        monkeypatch.setattr(time, "time", lambda day=day: now + 86400 * day)
        store.add({ImageKey(key): np.full(MIB, day)})
    mapped = pixels.rows(keys("a"))

    Cache(tmp_path, gib=3.5 / 1024).trim()

    assert (pixels.missing(keys("abcd")), features.missing(keys("a"))) == ({ImageKey("b")}, {ImageKey("a")})
    assert (pixels.rows(keys("dca"))[:][:, 0].tolist(), mapped[:].max()) == ([4, 3, 0], 0)
    assert 3 * MIB < sum(path.stat().st_size for path in tmp_path.rglob("*.*")) < 3.5 * MIB


def test_what_a_run_is_using_stays_whatever_the_limit_and_however_long_it_takes(tmp_path, monkeypatch):
    store = ArrayStore(cache := Cache(tmp_path, gib=1e-9), "pixels", (4,), np.uint8)
    store.add({ImageKey("a"): np.arange(4)})
    later = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: later)
    cache.trim()
    assert not store.missing(keys("a"))


def test_an_erased_scan_leaves_no_byte_in_the_cache(tmp_path, cache):
    save_pictures(tmp_path, "A/smith.png", "A/jones.png")
    jones, smith = take_inventory(tmp_path, cache, preparation=Preparation("paper", 32)).scans
    store = ArrayStore(cache, "paper", (32, 32), np.uint8)
    kept, erased = store.rows(keys([jones.pixel_hash, smith.pixel_hash]))[:]

    cache.erase([smith.pixel_hash])

    stored = b"".join(path.read_bytes() for path in cache.folder.iterdir())
    traces = [erased.tobytes(), b"smith", smith.pixel_hash.encode(), kept.tobytes(), b"jones"]
    assert [trace in stored for trace in traces] == [False, False, False, True, True]
    assert not store.missing([ImageKey(jones.pixel_hash)])


def test_trimming_keeps_the_record_by_which_an_erasure_finds_a_prepared_image(tmp_path, cache):
    save_pictures(tmp_path, "A/localizer.png")
    (scan,) = take_inventory(tmp_path, cache, preparation=Preparation("paper", 32)).scans
    with cache.index.connect() as database:
        database.execute("UPDATE files SET used = 0")

    cache.index.evict(1, used_before=1)
    cache.erase([], files=[tmp_path.resolve() / scan.file])

    assert ArrayStore(cache, "paper", (32, 32), np.uint8).missing(keys([scan.pixel_hash]))


def test_trimming_drops_a_files_record_with_its_last_array(tmp_path, cache):
    save_pictures(tmp_path, "A/localizer.png")
    take_inventory(tmp_path, cache, preparation=Preparation("paper", 32))
    assert cache.index.evict(MIB, used_before=time.time() + 1) == 2
    assert cache.index.file_traces() == []

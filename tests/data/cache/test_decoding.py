import os
import signal

import numpy as np
import psutil
import pytest
from pydicom import uid

from octfl.data.cache import contents, decoding, workers
from octfl.data.cases import patient_groups
from octfl.data.inventory.folder import take_inventory
from octfl.data.preprocess.retina import prepare
from octfl.data.records import Preparation, Scan
from tests.data.makers import SCAN, octmnist, reasons, save, save_in_syntax
from tests.support import dicom, save_pictures

PREPARATION = Preparation("paper", 32)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that this process decodes."""
    names, read_frames = [], contents.read_frames
    monkeypatch.setattr(contents, "read_frames", lambda path, how: names.append(path.name) or read_frames(path, how))
    return names


def test_only_new_and_changed_files_are_decoded_even_after_a_move(tmp_path, cache, decoded):
    save_pictures(tmp_path / "data", "A/1.png", "A/3.png")
    save(changed := tmp_path / "data/A/2.bmp", np.zeros((32, 32), np.uint8))
    save(tmp_path / "data/A/photo", dicom(SCAN, SOPClassUID=uid.OphthalmicPhotography8BitImageStorage))
    first = take_inventory(tmp_path / "data", cache, preparation=PREPARATION).scans
    times = changed.stat()
    save(changed, np.full((32, 32), 77, np.uint8))
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))  # the same size and date
    decoded.clear()

    second = take_inventory(tmp_path / "data", cache, preparation=PREPARATION).scans
    assert decoded == ["2.bmp"]
    (tmp_path / "data/A/photo").unlink()
    save_pictures((tmp_path / "data").rename(tmp_path / "moved"), "A/4.png")
    take_inventory(tmp_path / "moved", cache, preparation=PREPARATION)

    assert decoded == ["2.bmp", "4.png"]
    assert [a.pixel_hash == b.pixel_hash for a, b in zip(first, second, strict=True)] == [True, False, True]
    assert (decoding.prepared_images(cache, PREPARATION, second)[1:2] == 77).all()


def test_processes_share_one_large_file_and_leave_nothing_running(tmp_path, cache, decoded, monkeypatch):
    images = octmnist(tmp_path / "octmnist.npz")
    monkeypatch.setattr(decoding, "_BATCH_BYTES", 100)
    monkeypatch.setattr(decoding, "usable_cores", lambda: 2)
    children = psutil.Process().children()

    scans = take_inventory(tmp_path, cache, preparation=PREPARATION).scans

    expected = [prepare(np.float32(image) / 255, PREPARATION) for image in images]
    np.testing.assert_array_equal(decoding.prepared_images(cache, PREPARATION, scans)[:], expected)
    assert (decoded, psutil.Process().children()) == ([], children)


def test_a_file_that_kills_its_decoder_is_refused_and_the_rest_goes_on(tmp_path, cache, monkeypatch):
    save_pictures(tmp_path, *(f"A/{i}.png" for i in range(7)))
    save_in_syntax(tmp_path / "A/fatal", uid.JPEGLSLossless)
    send = workers._Worker.send

    def send_and_crash(worker, batch):
        fatal = any(task.path.endswith("fatal") for task in batch)
        send(worker, [])
        worker.receive()
        if fatal:
            worker.process.send_signal(signal.SIGKILL)
        send(worker, batch)

    monkeypatch.setattr(workers._Worker, "send", send_and_crash)
    monkeypatch.setattr(decoding, "usable_cores", lambda: 1)

    inventory = take_inventory(tmp_path, cache)

    assert len(inventory.scans) == 7
    assert reasons(inventory)["A/fatal"].startswith("refused: its decoder crashed")


def test_a_cache_file_cut_short_never_gives_a_scan_the_pixels_of_another(tmp_path, cache):
    save_pictures(tmp_path / "first", *(f"A/{i}.png" for i in range(6)))
    save_pictures(tmp_path / "other", *(f"B/{i}.png" for i in range(6)))

    def images(folder):
        scans = take_inventory(tmp_path / folder, cache, preparation=PREPARATION).scans
        return decoding.prepared_images(cache, PREPARATION, scans)[:]

    right = images("first")
    os.truncate(cache.folder / "paper-32x32.bin", 2500)
    images("other")
    np.testing.assert_array_equal(images("first"), right)


def test_identical_pixels_link_patients():
    scans = [Scan(f"{i}", 1, pixels, patient=who) for i, (pixels, who) in enumerate(["xa", "ya", "yb", "zb", "wc"])]
    assert patient_groups(scans).tolist() == [0, 0, 0, 0, 1]

import numpy as np
import pytest
from PIL import Image, ImageFilter

import octfl
from octfl.data.phantoms import CLASSES, phantom
from octfl.data.readers import appearance
from octfl.data.readers.findings import Flaw
from tests.data.makers import deepened, encoded, inventory_of, save
from tests.support import dicom

SCANS = [phantom(kind, np.random.default_rng(seed)) for seed, kind in enumerate(CLASSES)]


def mask(scan):
    smooth = np.asarray(Image.fromarray(scan).filter(ImageFilter.GaussianBlur(3)))
    return (np.digitize(smooth, [50, 100, 150]) * 85).astype(np.uint8)


def noise(kind, *parameters):
    return getattr(np.random.default_rng(0), kind)(*parameters, (300, 300)).clip(0, 255).astype(np.uint8)


def fundus(scan, radius=1):
    y, x = np.mgrid[-1:1:200j, -1:1:200j]
    field = 130 - 40 * np.hypot(x, y) + 110 * np.exp(-((x - 0.5) ** 2 + y**2) / 0.02) + scan[0, :200] / 4
    vessels = np.abs(np.abs(y) - np.sqrt(np.abs(x - 0.5)) / 2) < 0.02
    grain = np.random.default_rng(0).normal(0, 4, x.shape)
    return ((np.where(vessels, 60, field) + grain) * (np.hypot(x, y) < radius)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (np.fliplr, None),
        (lambda scan: np.where(scan < 30, 0, scan), None),
        (lambda scan: np.repeat(scan, 3, axis=0), None),
        (lambda scan: np.pad(scan, ((150, 0), (0, 0)), constant_values=255), None),
        (lambda scan: np.uint8(255 * (scan / 255) ** 2.5), None),
        (lambda scan: np.uint8(scan * 0.4 + noise("normal", 90, 10)[: len(scan), : scan.shape[1]]), None),
        (lambda scan: noise("exponential", 25), Flaw.NO_LAYERS),
        (lambda scan: noise("normal", 128, 3), Flaw.NO_LAYERS),
        (lambda scan: scan // 16 * 16, None),
        (np.rot90, Flaw.SIDEWAYS),
        (np.transpose, Flaw.SIDEWAYS),
        (np.flipud, Flaw.UPSIDE_DOWN),
        (np.invert, Flaw.INVERTED),
        (lambda scan: 255 - np.where(scan < 30, 0, scan), Flaw.INVERTED),
        (mask, Flaw.DRAWN),
        (lambda scan: np.uint8(mask(scan) > 0) * 255, Flaw.DRAWN),
        (fundus, Flaw.NO_LAYERS),
        (lambda scan: fundus(scan, radius=2), Flaw.NO_LAYERS),
    ],
)
def test_a_picture_that_is_no_upright_bscan_is_told_by_its_fault_at_any_depth(spoil, fault):
    assert [appearance.find_flaw(spoil(scan), 255) for scan in SCANS] == [fault] * 4
    assert appearance.find_flaw(deepened(spoil(SCANS[0]), 12), 4095) == fault


def test_such_files_are_named_and_can_be_skipped_but_one_poor_frame_of_a_volume_is_not(tmp_path, cache):
    save(tmp_path / "CNV/a-1-1.jpg", encoded(mask(SCANS[0]), "JPEG"))
    save(tmp_path / "CNV/blink", dicom(np.stack([*SCANS[:2], ~SCANS[2]]), PatientID="2"))
    save(tmp_path / "CNV/turned", dicom(np.stack([scan.T for scan in SCANS]), PatientID="3"))
    inventory = inventory_of(tmp_path, cache)
    assert inventory.flaws == {"CNV/a-1-1.jpg": [Flaw.DRAWN], "CNV/turned": [Flaw.SIDEWAYS]}
    assert "skip_files:\n- CNV/a-1-1.jpg\n- CNV/turned\n" in octfl.suggest_reading(tmp_path)


@pytest.mark.parametrize("bits", [8, 12, 14])
def test_a_white_scale_bar_does_not_hide_fewer_bits_in_16(bits, tmp_path, cache):
    pixels = SCANS[0].astype(np.uint16) << (bits - 8)
    pixels[170:176, 10:60] = 65535
    save(tmp_path / "CNV/a-1-1.png", pixels)
    assert "a sliver of their range" in inventory_of(tmp_path, cache).problems[0]


def test_the_edge_of_a_deep_shadow_is_no_seam(tmp_path, cache):
    scan = SCANS[3][70:].copy()
    scan[45:] = np.maximum(scan[45:], 110 + scan[:1] // 2)
    scan[45:, 100:140] //= 4
    save(tmp_path / "CNV/a-1-1.png", scan)
    assert inventory_of(tmp_path, cache).problems == []


@pytest.mark.slow
@pytest.mark.real_scans
def test_no_real_scan_of_another_scanner_raises_an_alarm(octdl, cache):
    assert inventory_of(octdl, cache).flaws == {}

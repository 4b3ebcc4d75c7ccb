"""The order, eye and size of a volume's slices, and circle scans."""

import numpy as np
import pytest

import octfl
from octfl.data.cache.decoding import prepared_images
from octfl.data.inventory.folder import take_inventory
from octfl.data.phantoms import phantom
from octfl.data.preprocess.retina import prepare, unprepare
from octfl.data.records import Preparation, slice_order
from octfl.models.trunks import new_trunk
from octfl.models.weights import weights_of
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder
from tests.data.makers import SCAN, VOLUME, inventory_of, item, labels, reasons, save
from tests.support import TINY, dicom, picture


def located(*points):
    return item(OphthalmicFrameLocationSequence=[item(ReferenceCoordinates=np.ravel(points).tolist())])


def in_plane(y):
    return item(PlanePositionSequence=[item(ImagePositionPatient=[0, y, 0])])


def ring():
    return located(*(100 + 40 * np.array([np.sin(a), np.cos(a)]) for a in np.linspace(0, 6.2, 64)))


@pytest.mark.parametrize(
    "groups",
    [
        [located((row, 10), (row, 90)) for row in (30, 50, 20)],
        [located((90, 30), (10, 30)), located((10, 50), (90, 50)), located((12, 0), (80, 0))],
        [in_plane(y) for y in (0, 0.2, -0.2)],
        [item(FrameContentSequence=[item(InStackPositionNumber=n)]) for n in (2, 3, 1)],
    ],
    ids=["rows", "columns", "plane", "stack"],
)
def test_slices_are_ordered_by_their_positions_and_keep_their_numbers(groups, tmp_path, cache):
    save(tmp_path / "A/v", dicom(VOLUME, PerFrameFunctionalGroupsSequence=groups))
    scans = inventory_of(tmp_path, cache).scans
    assert (slice_order(scans), [scan.frame for scan in scans]) == ([2, 0, 1], [1, 2, 3])


def test_a_stars_lines_are_ordered_by_angle_and_frames_in_one_place_stay_as_stored(tmp_path, cache):
    arms = [40 * np.array([np.sin(a), np.cos(a)]) for a in np.radians([0, 90, 45, 135])]
    frames = np.stack([picture(n) for n in range(4)])
    save(tmp_path / "A/star", dicom(frames, PerFrameFunctionalGroupsSequence=[located(50 - a, 50 + a) for a in arms]))
    save(tmp_path / "A/zeros", dicom(VOLUME, PerFrameFunctionalGroupsSequence=[in_plane(0)] * 3))
    scans = inventory_of(tmp_path, cache).scans
    assert slice_order(scans[:4]) in ([0, 2, 1, 3], [0, 3, 1, 2])
    assert slice_order(scans[4:]) == [0, 1, 2]


def test_a_series_of_both_eyes_is_two_volumes_in_the_order_of_their_instance_numbers(tmp_path, cache):
    for name, (eye, number) in enumerate(zip("RRLL", (2, 1, 3, 4), strict=True)):
        tags = {"SeriesInstanceUID": "1.2", "ImageLaterality": eye, "InstanceNumber": number}
        save(tmp_path / str(name), dicom(picture(name), PatientID="1", **tags))
    save(tmp_path / "labels.csv", "file,label\n0#series,CNV\n0#series#L,DME\n")
    inventory = inventory_of(tmp_path, cache)
    assert [scan.volume for scan in inventory.scans] == ["0#series#R"] * 2 + ["0#series#L"] * 2
    assert (slice_order(inventory.scans[:2]), labels(inventory)) == ([1, 0], ["CNV", "CNV", "DME", "DME"])


@pytest.mark.parametrize(
    ("tags", "skipped"),
    [
        ({"ScanPatternTypeCodeSequence": [item(CodeValue="128284")]}, True),
        ({"SharedFunctionalGroupsSequence": [ring()]}, True),
        ({"SeriesDescription": "ONH Circle 3.5mm"}, True),
        ({"ProtocolName": "RNFL"}, True),
        ({"SeriesDescription": "Macular circle"}, False),
        ({"SeriesDescription": "Circle", "ScanPatternTypeCodeSequence": [item(CodeValue="128281")]}, False),
    ],
)
def test_a_circle_scan_is_skipped_where_the_file_says_that_it_is_one(tags, skipped, tmp_path, cache):
    save(tmp_path / "A/line", dicom(picture()))
    save(tmp_path / "A/other", dicom(SCAN, **tags))
    assert ("round the optic disc" in reasons(inventory_of(tmp_path, cache)).get("A/other", "")) == skipped
    assert len(inventory_of(tmp_path, cache, load_circle_scans=True).scans) == 2


def test_the_frames_beside_a_circle_keep_their_numbers_and_another_anatomy_is_questioned(tmp_path, cache):
    groups = [ring(), located((1, 0), (1, 9)), located((2, 0), (2, 9))]
    save(tmp_path / "A/v", dicom(VOLUME, SeriesDescription="Optic Disc Cube", PerFrameFunctionalGroupsSequence=groups))
    inventory = inventory_of(tmp_path, cache)
    assert [scan.frame for scan in inventory.scans] == [2, 3]
    assert inventory.findings[0].options == {"skip_series": ["Optic Disc"]}


def test_the_crop_of_retina_mm_is_as_deep_in_the_eye_whatever_the_scans_depth(tmp_path, cache):
    scan = phantom("DME", np.random.default_rng(0))
    deep = np.vstack([scan[:48], scan[:48], scan, scan[:48], scan[:48]])
    for name, pixels, spacing in (("1", scan, 0.0104), ("2", deep, 0.01), ("3", scan, 0.02)):
        save(tmp_path / name, dicom(pixels, PixelSpacing=[spacing, 0.02]))
    save(tmp_path / "4.png", scan)

    def prepared(mode):
        scans = take_inventory(tmp_path, cache, preparation=Preparation(mode, 32), labelled=False).scans
        return prepared_images(cache, Preparation(mode, 32), scans)[:].astype(int)

    sized, plain, bands = prepared("retina-mm"), prepared("retina"), prepared("band")

    np.testing.assert_array_equal([sized[0], sized[3], plain[2]], [plain[0]] * 3)
    assert np.abs(sized[1] - sized[0]).mean() < 5 < 15 < np.abs(plain[1] - plain[0]).mean()
    assert np.abs(sized[2] - sized[0]).mean() > 15
    assert np.abs(bands[1] - bands[0]).mean() < 5 < 15 < np.abs(bands[2] - bands[0]).mean()
    assert "scans are 3.8 mm deep" in " ".join(inventory_of(tmp_path, cache).notes)


def test_a_heat_map_goes_back_onto_the_rows_that_retina_mm_kept():
    scan, preparation = np.float32(phantom("NORMAL", np.random.default_rng(0))) / 255, Preparation("retina-mm", 64)
    back = unprepare(np.float32(prepare(scan, preparation, 3.84)) / 255, scan, preparation, 3.84)
    kept = back > 0
    assert kept.mean() == pytest.approx(0.25, abs=0.02)
    assert np.corrcoef(back[kept], scan[kept])[0, 1] > 0.7


@pytest.mark.slow
def test_a_model_trained_on_retina_mm_keeps_it(federation, tmp_path):
    settings = {"weights": "none", "rounds": 1, "prepare": "retina-mm", **TINY}
    octfl.simulate(federation, out=tmp_path / "run", method="fedavg", engine="local", **settings)
    scan = phantom("DME", np.random.default_rng(0))
    for name, spacing in (("1", 0.01), ("2", 0.02)):
        save(tmp_path / "data" / name, dicom(scan, PixelSpacing=[spacing, 0.02]))
    save(tmp_path / "data/3.png", scan)

    found = octfl.predict(tmp_path / "run", tmp_path / "data", heatmaps=tmp_path / "maps")

    usual, deep, png = (row.probabilities for row in found.rows)
    assert usual == pytest.approx(png, abs=1e-6)
    assert usual != pytest.approx(deep, abs=1e-6)


def test_the_same_pixels_at_another_depth_have_features_of_their_own(tmp_path, cache):
    for name, spacing in (("1", 0.04), ("2", 0.08), ("3", 0.04)):
        save(tmp_path / name, dicom(SCAN, PixelSpacing=[spacing, 0.02]))
    embed = Embedder(tmp_path, inventory_of(tmp_path, cache).scans, cache, choose_compute("cpu"))
    usual, deep, again = embed("resnet18-lite", weights_of(new_trunk("resnet18-lite")), np.arange(3))
    assert (np.array_equal(usual, again), np.array_equal(usual, deep)) == (True, False)

import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image

import octfl
from octfl.common.seeds import stream
from octfl.data.phantoms import phantom
from octfl.data.preprocess.retina import prepare, unprepare
from octfl.data.records import BAND, Preparation
from octfl.inference.heatmaps import evidence
from octfl.models.frozen import FrozenClassifier
from octfl.models.heads import RidgeHead
from tests.support import dicom, picture, save_pictures


def test_details_follow_the_usual_columns_and_mark_a_picture_that_is_no_scan(fast_run, scans, tmp_path, cli):
    Image.fromarray(picture(shape=(192, 256))).save(tmp_path / "noise.png")
    volume = np.stack([phantom(kind, stream(1, kind, i)) for i, kind in enumerate(["DME", "NORMAL", "DME"])])
    dicom(volume, PatientID="=p1", ImageLaterality="L").save_as(tmp_path / "volume.dcm", enforce_file_format=True)

    plain, detailed, volumes = (
        list(csv.DictReader(io.StringIO(cli("predict", fast_run, tmp_path, *options).out)))
        for options in ([], ["--details"], ["--details", "--per-volume"])
    )

    assert list(detailed[0]) == [*plain[0], "patient", "eye", "unsure", "unfamiliar"]
    assert [row["unfamiliar"] for row in detailed] == ["1", "0", "0", "0"]
    assert [detailed[1][key] for key in ("patient", "eye", "unsure")] == ["'=p1", "L", "0"]
    assert (volumes[0]["slice"], volumes[1]["slice"] in "13", volumes[1]["label"]) == ("", True, "DME")


def test_details_take_the_patient_from_a_label_table(models, tmp_path):
    save_pictures(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text("file,label,patient\na.png,CNV,P0\n")
    assert [row.details.patient for row in octfl.predict(models["linear"], tmp_path, details=True).rows] == ["P0", None]


def test_a_channel_that_never_varies_does_not_spoil_the_evidence():
    network = FrozenClassifier("frozen:resnet18-lite", 2).eval()
    network.replace_head(RidgeHead, {})
    network.head.scale += 1
    network.head.coefficients[0] += 1
    network.trunk.stages[2][0][1].bn2.bias.data[0] = -1e3

    found = evidence(network, torch.rand(1, *BAND.shape))

    assert 0 < found.max() < np.inf


def test_another_model_says_that_it_cannot_tell_an_unfamiliar_scan(models, scans, caplog):
    rows = octfl.predict(models["linear"], scans, details=True).rows

    assert [row.details.unsure for row in rows] == [max(row.probabilities.values()) < 0.9 for row in rows]
    assert "'unfamiliar' is always 0" in caplog.text


@pytest.mark.parametrize("preparation", [BAND, Preparation("retina", 128), Preparation("paper", 128)], ids=str)
def test_undoing_the_preparation_puts_a_spot_back_on_a_tilted_scan(preparation):
    scan = np.asarray(Image.fromarray(phantom("NORMAL", stream(0))).rotate(12), dtype=np.float32) / 255
    marked = scan.copy()
    marked[70:74, 190:194] += 0.1
    spot = prepare(marked, preparation).astype(np.float32) - prepare(scan, preparation)

    back = unprepare(spot, scan, preparation)

    assert np.unravel_index(back.argmax(), scan.shape) == pytest.approx((71.5, 191.5), abs=3)


def test_a_heat_map_is_the_original_scan_tinted_at_its_lesion(fast_run, tmp_path):
    scan = phantom("DME", stream(5))
    (tmp_path / "scans").mkdir()
    Image.fromarray(scan).save(tmp_path / "scans/eye.png")

    octfl.predict(fast_run, tmp_path / "scans", heatmaps=tmp_path / "maps")

    red, _, blue = np.moveaxis(np.asarray(Image.open(tmp_path / "maps/eye.png-1.png"), dtype=int), 2, 0)
    row, column = np.unravel_index((red - blue).argmax(), scan.shape)
    assert (red.shape, 50 < row < 130, 80 < column < 176) == (scan.shape, True, True)


@pytest.mark.parametrize("head", ["linear", "mahalanobis", "prototypes"])
def test_every_kind_of_model_draws_a_map_for_each_frame_into_a_new_folder(head, models, scans, tmp_path):
    rows = octfl.predict(models[head], scans, heatmaps=tmp_path / "maps").rows

    written = {path.relative_to(tmp_path / "maps").as_posix() for path in (tmp_path / "maps").rglob("*.png")}
    assert written == {f"{row.file}-{row.frame}.png" for row in rows}
    for taken, why in ((tmp_path / "maps", "--heatmaps"), (scans / "maps", "only reads")):
        with pytest.raises(octfl.InputError, match=why):
            octfl.predict(models[head], scans, heatmaps=taken)

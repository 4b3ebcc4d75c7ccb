import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from octfl.common.seeds import stream
from octfl.data.phantoms import CLASSES, phantom
from octfl.data.records import Preparation
from octfl.inference.scans import PreparedScans
from octfl.models.heads import with_head
from octfl.models.referral import Referral
from octfl.models.saved import save_model
from octfl.models.weights import build, weights_of
from octfl.training.device import choose_compute
from octfl.training.loop import apply
from tests.data.makers import e2e, e2e_image, heyex_xml, raw_intensity, save, save_in_syntax, side_by_side, vol
from tests.support import dicom

AWKWARD_CLASSES = ["=CNV", "œdème, | *mild*", "$import this", "NORMAL"]


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """One picture of each class, a DICOM volume of those four and two more, and a text file. No labels."""
    folder = tmp_path_factory.mktemp("scans") / "new scans é"
    (folder / "deep/er").mkdir(parents=True)
    pictures = [phantom(kind, stream(i, kind)) for i, kind in enumerate([*CLASSES, "NORMAL", "NORMAL"])]
    for name, pixels in zip(["b2.png", "b10.png", "c.tif", "deep/er/d.png"], pictures, strict=False):
        Image.fromarray(pixels).save(folder / name)
    dicom(np.stack(pictures)).save_as(folder / "volume.dcm", enforce_file_format=True)
    (folder / "notes.txt").write_text("Monday's clinic")
    return folder


@pytest.fixture(scope="session")
def archive(scans, tmp_path_factory):
    """The CNV and DME pictures of `scans` in each form that a hospital brings, and the reading options for them."""
    folder = tmp_path_factory.mktemp("hospital") / "archive"
    pair = np.stack([np.asarray(Image.open(scans / name)) for name in ("b2.png", "b10.png")])
    save(folder / "a.vol", vol(raw_intensity(pair)))
    save(folder / "b.e2e", e2e((1, b"P1", b"R", [e2e_image(scan) for scan in pair])))
    save_in_syntax(folder / "IM0001", uid.JPEGLSLossless, pixels=pair)
    save(folder / "heyex/list.xml", heyex_xml(("R", "fundus.tif", ["1.tif", "2.tif"])))
    for number, scan in enumerate(pair, 1):
        save(folder / f"heyex/{number}.tif", scan)
        save(folder / f"screens/eye-1/{number}.png", side_by_side(scan))
    options = "crop: {left: 192, bottom: 40, files: 'screens/*/*'}\npath_pattern: 'screens/{volume}/*'\n"
    return folder, save(folder.with_name("options.yaml"), options)


def _nearest_of(features):
    """Weights and offsets that give scan i class i, softly enough for errors to show in the probabilities."""
    centred = features - features.mean(axis=0)
    weights = 2 * np.linalg.pinv(centred.astype(float), rcond=1e-4).T
    return weights.astype(np.float32), (-weights @ features.mean(axis=0)).astype(np.float32)


@pytest.fixture(scope="session")
def models(scans, fast_run, tmp_path_factory):
    """A model folder for each head. Each gives the four pictures of `scans` the four classes, in order.

    `timm` is an untrained ViT, with a threshold for referral.
    """
    folder, compute, found = tmp_path_factory.mktemp("models"), choose_compute("cpu"), {"ridge": fast_run / "model"}
    network = build("resnet18-lite", 4).eval()
    for head, mode, size in (("linear", "retina", 48), ("mahalanobis", "paper", 32), ("prototypes", "retina", 32)):
        preparation = Preparation(mode, size)
        images = PreparedScans(scans, preparation).images.select(np.arange(4))
        stages = [apply(lambda batch, i=i: network.pooled(batch)[i], images, compute) for i in range(3)]
        weight, bias = _nearest_of(np.hstack(stages) if head == "mahalanobis" else stages[-1])
        tensors = {
            "linear": {"weight": weight, "bias": bias},
            "mahalanobis": {"discriminants": weight, "offsets": bias},
            "prototypes": {
                "projection.weight": np.pad(weight, ((0, 3), (0, 0))),
                "projection.bias": np.pad(bias, (0, 3)),
                "prototypes": 2 * np.eye(4, 7, dtype=np.float32),
            },
        }[head]
        personal = head == "mahalanobis"
        found[head] = folder / ("state/models/run-1" if personal else head)
        save_model(
            found[head],
            with_head(weights_of(network), tensors),
            backbone="resnet18-lite",
            head=head,
            classes=AWKWARD_CLASSES if head == "prototypes" else CLASSES,
            preparation=preparation,
            origin={"run": "run-1", "method": "test", **({"personal": True, "site": "st-odilia"} if personal else {})},
        )
    found["timm"], vit = folder / "timm", weights_of(build("timm:test_vit", 4, size=32))
    described = {
        "classes": CLASSES,
        "preparation": Preparation("retina", 32),
        "origin": Referral(["CNV", "DME"], 0.3).as_record(),
    }
    save_model(found["timm"], vit, backbone="timm:test_vit", head="linear", **described)
    return found

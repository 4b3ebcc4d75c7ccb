"""A MONAI bundle, whose `scripts` hold the network and the code that reads and prepares scans."""

import json
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from octfl.inference.card import description, model_card
from octfl.inference.vendoring import write_scripts
from octfl.models.backbones import TorchvisionClassifier
from octfl.models.heads import head_shapes
from octfl.models.saved import SavedModel
from octfl.models.weights import weights_of
from octfl.storage.files import new_folder, write_atomic, write_json
from octfl.storage.versions import Version

_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_USAGE = """\
In the bundle's folder:

```sh
pip install -r requirements.txt
python -m monai.bundle run --config_file configs/inference.json --dataset_dir SCANS --output_dir results
```

`SCANS` is a file or a folder. The answers go into `results/predictions.csv`. From another folder, add `--bundle_root`.
For one row for each volume, add `--per_volume`.
In `configs/inference.json`, `network_def` is the network, which gives logits, and `preprocessing` prepares one decoded
B-scan as uint8. `models/model.pt` is the state dict."""
_LOGGING = """\
[loggers]
keys=root

[handlers]
keys=console

[formatters]
keys=

[logger_root]
level=INFO
handlers=console

[handler_console]
class=StreamHandler
args=(sys.stderr,)
"""
_LICENSE = """\
The code in scripts/ is part of octfl, under the Apache License, Version 2.0 (https://www.apache.org/licenses/LICENSE-2.0).

That licence does not cover the weights in models/. Their terms are for those who trained the model to set, and the
terms of any pretrained weights that they started from apply too.
"""


def _inert(name: str) -> str:
    """Swap the signs that MONAI takes for code or a reference for their full-width twins."""
    return re.sub(r"^[$@%]|[@%](?=[#:])", lambda sign: chr(ord(sign[0]) + 0xFEE0), name)


def _versions(packages: list[str]) -> dict[str, str]:
    """Return the versions of the packages that are installed, without the build's suffix."""
    found = {}
    for name in packages:
        with suppress(PackageNotFoundError):
            found[name] = version(name).partition("+")[0]
    return found


def _metadata(saved: SavedModel, requirements: list[str]) -> dict[str, Any]:
    shape = list(saved.preparation.shape)
    versions = _versions(requirements)
    common = {"dtype": "float32", "is_patch_data": False}
    image = {"type": "image", "format": "magnitude", "modality": "OCT", "num_channels": 1, "value_range": [0, 1]}
    pred = {"type": "logits", "format": "classes", "num_channels": len(saved.classes), "value_range": []}
    names = {str(number): _inert(name) for number, name in enumerate(saved.classes)}
    return {
        "schema": _SCHEMA,
        "version": "1.0.0",
        "changelog": {"1.0.0": f"Exported by octfl {version('octfl')}"},
        "monai_version": versions.pop("monai"),
        "pytorch_version": versions.pop("torch"),
        "numpy_version": versions.pop("numpy"),
        "required_packages_version": versions,
        "name": "Retinal OCT classifier",
        "task": "Classification of retinal OCT B-scans",
        "description": "A classifier trained by federated learning with octfl. docs/README.md is its model card.",
        "authors": "The federation that trained the model",
        "copyright": "See LICENSE",
        "data_type": "Image files or DICOM",
        "intended_use": "Research only. Not a medical device.",
        "network_data_format": {
            "inputs": {"image": image | common | {"spatial_shape": shape, "channel_def": {"0": "B-scan"}}},
            "outputs": {"pred": pred | common | {"spatial_shape": [], "channel_def": names}},
        },
    }


def _network(saved: SavedModel) -> dict[str, Any]:
    """The arguments of the runner's `classifier`."""
    return {
        "_target_": "scripts.classifier",
        "backbone": saved.record["backbone"],
        "classes": len(saved.classes),
        "size": saved.preparation.size,
        "head": saved.network.head.kind,
        "shapes": head_shapes(weights_of(saved.network)),
    }


def _inference(saved: SavedModel) -> dict[str, Any]:
    parts = ("dataset", "dataloader", "network", "weights", "device", "inferer", "postprocessing", "output_dir")
    return {
        "imports": ["$import pathlib"],
        "bundle_root": ".",
        "dataset_dir": "$@bundle_root + '/scans'",
        "reading": None,
        "per_volume": False,
        "output_dir": "$@bundle_root + '/results'",
        "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "network_def": _network(saved),
        "network": "$@network_def.to(@device)",
        "weights": "$torch.load(@bundle_root + '/models/model.pt', map_location=@device, weights_only=True)",
        "preparation": {"_target_": "scripts.Preparation", **vars(saved.preparation)},
        "preprocessing": {"_target_": "scripts.PrepareScan", "preparation": "@preparation"},
        "dataset": {
            "_target_": "scripts.PreparedScans",
            "data": "$pathlib.Path(str(@dataset_dir))",
            "preparation": "@preparation",
            "reading": "@reading",
        },
        "dataloader": {"_target_": "torch.utils.data.DataLoader", "dataset": "@dataset", "batch_size": 16},
        "inferer": {"_target_": "SimpleInferer"},
        "postprocessing": {"_target_": "Activations", "softmax": True, "dim": 1},
        "evaluator": {
            "_target_": "scripts.CsvEvaluator",
            "description": "$@bundle_root + '/models/model.json'",
            "per_volume": "@per_volume",
            **{part: f"@{part}" for part in parts},
        },
        "run": ["$@evaluator.run()"],
    }


def write_bundle(saved: SavedModel, out: Path) -> Path:
    """Write the bundle's folder. Returns the card's path."""
    with new_folder(out) as folder:
        write_json(folder / "models/model.json", description(saved), Version.MODEL)
        torch.save(saved.network.state_dict(), folder / "models/model.pt")
        runner = "with_monai" if isinstance(saved.network, TorchvisionClassifier) else "with_monai_timm"
        requirements = write_scripts(folder, f"octfl.inference.runners.{runner}", needs=["fire"])
        write_json(folder / "configs/metadata.json", _metadata(saved, requirements), Version.BUNDLE_METADATA)
        write_atomic(folder / "configs/inference.json", json.dumps(_inference(saved), indent=2) + "\n")
        write_atomic(folder / "configs/logging.conf", _LOGGING)
        write_atomic(folder / "docs/README.md", model_card(saved, _USAGE))
        write_atomic(folder / "LICENSE", _LICENSE)
    return out / "docs/README.md"

"""A picture of a folder's scans as the network will see them, class by class."""

import io
from pathlib import Path

import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from octfl.common.text import counted, printable
from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.cache.store import Cache
from octfl.data.grouping import group_by
from octfl.data.records import Inventory, Preparation, Scan

_PER_CLASS = 8
_MAX_CLASSES = 50

# Sizes in pixels
_TILE = 160
_GAP = 8
_HEADING = 30
_CAPTION = 18


def _rows(scans: list[Scan]) -> dict[str, list[Scan]]:
    """Pick scans for each class's heading, evenly spread from its first to its last."""
    by_class = group_by(scans, lambda scan: scan.label)
    rows = {}
    for label in sorted(by_class, key=lambda label: (label is None, label))[:_MAX_CLASSES]:
        members = by_class[label]
        positions = np.linspace(0, len(members) - 1, min(len(members), _PER_CLASS)).round().astype(int)
        rows[f"{label or 'No label'} ({counted(len(members), 'scan')})"] = [members[i] for i in positions]
    return rows


def _caption(scan: Scan, frames: int, font: ImageFont.FreeTypeFont) -> str:
    """Return the end of the scan's path, as far as it fits."""
    text = printable(scan.file) + (f", frame {scan.frame}" if frames > 1 else "")
    while font.getlength(text) > _TILE:
        text = f"…{text[2:]}"
    return text


def draw_preview(inventory: Inventory, cache: Cache, preparation: Preparation, *, mark: str) -> bytes:
    """Draw the preview as a PNG whose comment is `mark`."""
    rows = _rows(inventory.scans)
    prepare_scans(inventory.folder, [scan for row in rows.values() for scan in row], cache, preparation)
    font_file = Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    large = ImageFont.truetype(font_file, 16)
    small = ImageFont.truetype(font_file, 11)
    pitch = _HEADING + _TILE + _CAPTION
    sheet = Image.new("L", (_GAP + _PER_CLASS * (_TILE + _GAP), _HEADING + len(rows) * pitch + _GAP), 255)
    draw = ImageDraw.Draw(sheet)
    size = preparation.size
    title = f"The network's input with prepare: {preparation.mode}, {size} × {size} pixels"
    draw.text((_GAP, _GAP), title, fill=90, font=small)
    scaling = Image.Resampling.NEAREST if _TILE % size == 0 else Image.Resampling.BILINEAR
    for row, (heading, scans) in enumerate(rows.items()):
        top = _HEADING + row * pitch
        draw.text((_GAP, top + 6), printable(heading), fill=0, font=large)
        images = prepared_images(cache, preparation, scans)[:]
        for column, (scan, image) in enumerate(zip(scans, images, strict=True)):
            left = _GAP + column * (_TILE + _GAP)
            sheet.paste(Image.fromarray(image).resize((_TILE, _TILE), scaling), (left, top + _HEADING))
            caption = _caption(scan, inventory.frames[scan.file], small)
            draw.text((left, top + _HEADING + _TILE + 2), caption, fill=60, font=small)
    comment = PngInfo()
    comment.add_text("Comment", mark)
    out = io.BytesIO()
    sheet.save(out, "PNG", pnginfo=comment)
    return out.getvalue()

"""PNG, JPEG, TIFF and BMP files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from octfl.data.readers.frame import MAX_FRAMES, Frame, Refused, check_size, to_grey

_SUBFILE_TYPE, _PHOTOMETRIC, _WHITE_IS_ZERO = 254, 262, 0


def _decode(image: Image.Image) -> Frame:
    tags = getattr(image, "tag_v2", {})
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise Refused("its floating-point or 32-bit pixels have no fixed white; export it at 8 or 16 bits")
        pixels = values.astype(np.uint16)
        if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts these only up to 8 bits
            pixels = 65535 - pixels
        return Frame(pixels, 65535)
    if image.mode == "L":
        return Frame(np.asarray(image), 255)
    on_black = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    pixels, warning = to_grey(np.asarray(on_black)[..., :3])
    return Frame(pixels, 255, warning=warning)


def read_image(path: Path) -> Iterator[Frame]:
    """One frame for each page of a TIFF, thumbnails excepted, and one for any other image."""
    with Image.open(path, formats=["PNG", "JPEG", "TIFF", "BMP"]) as image:
        for page in range(MAX_FRAMES + 1 if image.format == "TIFF" else 1):
            try:
                image.seek(page)
            except EOFError:
                return
            check_size(image.height, image.width, page + 1)
            if not getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & 1:
                yield _decode(image)

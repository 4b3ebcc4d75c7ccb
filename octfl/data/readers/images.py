"""PNG, JPEG, TIFF and BMP files."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from octfl.data.readers.findings import DAMAGED, Refused, Skipped, in_frame
from octfl.data.readers.frame import MAX_FRAMES, MAX_PIXELS, DecodeOptions, Frame, check_expansion, check_size
from octfl.data.readers.pictures import grey_scan

_WHITE_IS_ZERO = 0  # a TIFF page's photometric interpretation
_THUMBNAIL = 1  # a bit of its subfile type


def _values(image: Image.Image) -> tuple[np.ndarray, int]:
    """Return the page's grey or RGB values, upright, and the value of white."""
    tags = getattr(image, "tag_v2", {})
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        white = 4095 if tags.get(Tag.BitsPerSample) == (12,) else 65535
        if image.mode == "F" or values.min() < 0 or values.max() > white:
            raise Refused("its floating-point or 32-bit pixels have no fixed white; export it at 8 or 16 bits")
        pixels = values.astype(np.uint16)
        if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:  # Pillow inverts these only up to 8 bits
            pixels = white - pixels
        return pixels, white
    if image.mode == "L" or (image.mode == "RGB" and not image.has_transparency_data):
        return np.asarray(image), 255
    on_black = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(on_black)[..., :3], 255


def _pages(image: Image.Image, path: Path) -> list[int]:
    """List the pages that are no thumbnails, once all are known to be there and within the limits."""
    if image.format != "TIFF":
        if image.format == "PNG" and getattr(image, "is_animated", False):
            raise Refused("it is an animation; export one picture for each B-scan, or a multi-page TIFF")
        check_size(image.height, image.width, 1)
        return [0]
    pages = []
    pixels = 0
    end = path.stat().st_size
    for page in range(MAX_FRAMES + 1):
        image.seek(page)
        check_size(image.height, image.width, page + 1)
        tags = image.tag_v2  # type: ignore[attr-defined]
        if not tags.get(Tag.NewSubfileType, 0) & _THUMBNAIL:
            pages.append(page)
            pixels += image.height * image.width
            check_expansion(pixels, end)
        if tags.next is None or tags.next >= end:
            raise Refused(DAMAGED)
        if not tags.next:
            break
    if not pages:
        raise Skipped("only a thumbnail")
    return pages


def read_image(path: Path, options: DecodeOptions) -> Iterator[Frame]:
    """Read one frame for each page of a TIFF, thumbnails excepted, and one for any other image."""
    try:
        with path.open("rb") as file, Image.open(file, formats=["PNG", "JPEG", "TIFF", "BMP"]) as image:
            for page in _pages(image, path)[options.first - 1 :]:
                with in_frame(page + 1) if page else nullcontext():
                    image.seek(page)
                    values, white = _values(image)
                pixels, flaw = grey_scan(values, white, options.crop)
                yield Frame(pixels, white, flaw=flaw)
    except Image.DecompressionBombError:
        raise Refused(f"its size is past the limit of {MAX_PIXELS:,} pixels a frame; export it again") from None

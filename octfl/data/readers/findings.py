"""What a reader can find wrong with a file: it is skipped, it is refused, or it loads with a flaw."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, StrEnum, auto

DAMAGED = "it is damaged or cut off; export it again"
_OR_SKIP = "or list them in 'skip_files'"


class FileKind(StrEnum):
    """A kind of file that gives no scan, but on which the inventory has more to say."""

    ARCHIVE = auto()
    TABLE = auto()
    UNKNOWN_DATA = auto()
    SECONDARY_CAPTURE = auto()
    PRIVATE_DICOM = auto()
    RAW_DICOM = auto()
    DAMAGED_XML = auto()
    EXCLUDED_BY_OPTION = auto()


class NotLoaded(Exception):
    """A file gives no scan. The message is the reason, as a clause that can follow the file's name."""

    def __init__(self, reason: str, kind: FileKind | None = None) -> None:
        super().__init__(reason)
        self.kind = kind


class Skipped(NotLoaded):
    """The file is not a B-scan."""


class Refused(NotLoaded):
    """The file should be a B-scan, but cannot be trusted."""


class Flaw(Enum):
    """Something suspicious about a file that is loaded all the same.

    Attributes:
        description: Completes the sentence "These files ...".
        remedy: What a person should do.
        skippable: Whether leaving the files out is the likeliest remedy.
    """

    COLOUR = "hold real colour, as fundus photos and drawn layer lines do", "Export them plain", True
    DRAWN = "have only a few grey levels, as segmentation masks and drawings do", "Take them out", True
    INVERTED = "seem inverted, with dark tissue on white", "Export them white on black", True
    SIDEWAYS = "seem to be lying on their side", "Turn them so that the layers run across", True
    UPSIDE_DOWN = "seem to be upside down", "Turn them so that the vitreous is on top", True
    NO_LAYERS = "show no bright retina on a dark background, and may be fundus pictures", "Take them out", True
    SIDE_BY_SIDE = "seem to show a fundus picture beside the B-scan", "Cut it off, and any caption, with 'crop'"
    CONSTANT = "have a frame of one single value, as a failed decode or export leaves", "Look at them"
    NARROW_RANGE = (
        "use only a sliver of their range, as 12-bit values in a 16-bit file do, and are stretched to fill it",
        "Look at them with --preview, or export them at their true depth",
    )
    MOSTLY_UNFIT = "are nearly black, or otherwise unlike a B-scan, in most of their frames", "Export them again", True
    SATURATED = "hold raw values above 1, which show as white", "Check that they are OCT scans, and export them again"
    DAMAGED_SERIES = "hold a series that is damaged, which is left out", "Export them again"
    COPY_IN_OTHER_CLASS = (
        "have a copy in another top folder, whose label is not used",
        "Keep the copy in the right one",
    )

    def __init__(self, description: str, remedy: str, skippable: bool = False) -> None:
        self.description = description
        self.remedy = f"{remedy}, {_OR_SKIP}" if skippable else remedy
        self.skippable = skippable


@contextmanager
def refusing_on_failure() -> Iterator[None]:
    """Turn any error of a decoder into `Refused`. The decoder's message can quote patient details, and is dropped."""
    try:
        yield
    except NotLoaded:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise Refused(f"{error.strerror}; check the file and its permissions") from error
        cause = type(error).__name__
        raise Refused(f"it is damaged, cut off or cannot be decoded ({cause}); export it again") from error


@contextmanager
def in_frame(number: int) -> Iterator[None]:
    """Name the frame in a refusal, and turn a decoder's error into one."""
    try:
        yield
    except Refused as error:
        raise Refused(f"at frame {number}, {error}") from None
    except (ValueError, RuntimeError, IndexError, OSError, struct.error) as error:
        raise Refused(f"at frame {number}, {DAMAGED}") from error

"""A fixed list of scanners, so that a site can count by device although no text from a file leaves it."""

from functools import cache

from octfl.common.text import words

_OTHER = "another device"
_UNKNOWN = "not recorded"
_KEYWORDS = {
    "Heidelberg Spectralis": ("heidelberg", "spectralis"),
    "Zeiss Cirrus": ("cirrus",),
    "Zeiss PLEX Elite": ("plex",),
    "Zeiss, other": ("zeiss",),
    "Topcon Triton": ("triton",),
    "Topcon Maestro": ("maestro",),
    "Topcon, other": ("topcon",),
    "Optovue": ("optovue", "visionix", "rtvue", "avanti", "solix"),
    "Nidek": ("nidek",),
    "Canon": ("canon",),
    "Optopol": ("optopol",),
    "Leica Bioptigen": ("leica", "bioptigen"),
}
DEVICES = (*_KEYWORDS, _OTHER, _UNKNOWN)


@cache
def device_number(device: str | None) -> int:
    """Find the place in `DEVICES` of what a file says of its scanner."""
    if not device:
        return DEVICES.index(_UNKNOWN)
    found = {*words(device), *device.casefold().split()}
    fitting = (name for name, keywords in _KEYWORDS.items() if found.intersection(keywords))
    return DEVICES.index(next(fitting, _OTHER))

"""Recognising common words: a diagnosis, a mark for a missing value, or a subset of the data."""

import re
from functools import lru_cache

from octfl.common.text import fold, words
from octfl.data.grouping import first

UNLABELLED = "unlabelled"
_DIAGNOSIS_LIST = """
    amd armd wetamd dryamd namd iamd earlyamd intermediateamd cme cnv control csc cscr csr diabeticretinopathy dme dmo
    dr drusen epiretinalmembrane erm ga geographicatrophy glaucoma healthy macularhole mh mnv no normal pcv ped rao rvo
    brvo crvo vid vmt
"""
_MISSING_LIST = """
    nan null nil nat <na> n/a n.a n/d n.d k.a #na #null! \\n missing blank empty unk pending tbd tbc todo inconclusive
    exclude excluded -9 -99 -999 999 9999
    nask asku navu notasked askedbutunknown noinformation temporarilyunavailable
"""
_NEGATED = re.compile(
    r"(?:un|in|non|not(?:yet)?|can(?:not|['’]?t)|unableto)(?:be)?(?:applicable|assess|availab|certain|classif|clear|defin"
    r"|determin|done|evalua|grad|interpret|known|label|read|record|review|specif|sure|usable)[a-z]{0,7}(?:\W.*)?"
    r"|no(?:data|diagnosis|grade|image|label|scan|value)|(?:bad|insufficient|low|poor)(?:image|scan)?(?:quality|signal)"
)
_UNGRADABLE = re.compile(
    r"(?:un|in|non|not)(?:assess|evalu|grad|interpret|read|us)e?able|(?:can(?:not|['’]?t)|unableto)(?:be)?"
    r"(?:assess|evaluat|grad|interpret|read)|exclude|noimage|noscan|(?:bad|insufficient|low|poor)(?:image|scan)?"
    r"(?:quality|signal)"
)
_FINDING = re.compile(
    r"macul|retin|choroid|fove|vitre|[oö]?e?dem|druse|dystroph|degenerat|atroph|occlu|membran|myop|vascul|detach|disease"
    r"|pathol|fluid|^holes?$|^others?$|^abnormal$"
)
_LIKE_A_NOTE = re.compile(r"( \S+){6}|</|\*")
_ABOUT_GRADING = re.compile(r"^(not|to) |grad(ed|ing)|qualit|exclu|reject|discard|review|artefact|artifact|blur")
_HEDGES = {"possible", "possibly", "probable", "probably", "likely", "maybe", "query", "suspect", "suspected"}
_GENERIC_LIST = """
    all archive backup batch bscan bscans copy data dataset dcm dicom download downloads export exported exports extra
    files fold folder image images img imgs incoming jpeg jpg misc new oct old part pictures png raw scan scans
    set temp tif tiff tmp unsorted upload volume volumes
    baseline day followup month session visit week year center centre clinic hospital site
    cirrus heidelberg optovue spectralis topcon triton zeiss
"""
_DIAGNOSES = set(_DIAGNOSIS_LIST.split())
_MISSING = set(_MISSING_LIST.split())
_GENERIC = set(_GENERIC_LIST.split())
_SUBSET = re.compile(
    r"(?:oct|data|images?)?(?:(train)(?:ing)?|(test(?:ing)?|h[eo]ld(?:out|back))|(val)(?:id|idation)?)"
    r"(?:set|data|dataset|images?|imgs|scans|split)?[0-9]*"
)


def is_diagnosis(name: str) -> bool:
    """Tell whether this is a class name in common use for retinal OCT. Any other name may be a class too."""
    return fold(name) in _DIAGNOSES


def is_missing(name: str) -> bool:
    """Tell whether this stands for no label."""
    unbracketed = name[:200].strip("<>()[]")
    return any(key in _MISSING or _NEGATED.fullmatch(key) for key in {fold(name), fold(unbracketed)})


def is_ungradable(name: str) -> bool:
    """Tell whether this says that a scan cannot be graded, rather than that nobody has graded it yet."""
    return bool(_UNGRADABLE.match(fold(name[:200].strip("<>()[]"))))


def asks_for_no_label(name: str) -> bool:
    """Tell whether this is the word by which `spellings` keeps scans, but without their label."""
    return fold(name) in (UNLABELLED, "unlabeled")


def names_a_finding(name: str) -> bool:
    """Tell whether a word of this name is a diagnosis, or has a stem that diagnoses of the retina have."""
    if is_diagnosis(name):
        return True
    return any(word in _DIAGNOSES or _FINDING.search(word) for word in words(name) if word != "no")


def is_generic_folder(name: str) -> bool:
    """Tell whether this says only how files were made or kept, as `batch2`, `Week 4` or `Spectralis export` does."""
    letters = {word for word in words(name) if not word.isdigit()}
    return bool(letters) and (letters <= _GENERIC or fold(name) in _GENERIC)


def is_doubtful(name: str) -> bool:
    """Tell whether this hedges, as `possible CNV` does, joins findings, reads as a note, or is about the grading."""
    found = words(name)
    if not _HEDGES.isdisjoint(found) or _LIKE_A_NOTE.search(name):
        return True
    if "with" in found and sum(word in _DIAGNOSES - {"no"} for word in found) > 1:
        return True
    return bool(_ABOUT_GRADING.search(" ".join(found))) and not names_a_finding(name)


def may_be_missing(name: str) -> bool:
    """Tell whether this is what programs write for no value, but could be a class too: `None` can be a grade."""
    return fold(name) in ("na", "none", "nd", "-1", "99")


@lru_cache(maxsize=4096)
def subset_of(name: str | None) -> str | None:
    """Return `train`, `val` or `test` for any usual name of one."""
    found = _SUBSET.fullmatch(fold(name or ""))
    if not found:
        return None
    return first(subset for subset, word in zip(("train", "test", "val"), found.groups(), strict=True) if word)

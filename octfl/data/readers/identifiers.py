"""Normalising what files, paths and tables say about whose scan it is: the patient's id and the eye."""

import hashlib
from functools import lru_cache

from octfl.common.text import words
from octfl.data.grouping import only

_PLACEHOLDER_IDS = {"", "anon", "anonym", "anonymous", "anonymized", "anonymised", "unknown", "none", "n/a", "-", "?"}
_PLACEHOLDER_IDS |= {"nan", "null", "na", "<na>", "#n/a", "#ref!", "#value!"}
_RIGHT = ("r", "od", "re", "rt", "right", "dexter", "rechts", "droit", "derecho", "destro")
_LEFT = ("l", "os", "le", "lt", "left", "og", "oi", "sinister", "links", "gauche", "izquierdo", "sinistro")
_BOTH = ("b", "ou", "both", "bilateral", "beide")
LATERALITY_WORDS = dict.fromkeys(_RIGHT, "R") | dict.fromkeys(_LEFT, "L") | dict.fromkeys(_BOTH, "B")
_WORDS_FOR_EYE = {"eye", "eyes", "oculus", "auge", "oeil", "ojo", "occhio"}


def patient_id(text: object) -> str | None:
    """Return the patient's id, unless it is a placeholder such as `ANON` or `null`."""
    stripped = str(text or "").strip()
    return None if stripped.casefold() in _PLACEHOLDER_IDS else stripped


def with_issuer(patient: str, issuer: str | None) -> str:
    """Spell an id so that it differs from the same id of another issuer."""
    return f"{patient}@{issuer}" if issuer else patient


def short_digest(detail: object) -> str | None:
    """Hash a date of birth or a name to 12 bits, which tell two people apart but seldom identify one."""
    return hashlib.sha256(str(detail).encode()).hexdigest()[:3] if detail else None


@lru_cache(maxsize=1024)
def laterality(text: str) -> str | None:
    """Return `R`, `L` or `B` for any usual name of one eye or both, such as `o.d.`, `Right (OD)` or `OD+OS`."""
    spaced = text.replace(".", "").lower().replace("eye", " eye ")
    sides = {LATERALITY_WORDS.get(word) for word in words(spaced) if word not in _WORDS_FOR_EYE}
    if sides == {"R", "L"} and any(mark in text for mark in "+&/,"):
        return "B"
    return only(sides)


def eye_of(text: object) -> str | None:
    """Return `R` or `L` for any usual name of one eye."""
    side = laterality(str(text)) if text else None
    return None if side == "B" else side

"""Searching a PACS (QIDO-RS) and retrieving from it (WADO-RS). Every request is a GET.

The libraries' errors quote URLs, which hold patient ids, so each is replaced by a message of our own.
"""

import io
import logging
import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from email.message import Message
from functools import partial
from http import HTTPStatus
from statistics import median_low
from typing import Any, NamedTuple, TypeVar

import requests
from dicomweb_client import DICOMwebClient
from pydicom import dcmread
from pydicom.datadict import tag_for_keyword
from pydicom.uid import OphthalmicTomographyImageStorage
from urllib3.exceptions import MaxRetryError, ReadTimeoutError

from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.data.grouping import distinct
from octfl.data.pacs.access import HOW_TO_SIGN_IN
from octfl.data.pacs.selection import Days
from octfl.data.readers.dicom_metadata import patient_ids

T = TypeVar("T")

PAGE_SIZE = 1000
PAUSES = (0.5, 2.0, 5.0)
"""The seconds to wait before each further attempt."""
_MAX_RETRY_AFTER = 60
_PIECE_BYTES = 2**20
_END_OF_HEADERS = b"\r\n\r\n"
_AS_STORED = {"Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*'}
_BUSY = {408, 429, 502, 503, 504}
_UNRELIABLE_IN_A_QUERY = re.compile(r"[^A-Za-z0-9._-]+")  # they would be escaped, which not every PACS undoes
_UID = re.compile(r"[0-9]+(\.[0-9]+)*")

# The library would print each page's notice that more results follow.
logging.getLogger("dicomweb_client").addHandler(logging.NullHandler())


class PacsError(RunError):
    """The PACS answered a request with a refusal, an error or something that is not what was asked for."""


class Unavailable(PacsError):
    """The PACS gave no whole answer, or said that it is busy."""


class NoAccess(PacsError):
    """The PACS does not accept the credentials, or its certificate is not trusted. No other request would pass."""


class Instance(NamedTuple):
    """A DICOM instance as a search lists it: its three UIDs, its patient's id and its study's date.

    Only a search for one patient asks for the id's issuer, which a PACS may have to read from each file.
    """

    study: str
    series: str
    uid: str
    patient: str
    day: date | None
    is_tomography: bool
    issuer: str | None


class Download(NamedTuple):
    """An instance as a DICOM file, and the ids by which that names its patient."""

    content: bytes
    patients: list[str]


def _only_part(body: bytes, content_type: str) -> bytes:
    """Unwrap a multipart reply. One without its closing boundary is cut off, which pydicom would not notice."""
    headers = Message()
    headers["Content-Type"] = content_type
    boundary = headers.get_boundary()
    if not boundary:  # some servers send the file alone
        return body
    marker = f"--{boundary}".encode()
    end = body.rfind(b"\r\n" + marker + b"--")
    if end < 0:
        raise requests.exceptions.ChunkedEncodingError
    start = body.index(_END_OF_HEADERS, body.index(marker)) + len(_END_OF_HEADERS)
    if body.find(b"\r\n" + marker, start) != end:
        raise PacsError("The PACS sent several objects for one. Tell its administrator.")
    return body[start:end]


def _status_error(status: int) -> PacsError:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "unknown")
    answer = f"HTTP {status}, {phrase}"
    if status == HTTPStatus.UNAUTHORIZED:
        return NoAccess(f"The PACS refused access ({answer}). {HOW_TO_SIGN_IN}, and check that they have not expired.")
    if status == HTTPStatus.FORBIDDEN:
        return PacsError(f"The PACS refused access ({answer}). Ask for this account's right to search and retrieve.")
    if status in _BUSY:
        return Unavailable(f"The PACS is busy or down ({answer}). Try again later.")
    if status == HTTPStatus.NOT_FOUND:
        return PacsError(f"The PACS found nothing there ({answer}). Check that the URL is its DICOMweb root.")
    return PacsError(f"The PACS answered with an error ({answer}). Ask its administrator to look in its log.")


def _explained(error: Exception, timeout: float) -> PacsError:
    """Say what a library's error means, and what to do."""
    cause = error.args[0] if error.args else None
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return _status_error(error.response.status_code)
    if isinstance(error, requests.Timeout) or isinstance(cause, ReadTimeoutError):
        return Unavailable(f"The PACS timed out, with no answer for {timeout:g} s. Try again, or raise --timeout.")
    if isinstance(error, requests.exceptions.SSLError) and isinstance(cause, MaxRetryError):
        return NoAccess(
            "The PACS's TLS certificate could not be verified, or that port has no TLS. Give the hospital's CA with "
            "--ca, and the host's name as the certificate has it."
        )
    if isinstance(error, requests.TooManyRedirects):
        return NoAccess("The PACS redirects to another address, as a sign-in page does. Give its DICOMweb root.")
    if isinstance(cause, MaxRetryError):
        return Unavailable("The connection to the PACS was refused or found no host. Check the URL and the network.")
    if isinstance(error, requests.RequestException) and not isinstance(error, ValueError):
        return Unavailable("The transfer from the PACS was cut off. Check the network, and any proxy's limits.")
    return PacsError("The PACS's reply is not DICOMweb, or is damaged. Check that the URL is its DICOMweb root.")


def _pause_after(error: Exception, usual: float) -> float:
    """Choose how long to wait: the usual pause, or as long as the PACS asks, within reason."""
    response = getattr(error, "response", None)
    asked = "" if response is None else response.headers.get("Retry-After", "")
    return max(usual, min(int(asked), _MAX_RETRY_AFTER)) if asked.isdecimal() else usual


def _is_server_error(error: Exception) -> bool:
    response = getattr(error, "response", None)
    return response is not None and response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR


def _text(result: Mapping[str, Any], keyword: str) -> str:
    """Read an attribute of a search result, in DICOM's JSON model."""
    values = result.get(f"{tag_for_keyword(keyword):08X}", {}).get("Value") or [None]
    return str(values[0] or "").strip("\0 ")


def _instance(result: Mapping[str, Any]) -> Instance:
    day = None
    with suppress(ValueError):
        day = date.fromisoformat(_text(result, "StudyDate").replace(".", ""))
    return Instance(
        study=_text(result, "StudyInstanceUID"),
        series=_text(result, "SeriesInstanceUID"),
        uid=_text(result, "SOPInstanceUID"),
        patient=_text(result, "PatientID"),
        day=day,
        is_tomography=_text(result, "SOPClassUID") == OphthalmicTomographyImageStorage,
        issuer=_text(result, "IssuerOfPatientID").upper() or None,
    )


class Pacs:
    """A PACS's DICOMweb service. A request that may yet succeed is repeated."""

    def __init__(self, url: str, session: requests.Session, timeout: float) -> None:
        self._timeout = timeout
        self._url = url
        self._session = session
        self._client = DICOMwebClient(url, session, timeout=timeout)
        self._client.set_http_retry_params(retry=False)  # it would repeat neither a time-out nor a cut transfer

    def _attempt(self, request: Callable[[], T]) -> T:
        pauses = list(PAUSES)
        while True:
            try:
                return request()
            except PacsError:
                raise
            except Exception as error:  # pydicom raises almost anything on a damaged object
                explained = _explained(error, self._timeout)
                may_pass = isinstance(explained, Unavailable) or _is_server_error(error)
                if not may_pass or not pauses:
                    raise explained from None
                pause = _pause_after(error, pauses.pop(0))
            log.info("%s. Trying again in %g s.", str(explained).partition(". ")[0], pause)
            time.sleep(pause)

    def _page(self, patient: str | None, days: Days, offset: int) -> list[Instance]:
        filters = {"Modality": "OPT"}  # which a PACS has indexed, unlike the SOP class
        fields = ["StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "PatientID", "StudyDate"]
        if patient:
            fields.append("IssuerOfPatientID")
            filters["PatientID"] = _UNRELIABLE_IN_A_QUERY.sub("*", patient)
        if days != Days():
            ends = days.since, days.until
            filters["StudyDate"] = "-".join(day.isoformat().replace("-", "") if day else "" for day in ends)
        search = partial(self._client.search_for_instances, fields=fields, search_filters=filters)
        return self._attempt(lambda: list(map(_instance, search(limit=PAGE_SIZE, offset=offset))))

    def _all_pages(self, patient: str | None, days: Days) -> list[Instance]:
        """Read a search to its first empty page, since a PACS may put fewer results on a page than were asked for."""
        found: list[Instance] = []
        previous = None
        while page := self._page(patient, days, offset=len(found)):
            if page == previous:
                raise PacsError(
                    "The PACS sends the same page of results at every offset, so its list may be incomplete. Ask its "
                    "administrator to turn on paging."
                )
            found += page
            previous = page
        return found

    def _has_more(self, patient: str | None, days: Days, known: set[Instance]) -> bool:
        offset = sum(instance.day in days for instance in known)
        return not known.issuperset(self._page(patient, days, offset))

    def _all_results(self, patient: str | None, days: Days, cap: float = math.inf) -> list[Instance]:
        """Search, and then search parts of the range if they prove to hold more.

        A PACS may cap the results of a search over all its pages, and not say so. `cap` is that number, once known.
        """
        found = self._all_pages(patient, days)
        dated = [instance.day for instance in found if instance.day and instance.day in days]
        parts = days.split_at(median_low(dated)) if len(dated) > 1 else []
        if not parts and len(found) >= cap:
            raise PacsError(
                f"The PACS ends a search at {cap:,} results, and one day has more. Give --patients, or ask its "
                "administrator to raise that limit."
            )
        known = set(found)
        if any(self._has_more(patient, part, known) for part in parts):
            for part in parts:
                found += self._all_results(patient, part, cap=len(known))
        return found

    def search(self, patient: str | None, days: Days) -> list[Instance]:
        """List the instances of ophthalmic tomography of exactly that patient and range, whatever the PACS matches."""
        return [
            instance
            for instance in distinct(self._all_results(patient, days))
            if instance.is_tomography and instance.day in days and patient in (None, instance.patient)
        ]

    def _retrieve(self, instance: Instance) -> bytes:
        """Get an instance's file as it is sent. The library gives only a parsed dataset, after several copies."""
        url = f"{self._url}/studies/{instance.study}/series/{instance.series}/instances/{instance.uid}"
        with self._session.get(url, headers=_AS_STORED, stream=True, timeout=self._timeout) as response:
            response.raise_for_status()
            body = b"".join(response.iter_content(_PIECE_BYTES))
        return _only_part(body, response.headers.get("Content-Type", ""))

    def _download(self, instance: Instance) -> Download:
        if not all(map(_UID.fullmatch, (instance.study, instance.series, instance.uid))):  # they become part of a URL
            raise PacsError("The PACS lists an object without valid UIDs. Tell its administrator.")
        content = self._retrieve(instance)
        dataset = dcmread(io.BytesIO(content), stop_before_pixels=True)
        is_tomography = dataset.get("SOPClassUID") == OphthalmicTomographyImageStorage
        if not is_tomography or dataset.get("SOPInstanceUID") != instance.uid:
            raise PacsError("The PACS sent another object than the one asked for. Tell its administrator.")
        return Download(content, patient_ids(dataset))

    def download(self, instance: Instance) -> Download:
        """Retrieve an instance in the transfer syntax in which the PACS keeps it."""
        return self._attempt(partial(self._download, instance))

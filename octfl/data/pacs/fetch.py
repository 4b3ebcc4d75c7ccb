"""`octfl data fetch`: bringing a mirror up to date with a PACS."""

import math
import threading
import warnings
from dataclasses import dataclass, field
from datetime import date
from multiprocessing.pool import ThreadPool
from os import PathLike
from pathlib import Path

from octfl.common.errors import InputError, RunError
from octfl.common.progress import in_batches, log
from octfl.common.text import counted, some
from octfl.data.options import READING_FILE
from octfl.data.pacs.access import base_url, open_session
from octfl.data.pacs.dicomweb import Instance, NoAccess, Pacs, PacsError, Unavailable
from octfl.data.pacs.mirror import OWN_FOLDER, Mirror, Place, is_mirror
from octfl.data.pacs.selection import Days, read_days, read_patients
from octfl.data.readers.identifiers import with_issuer
from octfl.storage.files import alone_in, require_new

_MAX_UNAVAILABLE_IN_A_ROW = 3
_PARALLEL_TRANSFERS = 4


@dataclass
class Fetched:
    """The result of `fetch_data`. It counts DICOM instances, each of which is one file and usually one volume.

    Attributes:
        new: How many were fetched.
        present: How many the mirror had already.
        withdrawn: How many were left out because their patients have withdrawn.
        gone: The mirror's files, of the patients and dates asked for, that the PACS no longer lists. They are kept.
        patients_without_scans: The listed patients of whom the PACS has no OCT in the range of dates.
    """

    new: int = 0
    present: int = 0
    withdrawn: int = 0
    gone: list[str] = field(default_factory=list)
    patients_without_scans: list[str] = field(default_factory=list)


@dataclass
class _Found:
    """The instances that were asked for, and others that show a file of the mirror to be in the PACS still.

    Attributes:
        ids: The ids that were searched for, without their issuers. None stands for everyone.
        namesakes: The instances of other issuers' patients who have one of those ids.
        unknown: The listed patients who have no instance.
    """

    ids: list[str] | None
    instances: list[Instance] = field(default_factory=list)
    namesakes: list[Instance] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


def _require_one_issuer(patient: str, instances: list[Instance]) -> None:
    full_ids = sorted({with_issuer(patient, instance.issuer) for instance in instances if instance.issuer})
    if len(full_ids) > 1:
        raise InputError(
            f"The PACS has the id {patient} from several issuers, so nothing was fetched. In the list of patients, "
            f"write the ones that you mean in full: {some(full_ids)}."
        )


def _search(pacs: Pacs, patients: list[str] | None, days: Days) -> _Found:
    """Search for everyone, or for each id. One that the PACS does not have as it stands may be `ID@ISSUER`."""
    if patients is None:
        return _Found(None, pacs.search(None, days))
    ids = list(patients)
    found = _Found(ids)
    for (patient,) in in_batches(patients, 1, "Searching for patients"):
        theirs = pacs.search(patient, days)
        _require_one_issuer(patient, theirs)
        bare_id, _, issuer = patient.rpartition("@")
        if bare_id and not theirs:
            ids.append(bare_id)
            for instance in pacs.search(bare_id, days):
                is_theirs = instance.issuer == issuer.upper()
                (theirs if is_theirs else found.namesakes).append(instance)
        found.instances += theirs
        if not theirs:
            found.unknown.append(patient)
    return found


def _download(
    pacs: Pacs, mirror: Mirror, wanted: dict[Place, Instance], held: dict[str, Place], tally: Fetched
) -> None:
    """Fetch the instances, a few at a time. One that fails does not stop the others, unless the PACS is down."""
    failures: list[PacsError] = []
    unavailable_in_a_row = 0
    stopped = threading.Event()

    def fetch(place: Place) -> bool | PacsError | None:
        """Return whether the file was stored, or why it did not come, or None if it was not tried."""
        if stopped.is_set():
            return None
        try:
            return mirror.store(place, *pacs.download(wanted[place]), replaced=held.get(place.number))
        except PacsError as error:
            log.warning("Could not fetch the instance %s. %s", wanted[place].uid, error)
            return error

    # Unlike an executor, this pool lets an interrupt end the command while a request is waiting.
    with ThreadPool(_PARALLEL_TRANSFERS) as pool:
        outcomes = pool.imap(fetch, wanted)
        for _ in in_batches(list(wanted), 1, "Fetching"):
            outcome = next(outcomes)
            unavailable_in_a_row = unavailable_in_a_row + 1 if isinstance(outcome, Unavailable) else 0
            if isinstance(outcome, NoAccess) or unavailable_in_a_row == _MAX_UNAVAILABLE_IN_A_ROW:
                stopped.set()
            if isinstance(outcome, PacsError):
                failures.append(outcome)
            elif outcome:
                tally.new += 1
            elif outcome is not None:
                tally.withdrawn += 1
    if failures:
        raise RunError(
            f"{failures[-1]} Fetched {tally.new:,} of {counted(len(wanted), 'new file')}, each of them whole. The same "
            "command fetches the rest."
        )


def _path(given: str | PathLike[str] | None) -> Path | None:
    return None if given is None else Path(given)


def _update(pacs: Pacs, mirror: Mirror, found: _Found, days: Days) -> Fetched:
    """Compare a search's results with the mirror, and fetch what it lacks."""

    def by_place(instances: list[Instance]) -> dict[Place, Instance]:
        return {mirror.place(item.patient, item.study, item.day, item.uid): item for item in instances}

    tally = Fetched(patients_without_scans=found.unknown)
    held = mirror.places()
    listed = by_place(found.instances)
    wanted = {}
    for place, instance in listed.items():
        if mirror.is_barred(place):
            tally.withdrawn += 1
        elif held.get(place.number) == place:
            tally.present += 1
        else:
            wanted[place] = instance

    numbers = {place.number for place in listed | by_place(found.namesakes)}
    folders = set(map(mirror.patient_folder, found.ids or []))
    for place in held.values():
        was_asked_for = place.day in days and (found.ids is None or place.folder in folders)
        if was_asked_for and place.number not in numbers:
            tally.gone.append(place.file)
    tally.gone.sort()
    _download(pacs, mirror, wanted, held, tally)
    return tally


def fetch_data(
    url: str,
    *,
    out: str | PathLike[str],
    patients: str | PathLike[str] | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
    ca: str | PathLike[str] | None = None,
    user: str | None = None,
    token_file: str | PathLike[str] | None = None,
    password_file: str | PathLike[str] | None = None,
    timeout: float = 60,
) -> Fetched:
    """Mirror a PACS's ophthalmic tomography into a data folder, over DICOMweb. A later call fetches only what is new.

    The PACS is only read. Without a file, credentials come from `OCTFL_PACS_TOKEN`, or from `OCTFL_PACS_USER` and
    `OCTFL_PACS_PASSWORD`.

    Args:
        url: The root of the DICOMweb service.
        out: A new folder, or one that an earlier call filled. Only its owner can read it.
        patients: A file with one patient id on each line, or a table with a patient column. By default, everyone.
            An id that several issuers gave out is written `ID@ISSUER`.
        since: The first study date to fetch, such as `2024-03-31`.
        until: The last one.
        ca: A PEM file of the hospital's certificate authority, to trust in place of the public ones.
        user: The account's name, for a password.
        token_file: A file that holds a bearer token.
        password_file: A file that holds the password.
        timeout: The seconds for which the PACS may be silent.

    Raises:
        RunError: Something could not be fetched, or the first call found nothing. The files that came are whole.
    """
    folder = Path(out)
    days = read_days(since, until)
    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout cannot be {timeout}. Give a number of seconds above 0.")
    ids = None if patients is None else read_patients(Path(patients))
    if not is_mirror(folder):
        remedy = "Choose a new folder, or one that 'octfl data fetch' has filled"
        require_new(folder, remedy, besides=(OWN_FOLDER, READING_FILE, "labels."))
    url = base_url(url)
    session = open_session(
        url, ca=_path(ca), user=user, token_file=_path(token_file), password_file=_path(password_file)
    )
    with session, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom|dicomweb_client")  # they can quote a patient's details
        pacs = Pacs(url, session, timeout)
        log.info("Searching %s", url)
        found = _search(pacs, ids, days)
        if not found.instances and not is_mirror(folder):
            raise RunError(
                "The PACS lists no ophthalmic tomography for those patients and dates, so nothing was fetched. Check "
                "the ids with their leading zeros, the dates, and that this account may see OCT studies."
            )
        with alone_in(folder / OWN_FOLDER, "fetch.lock", f"Another fetch is filling {folder}. Wait for it to end."):
            return _update(pacs, Mirror.set_up(folder), found, days)

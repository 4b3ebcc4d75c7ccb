"""`octfl data fetch` against Orthanc. Faults come from a proxy before it."""

import re
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pydicom
import pytest
from filelock import FileLock
from pydicom import uid

import octfl
from benchmarks.support.orthanc import running_orthanc
from octfl.audit.identity import claim_state, record_source, register
from octfl.audit.withdrawn import read_withdrawn
from octfl.data.inventory.folder import take_inventory
from octfl.data.pacs import dicomweb
from octfl.data.pacs.mirror import Mirror
from tests.data.makers import save
from tests.support import dicom, fingerprint, picture

pytestmark = [pytest.mark.pacs, pytest.mark.usefixtures("unsynced")]


def volume(patient, day="20240311", **tags):
    ids = {"StudyInstanceUID": uid.generate_uid(), "SeriesInstanceUID": uid.generate_uid()}
    pixels = picture(list(f"{patient}{day}{tags}".encode()), (2, 48, 64))
    return dicom(pixels, **{"Modality": "OPT", "PatientID": patient, "StudyDate": day} | ids | tags)


def mirrored(folder):
    """The patient and date of each file. No other file may lie among them."""
    files = folder.glob("patient*/*")
    assert not list(folder.glob(".octfl-mirror/incoming/*"))
    return sorted((dataset.PatientID, dataset.StudyDate) for dataset in map(pydicom.dcmread, files))


def patients_in(folder):
    return [patient for patient, _ in mirrored(folder)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture
def three(orthanc):
    return {patient: orthanc.store(volume(patient)) for patient in ("A1", "B2", "C3")}


def test_only_tomography_comes_unchanged_and_reads_as_a_data_folder(orthanc, out, cli):
    compressed = volume("A1", ImageLaterality="R")
    compressed.compress(uid.JPEGLSLossless)
    sent = [compressed, volume("B2", ImageLaterality="L")]
    for dataset in sent:
        orthanc.store(dataset)
    orthanc.store(volume("A1", Modality="OP", SOPClassUID=uid.OphthalmicPhotography8BitImageStorage))
    orthanc.store(volume("A1", SOPClassUID=uid.OphthalmicOpticalCoherenceTomographyBscanVolumeAnalysisStorage))

    result = cli("data", "fetch", orthanc.url, "--out", out)

    assert result.status == 0
    assert "Fetched 2 new files" in result.out
    came = {dataset.PatientID: dataset for dataset in map(pydicom.dcmread, out.glob("*/*.dcm"))}
    assert [came[dataset.PatientID].PixelData for dataset in sent] == [dataset.PixelData for dataset in sent]
    assert came["A1"].file_meta.TransferSyntaxUID == uid.JPEGLSLossless
    assert octfl.check_data(out).classes == {}
    save(out / "labels.csv", "patient,eye,label\nA1,OD,CNV\nB2,OS,DME\n")
    report = octfl.check_data(out)
    assert (report.classes, report.patients, report.problems) == ({"CNV": 2, "DME": 2}, 2, [])


def test_the_folder_is_private_and_no_id_is_in_a_path(orthanc, out, tmp_path):
    ids = ["../../escaped", "/tmp/absolute", "MRN7000", "CON", "", "ANON"]
    for patient in ids:
        orthanc.store(volume(patient))
    out.mkdir(mode=0o755)

    octfl.fetch_data(orthanc.url, out=out)

    assert patients_in(out) == sorted(ids)
    assert list(tmp_path.iterdir()) == [out]
    names = [path.relative_to(out).as_posix() for path in out.glob("patient*/*")]
    assert all(re.fullmatch(r"patient\d{24}/2024-03-11_\d{24}\.dcm", name) for name in names)
    assert {path.stat().st_mode & 0o077 for path in [out, *out.glob("*"), *out.glob("patient*/*")]} == {0}


@pytest.mark.parametrize("filters_ignored", [False, True])
def test_patients_and_dates_select_exactly(orthanc, proxy, out, tmp_path, filters_ignored):
    for patient, day in [("A1", "20231231"), ("A1", "20240101"), ("A1", "20240630"), ("A1", "20240701"), ("A1", "")]:
        orthanc.store(volume(patient, day))
    for patient in ("a1", "A11", "B 2&x=ü", "B 22&x=ü"):
        orthanc.store(volume(patient, SpecificCharacterSet="ISO_IR 192"))
    if filters_ignored:
        proxy.rewrite = lambda path: re.sub(r"(PatientID|StudyDate)=[^&]*&", "", path)
    listed = save(tmp_path / "patients.txt", "A1\nB 2&x=ü\nZ9\n")

    fetched = octfl.fetch_data(proxy.url, out=out, patients=listed, since="2024-01-01", until="2024-06-30")

    assert mirrored(out) == [("A1", "20240101"), ("A1", "20240630"), ("B 2&x=ü", "20240311")]
    assert fetched.patients_without_scans == ["Z9"]
    assert len(proxy.downloads) == 3


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_a_file_comes_byte_for_byte(orthanc, out, syntax):
    sent = volume("A1")
    sent.file_meta.TransferSyntaxUID = syntax
    stored = orthanc.store(sent)
    octfl.fetch_data(orthanc.url, out=out)
    (came,) = out.glob("*/*.dcm")
    assert came.read_bytes() == orthanc.session.get(f"{orthanc.root}/instances/{stored}/file").content


def test_an_id_from_two_issuers_must_be_listed_in_full(orthanc, out, tmp_path):
    orthanc.store(volume("7", "20240101", IssuerOfPatientID="North"))
    orthanc.store(volume("7", "20240202", IssuerOfPatientID="South"))
    orthanc.store(volume("8@home", IssuerOfPatientID="North"))

    def fetch(ids):
        return octfl.fetch_data(orthanc.url, out=out, patients=save(tmp_path / "list", ids))

    with pytest.raises(octfl.InputError, match="in full: 7@NORTH, 7@SOUTH"):
        fetch("8@home\n7")
    assert not out.exists()
    assert fetch("7@North\n7@West\n8@home").patients_without_scans == ["7@West"]
    assert mirrored(out) == [("7", "20240101"), ("8@home", "20240311")]
    other = fetch("7@SOUTH")
    assert (other.new, other.gone) == (1, [])


def test_pages_are_followed_even_if_the_server_shortens_them(orthanc, proxy, out):
    for number in range(7):
        orthanc.store(volume(f"P{number}"))
    proxy.rewrite = lambda path: re.sub(r"limit=\d+", "limit=2", path)
    assert octfl.fetch_data(proxy.url, out=out).new == 7


def test_a_server_that_caps_its_searches_does_not_lose_scans_silently(tmp_path, out):
    with running_orthanc(tmp_path, LimitFindInstances=3) as capped:
        for number in range(7):
            capped.store(volume(f"P{number}", f"2024030{number + 1}"))
        assert octfl.fetch_data(capped.url, out=out).new == 7
        for number in range(7):
            capped.store(volume(f"Q{number}"))
        with pytest.raises(octfl.RunError, match="one day has more"):
            octfl.fetch_data(capped.url, out=out)


def test_a_server_that_ignores_the_offset_is_an_error(three, proxy, out):
    proxy.rewrite = lambda path: re.sub(r"offset=\d+", "offset=0", path)
    with pytest.raises(octfl.RunError, match="same page"):
        octfl.fetch_data(proxy.url, out=out)


def test_a_second_call_fetches_only_what_is_new_and_names_what_has_gone(orthanc, three, proxy, out, cli, tmp_path):
    octfl.fetch_data(orthanc.url, out=out)
    before = fingerprint(out)
    orthanc.delete(three["B2"])
    orthanc.store(volume("A1", "20250101"))

    result = cli("data", "fetch", proxy.url, "--out", out)

    assert len(proxy.downloads) == 1
    assert "Fetched 1 new file" in result.out
    assert "Gone from the PACS: 1 file" in result.out
    assert pydicom.dcmread(result.out.splitlines()[-1].strip()).PatientID == "B2"
    assert before.items() < fingerprint(out).items()
    assert octfl.fetch_data(orthanc.url, out=out, since="2025-01-01").gone == []
    assert octfl.fetch_data(orthanc.url, out=out, patients=save(tmp_path / "list", "A1")).gone == []
    assert len(octfl.fetch_data(orthanc.url, out=out, patients=save(tmp_path / "list", "B2")).gone) == 1


def test_a_scan_that_the_pacs_moves_to_another_patient_moves_in_the_mirror(orthanc, out):
    dataset = volume("WRONG")
    stored = orthanc.store(dataset)
    octfl.fetch_data(orthanc.url, out=out)
    orthanc.delete(stored)
    dataset.PatientID = "RIGHT"
    orthanc.store(dataset)

    assert octfl.fetch_data(orthanc.url, out=out).gone == []
    assert patients_in(out) == ["RIGHT"]


def test_an_empty_result_is_said_and_makes_no_folder(three, orthanc, out, cli):
    first = cli("data", "fetch", orthanc.url, "--out", out, "--since", "2030-01-01")
    assert (first.status, out.exists()) == (1, False)
    assert "lists no ophthalmic tomography" in first.err
    octfl.fetch_data(orthanc.url, out=out)
    later = cli("data", "fetch", orthanc.url, "--out", out, "--since", "2030-01-01")
    assert later.status == 0
    assert "lists no ophthalmic tomography" in later.out


def half(reply):
    return reply.body[: len(reply.body) // 2]


FAULTS = {
    "short of its length": (lambda reply: replace(reply, body=half(reply), length=len(reply.body)), "cut off"),
    "cut without a length": (lambda reply: replace(reply, body=half(reply)), "cut off"),
    "two parts": (
        lambda reply: replace(reply, body=reply.body.rstrip()[:-2] + b"\r\n" + reply.body),
        "several objects",
    ),
    "silence": (lambda reply: None, "timed out"),
    "busy": (lambda reply: replace(reply, status=503), "busy or down"),
    "error": (lambda reply: replace(reply, status=500), "HTTP 500"),
    "forbidden": (lambda reply: replace(reply, status=403), "refused access"),
    "web page": (lambda reply: replace(reply, body=b"<html>", headers={"Content-Type": "text/html"}), "not DICOMweb"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_failed_transfer_leaves_no_partial_file_and_the_next_call_completes(three, proxy, out, cli, name):
    spoil, message = FAULTS[name]
    proxy.fault = lambda path, reply: spoil(reply) if b"B2" in reply.body[:900] and "/studies/" in path else reply

    result = cli("data", "fetch", proxy.url, "--out", out, "--timeout", 1.5 if name == "silence" else 60)

    assert result.status == 1
    assert message in result.err.splitlines()[-1]
    assert patients_in(out) == ["A1", "C3"]
    proxy.fault = lambda path, reply: reply
    assert octfl.fetch_data(proxy.url, out=out).new == 1


def test_a_transfer_that_stalls_midway_is_a_time_out(orthanc, proxy, out, monkeypatch):
    monkeypatch.setattr(dicomweb, "PAUSES", ())
    orthanc.store(volume("A1"))
    proxy.stalls_after = lambda path: "/studies/" in path
    with pytest.raises(octfl.RunError, match="timed out"):
        octfl.fetch_data(proxy.url, out=out, timeout=1.5)
    assert mirrored(out) == []


@pytest.mark.parametrize("name", ["short of its length", "busy", "error"])
def test_a_passing_fault_is_retried(three, proxy, out, name):
    spoil, _ = FAULTS[name]
    proxy.fault = lambda path, reply: spoil(reply) if proxy.requests.count((path, None)) == 1 else reply
    assert octfl.fetch_data(proxy.url, out=out).new == 3


def test_a_pacs_that_goes_down_is_not_asked_for_every_file(orthanc, proxy, out):
    for number in range(30):
        orthanc.store(volume(f"P{number}"))
    proxy.fault = lambda path, reply: replace(reply, status=503) if "/studies/" in path else reply
    with pytest.raises(octfl.RunError, match="Fetched 0 of 30"):
        octfl.fetch_data(proxy.url, out=out)
    assert len(set(proxy.downloads)) < 20


def test_a_wrong_address_is_explained(orthanc, proxy, out, cli):
    assert "DICOMweb root" in cli("data", "fetch", f"{orthanc.root}/wrong", "--out", out).err
    proxy.fault = lambda path, reply: replace(reply, status=302, headers={"Location": f"{proxy.url}/sign-in"})
    assert "redirects" in cli("data", "fetch", proxy.url, "--out", out).err
    assert len(proxy.requests) == 1
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert "was refused" in cli("data", "fetch", url, "--out", out).err
    assert not out.exists()


def test_a_password_signs_in_and_is_never_shown(tmp_path, out, cli, monkeypatch):
    with running_orthanc(tmp_path, AuthenticationEnabled=True, RegisteredUsers={"oct": "right sécret"}) as locked:
        locked.session.auth = (b"oct", "right sécret".encode())
        locked.store(volume("A1"))
        command = ["data", "fetch", locked.url, "--out", out]
        monkeypatch.setenv("OCTFL_PACS_USER", "oct")
        monkeypatch.setenv("OCTFL_PACS_PASSWORD", "wrong sécret")
        refused = cli(*command)
        accepted = cli(*command, "--password-file", save(tmp_path / "password", "right sécret\r\n"))
    assert (refused.status, accepted.status) == (1, 0)
    assert "refused access (HTTP 401" in refused.err
    assert "cret" not in f"{refused}{accepted}"


def test_a_token_goes_only_over_verified_tls_and_is_never_stored(three, proxy, out, cli, tmp_path, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    ca = proxy.use_tls(tmp_path)
    monkeypatch.setenv("OCTFL_PACS_TOKEN", "secret.token")

    untrusted = cli("data", "fetch", proxy.url, "--out", out)
    assert (untrusted.status, proxy.requests) == (1, [])
    assert "--ca" in untrusted.err

    trusted = cli("data", "fetch", proxy.url, "--out", out, "--ca", ca)
    assert patients_in(out) == ["A1", "B2", "C3"]
    assert {authorization for _, authorization in proxy.requests} == {"Bearer secret.token"}
    assert "secret.token" not in f"{untrusted}{trusted}{caplog.text}"
    assert not any(b"secret.token" in path.read_bytes() for path in out.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_fetch_is_continued(three, orthanc, proxy, out, stop):
    waiting = threading.Event()
    proxy.fault = lambda path, reply: waiting.set() if b"C3" in reply.body[:900] and "/studies/" in path else reply
    command = [sys.executable, "-m", "octfl", "data", "fetch", proxy.url, "--out", out]

    def handle_interrupts():  # a shell starts its background jobs with them ignored
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=handle_interrupts) as process:
        assert waiting.wait(120)
        while process.poll() is None and len(list(out.glob("*/*.dcm"))) < 2:
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    unfinished = save(out / ".octfl-mirror/incoming/patient1_2", b"as a kill in mid-write leaves it")

    assert octfl.fetch_data(orthanc.url, out=out).present == 2
    assert not unfinished.exists()
    assert patients_in(out) == ["A1", "B2", "C3"]


def test_two_fetches_do_not_share_a_mirror(three, orthanc, out):
    octfl.fetch_data(orthanc.url, out=out)
    with FileLock(out / ".octfl-mirror/fetch.lock"), pytest.raises(octfl.InputError, match="Another fetch"):
        octfl.fetch_data(orthanc.url, out=out)


def site_on(data, state, cache):
    """Make `state` that of a site whose run has read `data`."""
    inventory = take_inventory(data, cache)
    register(state, "site-1", inventory.scans)
    claim_state(state, "site-1")
    record_source(state, inventory, cache.root)
    return state


@pytest.mark.parametrize("below", ["", "pacs"])
def test_a_withdrawal_erases_the_patient_from_the_mirror_for_good(three, orthanc, proxy, out, cache, cli, below):
    mirror = out / below
    octfl.fetch_data(orthanc.url, out=mirror)
    state = site_on(out, out.with_name("state"), cache)
    orthanc.store(volume("B2", "20240601"))
    octfl.fetch_data(orthanc.url, out=mirror)  # no run has seen this one
    save(mirror / f".octfl-mirror/incoming/{Mirror(mirror).patient_folder('B2')}_1", b"left by a killed fetch")

    result = cli("site", "withdraw", state, "--patient", "B2", "--by", "Ana")
    octfl.withdraw_patient(state, patient="D4", by="Ana", unseen=True)

    assert "Erased 2 files" in result.out
    assert patients_in(mirror) == ["A1", "C3"]
    orthanc.store(volume("B2", "20250101"))
    orthanc.store(volume("D4"))
    fetched = octfl.fetch_data(proxy.url, out=mirror)
    assert (fetched.withdrawn, fetched.gone, proxy.downloads) == (4, [], [])


def test_a_withdrawal_under_the_tables_pseudonym_reaches_the_mirror(three, orthanc, out, cache):
    octfl.fetch_data(orthanc.url, out=out)
    rows = [f"{path.relative_to(out)},S-{pydicom.dcmread(path).PatientID},CNV\n" for path in out.glob("*/*.dcm")]
    save(out / "labels.csv", "file,patient,label\n" + "".join(rows))

    octfl.withdraw_patient(site_on(out, out.with_name("state"), cache), patient="S-B2", by="Ana")

    orthanc.store(volume("B2", "20250101"))
    octfl.fetch_data(orthanc.url, out=out)
    assert patients_in(out) == ["A1", "C3"]


def test_a_withdrawal_spares_a_volume_that_only_shares_a_blank_frame(orthanc, out, cache):
    for patient in ("A1", "B2"):
        dataset = volume(patient)
        dataset.PixelData = bytes(48 * 64) + dataset.PixelData[48 * 64 :]
        orthanc.store(dataset)
    octfl.fetch_data(orthanc.url, out=out)
    octfl.withdraw_patient(site_on(out, out.with_name("state"), cache), patient="B2", by="Ana")
    assert patients_in(out) == ["A1"]


def test_a_newer_mirror_learns_of_a_withdrawal_when_the_site_reads_it(three, orthanc, out, cache):
    state = out.with_name("state")
    claim_state(state, "site-1")
    octfl.withdraw_patient(state, patient="B2", by="Ana", unseen=True)
    octfl.fetch_data(orthanc.url, out=out)

    read_withdrawn(state).leave_out(take_inventory(out, cache), cache)

    octfl.fetch_data(orthanc.url, out=out)
    assert patients_in(out) == ["A1", "C3"]

import shutil

import pytest
from PIL import Image

import octfl
from octfl.audit.identity import read_cases
from octfl.data.cache.contents import image_store
from octfl.data.cache.store import Cache
from octfl.data.readers import read_frames
from octfl.data.records import ImageKey, Preparation
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from tests.data.makers import heyex_xml
from tests.support import fingerprint, lay_out, lines, run_over_network, save_pictures

pytestmark = [pytest.mark.usefixtures("tiny_network"), pytest.mark.slow]
PATIENT = "Zebedee"


class Hospital:
    """Site a of two, with its own cache. It holds two scans of `PATIENT`."""

    def __init__(self, phantoms, root):
        self.root, self.state = root, root / "states/a"
        self.fed = lay_out(phantoms, root / "fed", {site: {"CNV": 10, "DME": 10} for site in "ab"})
        self.files = [self.fed / f"a/CNV/scan-{PATIENT}-{number}.png" for number in (1, 2)]
        for path, new in zip(sorted((phantoms / "NORMAL").iterdir()), self.files, strict=False):
            shutil.copy(path, new)

    def run(self, name, method="fedavg", **more):
        site, states = {"a": {"cache": self.root / "cache"}}, self.root / "states"
        return run_over_network(self.fed, self.root / name, method, site=site, states=states, **{"rounds": 1} | more)

    def traces(self, text=PATIENT):
        files = (path for folder in (self.state, self.root / "cache") for path in folder.rglob("*") if path.is_file())
        return [path.name for path in files if text.encode() in path.read_bytes()]


@pytest.fixture
def hospital(phantoms, tmp_path):
    return Hospital(phantoms, tmp_path)


def test_a_withdrawal_erases_the_patient_names_the_runs_and_leaves_a_log_that_verifies(hospital, cli):
    hospital.run("first")
    state, before = hospital.state, fingerprint(hospital.fed)
    images = {ImageKey(e["image"]) for e in octfl.audit_entries(state) if PATIENT in (e["file"] or "")}
    store = image_store(Cache(hospital.root / "cache"), Preparation("retina", 32))
    pixels = store.rows(sorted(images))[:][0].tobytes()
    (state / "errors.log").write_text(f"Cannot read {hospital.files[0]}\n")
    assert len(hospital.traces()) == 3

    result = cli("site", "withdraw", state, "--patient", PATIENT, "--by", "A. Tester")

    assert (result.status, "2 scans" in result.out, "first  fedavg" in result.out) == (0, True, True)
    assert (hospital.traces(), store.missing(images), fingerprint(hospital.fed)) == ([], images, before)
    assert not any(pixels in path.read_bytes() for path in (hospital.root / "cache").rglob("*") if path.is_file())
    last = lines(state / "audit.jsonl")[-1]
    assert (last["action"], last["actor"], last["actor_type"]) == ("withdraw_patient", "A. Tester", "person")
    heads = hospital.root / "first/audit-heads.jsonl"
    assert octfl.verify_audit(state, heads=heads, labels=True).entries == last["seq"]
    assert len(octfl.export_labels(state)) == len(octfl.export_labels(state, heads=heads)) == 20
    assert octfl.export_audit(state, format="fhir", files=True, out=hospital.root / "log.json") == last["seq"]

    assert hospital.run("second")["sites"]["a"]["samples"] == 20
    again = octfl.withdraw_patient(state, patient=PATIENT, by="B. Tester")
    assert (again.scans, [run.run for run in again.runs], hospital.traces()) == (2, ["first"], [])
    assert [entry["action"] for entry in lines(state / "audit.jsonl")].count("withdraw_patient") == 1


def test_the_patient_stays_out_whatever_becomes_of_the_files(hospital, phantoms):
    hospital.run("first")
    hospital.files[1].unlink()
    octfl.withdraw_patient(hospital.state, patient=PATIENT, by="A. Tester")

    hospital.files[0].rename(hospital.fed / "a/DME/scan-Someone-1.png")
    shutil.copy(sorted((phantoms / "NORMAL").iterdir())[1], hospital.fed / "a/DME/restored.png")
    shutil.copy(sorted((phantoms / "NORMAL").iterdir())[5], hospital.fed / f"a/DME/new-{PATIENT}-3.png")

    assert hospital.run("second")["sites"]["a"]["samples"] == 20
    assert (len(octfl.export_labels(hospital.state)), hospital.traces()) == (20, [])


def test_a_withdrawn_patients_unlabelled_scans_and_whole_eye_stay_out_too(hospital, phantoms):
    first, *others = map(Image.open, sorted((phantoms / "DRUSEN").iterdir())[:3])
    first.save(hospital.fed / f"a/DME/eye-{PATIENT}-3.tif", save_all=True, append_images=others)
    hospital.files[0].rename(hospital.fed / "a" / hospital.files[0].name)  # outside any class folder
    assert hospital.run("first", method="sage")["sites"]["a"]["samples"] == 25
    assert len(read_cases(hospital.state)) == 1

    assert octfl.withdraw_patient(hospital.state, patient=PATIENT, by="A. Tester").scans == 5

    assert (read_cases(hospital.state), hospital.traces()) == ({}, [])
    summary = hospital.run("second", method="sage")
    assert (summary["sites"]["a"]["samples"], summary["notes"], hospital.traces()) == (20, [], [])


def test_an_exports_list_and_localizer_are_erased_too(hospital):
    visit = hospital.fed / f"a/DME/{PATIENT}"
    save_pictures(visit, "fundus.png", "b1.png", "b2.png")
    (visit / "export.xml").write_bytes(heyex_xml(("R", "fundus.png", ["b1.png", "b2.png"]), patient=PATIENT))
    hospital.run("first")
    localizer = next(read_frames(visit / "fundus.png")).pixel_hash()

    assert octfl.withdraw_patient(hospital.state, patient=PATIENT, by="A. Tester").scans == 4

    assert hospital.traces() == hospital.traces(localizer) == []
    assert hospital.run("second")["sites"]["a"]["samples"] == 20
    assert hospital.traces() == hospital.traces(localizer) == []


def test_another_patients_volume_loses_only_the_picture_that_it_shares(hospital, phantoms):
    first, *others = map(Image.open, [hospital.files[0], *sorted((phantoms / "DRUSEN").iterdir())[:2]])
    first.save(hospital.fed / "a/DME/eye-Other-1.tif", save_all=True, append_images=others)
    hospital.run("first")

    octfl.withdraw_patient(hospital.state, patient=PATIENT, by="A. Tester")

    summary = hospital.run("second")
    assert (summary["sites"]["a"]["samples"], summary["missing"]) == (22, [])


def test_a_run_under_way_goes_on_without_the_site(hospital):
    def withdraw_in_round_two(site, message, deliver):
        if (site, decode(message, Request).round) == ("a", 2):
            octfl.withdraw_patient(hospital.state, patient=PATIENT, by="A. Tester")
        return deliver(message)

    summary = hospital.run("run", rounds=3, min_sites=1, fault=withdraw_in_round_two)

    assert [(absence["site"], absence["round"]) for absence in summary["missing"]] == [("a", 2), ("a", 3), ("a", 4)]
    assert hospital.traces() == []


def test_an_id_that_no_run_has_met_is_a_slip_unless_it_is_insisted_on(hospital, cli):
    kept = [path.rename(hospital.root / path.name) for path in hospital.files]
    hospital.run("first")
    command = ("site", "withdraw", hospital.state, "--patient", PATIENT, "--by", "A. Tester")

    refused = cli(*command)
    assert (refused.status, "--unseen" in refused.err, PATIENT in refused.err) == (2, True, False)
    assert (cli(*command[:-1], " ").status, cli(*command, "--unseen").status) == (2, 0)

    shutil.copy(kept[0], hospital.files[0])
    assert hospital.run("second")["sites"]["a"]["samples"] == 20

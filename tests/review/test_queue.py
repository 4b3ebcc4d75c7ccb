"""What the page is told: the queue, a case, pictures and the overview."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import octfl
from octfl.audit.proposal import NO_LABEL, Doubts, Proposal
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import Reading
from octfl.data.readers import read_frames
from octfl.data.records import Scan
from octfl.evaluation.wilson import wilson
from octfl.review.agreement import estimate
from tests.support import dicom


def test_edits_in_use_come_least_sure_first_and_proposals_surest_first(site, tab):
    assert tab.queue() == [1, 2, 0, 3]

    site.open("r2", "apply").propose({0: (1, 0.8), 1: (2, 0.99), 2: (0, 0.9)}, {3: (2, 0.6), 4: (0, 0.65)})
    assert tab.queue() == [0, 2, 1, 4, 3]
    assert tab.queue(run="r1") == [1, 2, 0, 3]
    assert "has no run 'r3'" in tab.post("queue", run="r3").json["error"]


def test_the_first_twentieth_of_the_list_of_doubts_is_queued_most_doubtful_first(make_site, open_tab):
    site = make_site(count=80).open()
    doubt = np.random.default_rng(0).permutation(80) / 100
    site.store.begin_round(1, None)
    given = site.store.given
    site.store.propose(Proposal(given, "A reason.", doubts=Doubts(doubt=doubt, likely=(given + 1) % 3)))
    tab = open_tab(site)

    listed = [site.scans[i].file for i in tab.queue()]
    assert tab.queue() == tab.queue(blind=True) == list(np.argsort(-doubt)[:4])
    assert listed == [suspect.file for suspect in octfl.list_suspects(site.state, run="r1")[:4]]


def test_filters(tab):
    tab.decide(1, "accept", "NORMAL")
    tab.decide(0, "keep")

    assert tab.queue() == [2, 3]
    assert tab.queue(status="decided") == [1, 0]
    assert tab.queue(status="kept") == [0]
    assert tab.queue(kind="suspect") == [3]
    assert tab.queue(status="any", pair=["CNV", "DME"]) == [0]
    assert tab.queue(pair=["CNV", "DME"]) == []


def test_pages_hold_every_scan_once_though_ranks_tie_and_the_sample_ignores_rank(make_site, open_tab):
    site = make_site(count=230).open().propose({i: ((i + 1) % 3, 0.9 if i < 115 else 0.8) for i in range(230)})
    tab, seen, page = open_tab(site), [], {"next": [-1, ""]}
    while page["next"]:
        page = tab.ask("queue", after=page["next"])
        seen += [row["scan"] for row in page["rows"]]

    assert seen == sorted(site.ids[:115]) + sorted(site.ids[115:])
    sample = tab.queue(kind="sample")
    assert len(set(sample)) == 100
    assert 25 < sum(i < 115 for i in sample) < 75  # over six standard deviations either way

    tab.decide(sample[0], "keep")
    tab.decide(sample[2], "keep")
    agreement = tab.ask("overview")["agreement"]
    assert (agreement["population"], agreement["reviewed"], agreement["agreed"]) == (230, 1, 0)


def test_a_case_has_its_patients_scans_examples_of_both_classes_and_its_history(site, tab):
    case = tab.case(0)

    def numbers(group):
        return [site.ids.index(row["scan"]) for row in group["scans"]]

    assert (case["recorded"], case["proposed"], case["label"], case["confidence"]) == ("CNV", "DME", "CNV", 0.8)
    assert numbers(case["siblings"]) == [1, 2]
    # Scan 3 is a suspect, and scan 1 is this patient's.
    assert {group["label"]: set(numbers(group)) for group in case["examples"]} == {"CNV": {6, 9}, "DME": {4, 7, 10}}
    assert [entry["action"] for entry in case["history"]] == ["propose", "import"]


def test_blind_mode_is_sent_nothing_that_gives_a_label_away(site, tab):
    case = tab.case(0, blind=True)
    sent = json.dumps([case, tab.ask("queue", blind=True), tab.ask("news", blind=True, scans=site.ids[:4])])

    assert not [word for word in (*site.classes, "png", "confidence", "reason", "propose") if word in sent]
    tab.decide(0, "relabel", "NORMAL", blind=True)
    assert tab.case(0, blind=True, by="A. Tester")["proposed"] == "DME"


def test_a_withheld_label_is_no_change_of_class(site, tab):
    site.propose({0: (NO_LABEL, 0.5), 1: (2, 0.9)})

    assert tab.decide(0, "accept").json["decided"]["label"] is None
    assert tab.queue(status="accepted", pair=["CNV", None]) == [0]
    assert tab.ask("overview")["agreement"]["population"] == 1


def test_a_picture_is_the_original_and_only_if_the_log_names_its_pixels(site, tab):
    served = Image.open(io.BytesIO(tab.picture(0).data))
    np.testing.assert_array_equal(served, Image.open(site.data / site.scans[0].file))

    site.draw(site.scans[0].file, 0, seed=1)
    assert "no longer match" in tab.picture(0).json["error"]
    assert tab.decide(0, "keep").status_code == 422
    (site.data / site.scans[1].file).write_text("not a picture")
    assert "can no longer be read" in tab.picture(1).json["error"]
    assert tab.decide(1, "exclude").status_code == 200


def test_a_frame_of_a_twelve_bit_volume_is_shown(make_site, open_tab):
    site, pixels = make_site(count=0), np.random.default_rng(0).integers(0, 4096, (3, 24, 32), dtype=np.uint16)
    dicom(pixels, bits=12).save_as(site.data / "volume.dcm", enforce_file_format=True)
    frames = enumerate(read_frames(site.data / "volume.dcm"), 1)
    site.scans = [Scan("volume.dcm", number, frame.pixel_hash(), label="CNV") for number, frame in frames]
    tab = open_tab(site.open())

    assert tab.case(2)["frame"] == 3
    np.testing.assert_allclose(Image.open(io.BytesIO(tab.picture(2).data)), pixels[2] / 4095 * 255, atol=0.51)


def test_what_the_site_crops_away_is_not_shown(make_site, open_tab, cache):
    site = make_site(count=1)
    inventory = take_inventory(site.data, cache, reading=Reading(crop={"left": 5, "top": 2}), labelled=False)
    site.scans = inventory.scans

    served = Image.open(io.BytesIO(open_tab(site.open(crop=inventory.crop)).picture(0).data))
    np.testing.assert_array_equal(served, np.array(Image.open(site.data / "scan-0.png"))[2:, 5:])


def test_an_earlier_run_finds_a_file_that_a_later_one_saw_renamed(site, tab):
    assert tab.picture(0).status_code == 200
    (site.data / site.scans[0].file).rename(site.data / "renamed.png")
    site.scans[0].file = "renamed.png"
    site.open("r2")

    assert tab.picture(0, run="r1").status_code == 200
    assert tab.case(0, run="r1")["file"] == "renamed.png"


def test_moved_scans_are_found_with_the_data_option(site, open_tab):
    moved = site.data.rename(site.data.with_name("moved"))

    with pytest.raises(octfl.InputError, match="--data"):
        open_tab(site)
    assert open_tab(site, moved).picture(0).status_code == 200


def test_agreement_stops_at_the_first_undecided_scan_and_leaves_out_the_ungradable():
    found = estimate(["accepted", "excluded", "kept", "relabelled", None, "accepted"], population=50)

    assert (found.reviewed, found.graded, found.agreed, found.interval) == (4, 3, 1, wilson(1 / 3, 3))
    assert estimate(["accepted", "kept"], population=2).interval == (0.5, 0.5)
    assert estimate([None, "accepted"], population=2).interval is None

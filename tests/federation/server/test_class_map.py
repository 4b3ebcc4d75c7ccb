import json

import numpy as np
import pytest

import octfl
from octfl.audit.proposal import NO_LABEL, Doubts, Proposal
from octfl.audit.store import LabelStore
from octfl.data.class_map import ClassMap
from octfl.data.records import Scan
from octfl.federation.server.joining import agree_on_classes
from octfl.methods.configuration import configure
from tests.audit import second_verifier as second
from tests.support import TINY, lay_out, run_over_network

MAP = {"NO": "NORMAL", "AMD": ["CNV", "DRUSEN"], "ERM": None}
KERMANY = ["CNV", "DME", "DRUSEN", "NORMAL"]


def test_every_sites_mismatches_are_listed_at_once_with_a_map_that_settles_them():
    held = {"a": KERMANY, "b": ["AMD", "DME", "NO", "ERM"], "c": ["Healthy", "DMO", "cnv"], "d": ["Drussen", "CNV"]}
    with pytest.raises(octfl.InputError) as refused:
        agree_on_classes(held, None)

    message = str(refused.value)
    for named in ("'NO' (b)", "'AMD' (b)", "'Healthy' (c)", "'DMO' (c)", "'cnv' (c)", "'Drussen' (d)"):
        assert named in message
    assert "ERM" not in message
    draft = json.loads(message[message.index("{") : message.index("}") + 1])
    assert agree_on_classes(held, None, ClassMap(draft)) == ["CNV", "DME", "DRUSEN", "ERM", "NORMAL"]


@pytest.mark.parametrize(
    "other", [["CNV", "NORMAL"], [*KERMANY, "ERM"], ["DME", "Stargardt"], ["ERM", "MH"], ["DME", "CME"], []]
)
def test_a_site_may_lack_a_class_or_add_one(other):
    assert agree_on_classes({"a": KERMANY, "b": other}, None) == sorted({*KERMANY, *other})


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ({"a": KERMANY, "b": ["CNV", "DME", "DRUSEN", "prawidłowy"]}, "'prawidłowy' .b. may be another word for 'NORM"),
        ({"a": ["NORMAL", "fluid"], "b": ["NORMAL", "Ödem"]}, "'Ödem' .b. may be another word for 'fluid'"),
        ({"a": [*KERMANY, "Drussen"]}, "'Drussen' .a. seems to mean 'DRUSEN'"),
        ({"a": [*KERMANY, "-1"], "b": KERMANY}, "'-1' .a. does not read as a class"),
        ({"a": [*KERMANY, "possible CNV"]}, "'possible CNV' .a. does not read as a class"),
    ],
)
def test_a_name_that_may_be_no_class_of_its_own_is_asked_about(held, message):
    with pytest.raises(octfl.InputError, match=message):
        agree_on_classes(held, None)
    listed = sorted({name for names in held.values() for name in names})
    assert agree_on_classes(held, listed) == listed


def test_an_unknown_name_is_a_class_where_a_site_has_it_beside_each_of_the_others():
    assert "Coats" in agree_on_classes({"a": ["CNV", "NORMAL"], "b": ["CNV", "NORMAL", "Coats"]}, None)


def test_listing_the_classes_confirms_names_that_look_alike():
    held = {"a": ["CNV", "NORMAL"], "b": ["CNV", "control"]}
    assert agree_on_classes(held, ["NORMAL", "control", "CNV"]) == ["NORMAL", "control", "CNV"]


def test_a_coarse_label_needs_each_of_its_classes():
    with pytest.raises(octfl.InputError, match=r"'AMD' \(b\) may mean 'DRUSEN', which is no class"):
        agree_on_classes({"a": ["CNV", "NORMAL"], "b": ["AMD", "NO"]}, None, ClassMap(MAP))


def test_a_map_is_read_as_people_write_it(tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("format: 2\nclass_map:\n  NO: NORMAL\n  off: no\n  1: DME\n  01: CNV\n  true: CNV\n  ERM:\n")
    with pytest.raises(octfl.InputError, match="'no' is both a class of 'off' and mapped itself"):
        configure("fedavg", config, {})

    config.write_text(config.read_text().replace("off: no", "off: NORMAL"))
    expected = {"NO": "NORMAL", "off": "NORMAL", "1": "DME", "01": "CNV", "true": "CNV", "ERM": None}
    assert configure("fedavg", config, {})[1].class_map == expected


def test_other_methods_refuse_coarse_labels_by_name(cli, tmp_path):
    result = cli(
        "simulate",
        tmp_path,
        "--out",
        tmp_path.parent / "no",
        "--method",
        "fedsir",
        "--set",
        f"class_map={json.dumps(MAP)}",
    )
    assert result.status == 2
    assert "fedsir cannot use coarse labels, and 'class_map' has 'AMD' (CNV or DRUSEN)" in result.err


def test_a_site_trains_on_classes_and_logs_its_own_words(tmp_path, unsynced):
    words = ["NO", "AMD", "AMD", "ERM", None, "DME", "AMD"]
    scans = [Scan(f"{i}.png", 1, f"{i}" * 64, label=word) for i, word in enumerate(words)]
    store = LabelStore(tmp_path, "site", run="r", method="m", policy="apply", classes=KERMANY, class_map=ClassMap(MAP))
    store.open(scans, np.arange(7) == 6, {})
    store.begin_round(0, None)

    assert store.given.tolist() == [3, NO_LABEL, NO_LABEL, NO_LABEL, NO_LABEL, 1]
    assert store.coarse.tolist() == [False, True, True, False, False, False]
    assert store.excluded.tolist() == [False, False, False, True, False, False]
    assert store.targets()[1].tolist() == [0.5, 0, 0.5, 0]
    assert store.held_back_allowed.tolist() == [[True, False, True, False]]

    labels = np.where(np.arange(6) == 2, 1, store.given)
    store.propose(Proposal(labels, "why", doubts=Doubts(np.ones(6, int), np.array([0.2, 0.3, 0.9, 0, 0, np.nan]))))
    assert store.allowed_now[1:3].tolist() == [[True, False, True, False], [False, True, False, False]]
    assert [row.label for row in octfl.list_suspects(tmp_path)] == ["AMD", "AMD", "NO"]

    assert octfl.decide(tmp_path, "0.png", "relabel", label="NORMAL", by="A", reason="seen") == "NO"
    assert octfl.decide(tmp_path, "1.png", "keep", by="A", reason="seen") == "AMD"
    store.begin_round(1, None)
    assert store.given[0] == 3
    assert store.coarse[1]
    assert store.tally()["edits"] == 1
    head = {"round_start": store.round_start.length, "length": store.head.length}
    assert second.labels_hash(second.check_chain((tmp_path / "audit.jsonl").read_bytes()), head) == store.hash
    assert [row.label for row in octfl.export_labels(tmp_path)] == ["NO", "AMD", "DME", "ERM", None, "DME", "AMD"]


@pytest.mark.slow
def test_mapped_names_train_the_same_model_as_agreed_ones(phantoms, tmp_path, tiny_network):
    counts = {"CNV": 8, "NORMAL": 8}
    federation = lay_out(phantoms, tmp_path / "fed", {"a": counts, "b": counts, "test": counts})
    octfl.simulate(federation, out=tmp_path / "agreed", method="fedavg", engine="local", rounds=1, **TINY)

    (federation / "b/NORMAL").rename(federation / "b/NO")
    (federation / "test/NORMAL").rename(federation / "test/Healthy")
    with pytest.raises(octfl.InputError, match=r"'NO' \(b\) seems to mean 'NORMAL'"):
        run_over_network(federation, tmp_path / "stopped", "fedavg", rounds=1)
    class_map = {"no": "NORMAL", "Healthy": "NORMAL"}
    summary = octfl.simulate(
        federation, out=tmp_path / "mapped", method="fedavg", engine="local", rounds=1, class_map=class_map, **TINY
    )

    assert summary["classes"] == ["CNV", "NORMAL"]
    weights = [next((tmp_path / run / "model").glob("*.safetensors")).read_bytes() for run in ("agreed", "mapped")]
    assert weights[0] == weights[1]
    assert {entry["new"] for entry in octfl.audit_entries(tmp_path / "mapped/sites/b") if entry["scan"]} == {
        "CNV",
        "NO",
    }

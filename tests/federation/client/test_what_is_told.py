"""`keep_messages`, and the class names that a site with `classes: null` tells."""

import shutil

import pytest

import octfl
from octfl.audit.store import LabelStore
from octfl.data.records import Scan
from tests.support import lay_out, lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
UNLISTED = {"all": {"classes": None, "keep_messages": True}}


@pytest.fixture
def fed(phantoms, tmp_path):
    """Site a has too few patients of DRUSEN to name it."""
    return lay_out(phantoms, tmp_path / "fed", {"a": {"CNV": 10, "DME": 10, "DRUSEN": 4}, "b": {"CNV": 10, "DME": 10}})


def kept(state):
    return [path.read_bytes() for path in sorted(state.glob("outbox/**/*.safetensors"))]


@pytest.mark.parametrize(
    ("asked", "keepers"), [({"keep_messages": True}, "ab"), ({"site": {"b": {"keep_messages": True}}}, "b")]
)
def test_a_site_keeps_exactly_the_bytes_that_it_sent_if_it_or_the_job_asks(asked, keepers, fed, tmp_path):
    seen = {"a": [], "b": []}

    def listen(site, message, deliver):
        seen[site].append(deliver(message))
        return seen[site][-1]

    run_over_network(fed, tmp_path / "run", "fedavg", rounds=1, fault=listen, **asked)

    for site, messages in seen.items():
        assert kept(tmp_path / "run/sites" / site) == (messages if site in keepers else [])
    names = [line["kept"] for line in lines(tmp_path / "run/sites/b/messages.jsonl")]
    assert [(tmp_path / "run/sites/b" / name).read_bytes() for name in names] == seen["b"]


def test_a_rare_name_never_leaves_and_its_scans_sit_out_but_stay_in_the_export(fed, tmp_path, caplog):
    (fed / "a/DRUSEN").rename(fed / "a/Smith, John")
    state = tmp_path / "run/sites/a"

    summary = run_over_network(fed, tmp_path / "run", "fedavg", rounds=1, site=UNLISTED, secure_aggregation=False)

    assert (summary["classes"], any(b"Smith" in message for message in kept(state))) == (["CNV", "DME"], False)
    assert lines(tmp_path / "run/metrics.jsonl")[0]["site_share"] == {"a": 0.5, "b": 0.5}
    assert all("leaves out 4 scans" in text for text in (caplog.text, (state / "errors.log").read_text()))
    assert [row.label for row in octfl.export_labels(state)].count("Smith, John") == 4


def test_a_rare_class_is_used_in_any_spelling_if_the_run_has_it_anyway(fed, tmp_path):
    shutil.move(fed / "a/DRUSEN", fed / "a/drusen")

    run_over_network(
        fed, tmp_path / "run", "fedavg", rounds=1, site=UNLISTED, classes="CNV, DME, DRUSEN", secure_aggregation=False
    )

    assert lines(tmp_path / "run/metrics.jsonl")[0]["site_share"]["a"] == pytest.approx(24 / 44, abs=1e-3)


def test_a_simulation_writes_its_classes_out_and_so_has_the_rare_ones(fed, tmp_path):
    settings = {"rounds": 1, "image_size": 32, "backbone": "resnet18", "threads": 1}

    summary = octfl.simulate(fed, out=tmp_path / "run", method="fedavg", engine="local", **settings)

    assert summary["classes"] == ["CNV", "DME", "DRUSEN"]


def test_a_scan_that_sits_out_is_not_taken_for_an_unlabelled_one(tmp_path):
    scans = [Scan(f"{i}.png", 1, f"{i:064x}", label=label) for i, label in enumerate(["A", "Smith", None])]
    store = LabelStore(tmp_path, "site", run="r", method="m", policy="apply", classes="AB")

    store.open(scans, [False] * 3, {})
    store.begin_round(0, None)

    assert (store.given.tolist(), store.excluded.tolist()) == ([0, -1, -1], [False, True, False])

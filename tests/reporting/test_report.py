import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octfl
from octfl.methods.baselines.fedavg import FedAvg
from octfl.reporting.charts import ticks
from octfl.reporting.lines import write_lines
from octfl.storage.files import write_json, write_yaml
from tests.support import TINY, lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
QUICK = {"weights": "none", "prepare": "paper"}


class Page(HTMLParser):
    """A report's tags and attributes, its text, and the text of each section by id."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.attributes, self._words, self._section = set(), set(), {}, None
        self.html = (run / "report.html").read_text(encoding="utf-8")
        self.feed(self.html)
        self.sections = {name: " ".join(words) for name, words in self._words.items()}
        self.text = " ".join(self.sections.values())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= dict(attrs).keys()
        if tag == "section":
            self._section = dict(attrs)["id"]

    def handle_data(self, data):
        self._words.setdefault(self._section, []).extend(data.split())


def site(verdict=None, **fields):
    return {"samples": 100, "verdict": verdict, "edits": 0} | fields


def stored(run, rounds=(), /, **fields):
    summary = {"run": "r", "method": "m", "engine": "local", "classes": ["A", "B"], "sites": {"a": site()}}
    write_json(run / "summary.json", summary | {"rounds_completed": len(rounds), "test": None} | fields, 1)
    write_lines(run / "metrics.jsonl", [{"round": n, "seconds": 1} | line for n, line in enumerate(rounds, 1)], 1)
    octfl.write_report(run)
    return Page(run)


@pytest.fixture(scope="module")
def finished(federation, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    settings = TINY | {"rounds": 2, "holdback": 0.2, "mahalanobis_head": True}
    return run, octfl.simulate(federation, out=run, method="concord", engine="local", **settings)


def test_a_run_opens_with_its_answers_and_goes_on_to_the_evidence(finished):
    run, summary = finished
    page, (noisy,) = Page(run), summary["truth"]["noisy_sites"]
    scans, detail = sum(s["samples"] for s in summary["sites"].values()), summary["test_detail"]
    for answer in (
        f"1 of 3 sites has doubtful labels: {noisy}.",
        f"{summary['sites'][noisy]['edits']} of {scans} labels were changed.",
        f"{summary['truth']['corrected']} of {summary['truth']['wrong']} wrong labels corrected",
        f"right on {summary['test']['accuracy']:.1%} of the test scans",
        f"a site's labels is {summary['worst_site']['accuracy']:.1%}, at {summary['worst_site']['site']}.",
        f"from {detail['accuracy']['low']:.1%} to {detail['accuracy']['high']:.1%}",
    ):
        assert answer in page.sections["answers"]
    assert detail["patients"] < detail["samples"] == np.sum(summary["test_confusion"])
    assert page.sections["evidence"].count("Estimated noise matrix") == 3
    assert "Labels were changed before training began" in page.sections["training"]
    assert "Aggregation weights" in page.sections["training"]
    assert f"{detail['classes']['DME']['auroc']['low']:.3f} to" in page.sections["test"]
    assert f"{summary['sites'][noisy]['score']['accuracy']:.1%}" in page.sections["site-scores"]
    assert f"{summary['closing']['measures']['personal_heads']['floor_at_25']:.1%}" in page.sections["closing"]
    assert lines(run / "audit-heads.jsonl")[-1]["hash"] in page.sections["audit"]
    assert "holdback 0.2" in page.sections["settings"]
    assert "unfinished" not in page.text


def test_the_page_needs_nothing_else_and_names_no_scan_or_patient(finished, federation):
    page = Page(finished[0])
    assert not page.tags & {"script", "img", "image", "link", "iframe"}
    assert "src" not in page.attributes
    links = set(re.findall(r'href="([^"]*)"', page.html))
    assert set() < links <= {f"#{name}" for name in page.sections}
    rows = [row.split(",") for table in federation.glob("*/labels.csv") for row in table.read_text().splitlines()[1:]]
    private = {row[0].split("/")[-1] for row in rows} | {federation.name}
    assert [text for text in private if text in page.html] == []
    assert not {row[2] for row in rows} & set(page.text.split()) - set(map(str, range(1000)))


def test_a_download_without_a_checkpoint_gives_the_same_page(finished, tmp_path, cli):
    copy = tmp_path / "JOB/workspace/run"
    shutil.copytree(finished[0], copy, ignore=shutil.ignore_patterns("*.safetensors", "sites", "report.html"))
    result = cli("report", tmp_path / "JOB")
    assert (result.status, result.out.strip()) == (0, str(copy / "report.html"))
    assert Page(copy).html == Page(finished[0]).html


def test_a_failed_run_gets_a_report_and_a_failed_report_fails_no_run(federation, tmp_path, monkeypatch):
    run = tmp_path / "run"
    for last, text in ((-1, "It had not completed a round"), (1, "after round 1 of 2")):

        def lose(name, message, deliver, last=last):
            done = len(lines(run / "metrics.jsonl"))
            return None if done >= last else deliver(message)

        with pytest.raises(octfl.RunError):
            run_over_network(federation, run, "fedavg", fault=lose, rounds=2, **QUICK)
        assert text in Page(run).text
        assert not (run / "summary.json").exists()

    (run / "report.html").unlink()
    (run / "report.html").mkdir()
    odd = {"spread": float("nan"), "sizes": np.arange(3)}
    monkeypatch.setattr(FedAvg, "close", lambda self, state: self.federation.measures.update(odd))
    assert run_over_network(federation, run, "fedavg", rounds=2, **QUICK)["rounds_completed"] == 2
    assert "report could not be written" in (run / "run.log").read_text()
    (run / "report.html").rmdir()
    octfl.write_report(run)
    assert "Spread – Sizes 0, 1, 2" in Page(run).sections["closing"]
    assert not (run / "progress.json").exists()


HELD_BACK = {"accuracy": 0.75, "macro_f1": 0.7, "samples": 40}


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({}, "No site was judged."),
        ({}, "Its accuracy was not measured."),
        ({"rounds_planned": 0}, "No model was trained."),
        ({"sites": {"a": site("clean")}}, "No site's labels look doubtful."),
        ({"sites": {"a": site("undetermined")}}, "The run could not tell."),
        ({"sites": {"a": site("undetermined"), "b": site("clean")}}, "only 1 of 2 sites could be judged"),
        ({"sites": {"a": site("noisy", evidence={"split_score": 1})}}, "even when every label is right"),
        ({"sites": {"a": site("noisy", proposals=7)}}, "No label was changed. Waiting for a person's decision: 7"),
        ({"sites": dict.fromkeys("abcde", site("noisy"))}, "doubtful labels. They are a, b, c, d and e."),
        ({"sites": {"a": site(edits=1)}}, "1 of 100 labels was changed."),
        ({"held_back": {"unflagged": HELD_BACK, "flagged": None}}, "agrees with 75.0% of the labels of scans"),
        (
            {"held_back": {"unflagged": None, "flagged": HELD_BACK}},
            "40 scans kept out of training at sites whose labels are in",
        ),
    ],
)
def test_the_answers_claim_only_what_the_run_knows(tmp_path, fields, answer):
    assert answer in stored(tmp_path, **fields).sections["answers"]


def scored(accuracy, basis="training", verdict=None, withheld=0):
    return site(
        verdict, score={"basis": basis, "accuracy": accuracy, "samples": 16, "withheld": withheld, "confusion": []}
    )


@pytest.mark.parametrize(
    ("sites", "answer"),
    [
        (
            {"a": scored(0.9), "b": scored(0.206)},
            "was not measured. Its lowest agreement with a site's labels is 20.6%, at b.",
        ),
        ({"a": scored(1), "b": scored(1)}, "100.0% of the labels at every site. The score at a is agreement with its"),
        ({"a": scored(1)}, "that the model was trained on, so it is optimistic."),
        ({"a": scored(1), "old": site()}, "There is no score from old, where it may be lower."),
        ({"a": scored(0.5, "left_out")}, "16 scans, each judged by a model that had not seen its patient."),
        ({"a": scored(0.5, "held_back", withheld=4)}, "the 4 scans that a withheld, its score is 40.0% to 60.0%."),
        ({"a": scored(0.5, "held_back", withheld=4), "b": scored(0.45)}, "a withheld, its score is 40.0% to 60.0%."),
        ({"a": scored(0.5, "held_back"), "b": scored(1)}, "At b the score is on training scans"),
        ({"a": scored(0.5, verdict="noisy"), "b": scored(0.6)}, "not in doubt, the lowest is b, with 60.0%."),
        ({"a": scored(1), "old": site(held_back=HELD_BACK)}, "at old leaves out any class with too few scans"),
    ],
)
def test_the_lowest_site_is_named_with_what_its_score_rests_on(tmp_path, sites, answer):
    page = stored(tmp_path, sites=sites)
    assert answer in page.sections["answers"]
    assert ("is optimistic:" in page.sections["site-scores"]) == any(
        "training" in str(found) for found in sites.values()
    )


def test_relabelling_absences_and_a_methods_own_measures_are_shown(tmp_path):
    rounds = [{"loss": 1, "edits": {"a": n}, "withheld": {"a": 3}, "pull": float("nan")} for n in (0, 4, 4, 4, 2)]
    rounds[2] |= {"relabelled": ["a"], "confidence": {"a": {"A": 0.25}}}
    missing = [{"round": n, "site": "a", "reason": "it was late"} for n in (0, 1, 2, 4, 6)]
    page = stored(tmp_path, rounds, missing=missing)
    for text in ("their labels withheld, in rounds 2–3, 5.", "Labels withheld", "Confidence A a 0.25"):
        assert text in page.sections["training"]
    assert "a before training; rounds 1–2, 4; closing it was late" in page.sections["missed"]
    assert "up to 4 labels at a time, and restored them all" in page.sections["answers"]
    assert "a missed part of the run" in page.text


@pytest.mark.parametrize(
    ("privacy", "words"),
    [
        (None, ["saw each site's own weights", "could still reveal"]),
        (
            {"secure_aggregation": True, "epsilon": None, "delta": None},
            ["only sums over the sites", "could still reveal"],
        ),
        (
            {"secure_aggregation": False, "epsilon": 3, "delta": 1e-5},
            ["saw each site's own weights", "limit is ε = 3;"],
        ),
    ],
)
def test_the_top_says_what_was_shared(tmp_path, privacy, words):
    top = stored(tmp_path, privacy=privacy).sections["answers"]
    assert [text for text in words if text not in top] == []


def test_users_text_stays_text(tmp_path):
    name = '"><script>x</script>{{7*7}}'
    evidence = {"recorded_as": {name: {name: 2, "B": 9}}, "noise_rate": 0.5, "mean_similarity": 1, "max_similarity": 1}
    write_yaml(tmp_path / "config.yaml", {name: name}, 1)
    page = stored(
        tmp_path,
        [{"site_share": {name: 1}, name: {name: 1}}],
        run=name,
        method=name,
        classes=[name, "B"],
        sites={name: site("noisy", reason=name, evidence=evidence | {name: name}), "\udcff\u202e": site("clean")},
        test=HELD_BACK,
        test_confusion=[[1, 2], [3, 4]],
        notes=[name],
    )
    assert "script" not in page.tags
    assert f"most often B recorded as {name}." in page.sections["answers"]
    assert r"\udcff\u202e" in page.sections["sites"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("summary.json", None, "has no summary.json"),
        ("summary.json", "{", "not valid JSON"),
        ("summary.json", {"format": 99}, "format version 99"),
        ("summary.json", {"sites": {"a": {}}}, "damaged at sites.a.samples"),
        ("summary.json", {"test_confusion": [[1]]}, "damaged at its tables"),
        ("metrics.jsonl", '{"round": 1, "sec', "metrics.jsonl, line 1"),
    ],
)
def test_a_damaged_run_is_named_and_keeps_its_report(tmp_path, cli, file, content, message):
    before, path = stored(tmp_path).html, tmp_path / file
    if content is None:
        path.unlink()
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(json.loads(path.read_text()) | content))
    result = cli("report", tmp_path)
    assert (result.status, message in result.err, Page(tmp_path).html) == (2, True, before), result.err


@given(st.lists(st.floats(-1e9, 1e9).map(lambda x: round(x, 9)), min_size=1), st.booleans())
def test_an_axis_spans_its_values_with_a_few_ticks(values, whole):
    found = ticks(values, whole=whole)
    slack = (found[1] - found[0]) * 1e-6
    assert 2 <= len(found) <= 7
    assert found[0] - slack <= min(values) <= max(values) <= found[-1] + slack

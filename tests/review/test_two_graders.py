"""Two graders and an adjudicator, and Cohen's κ."""

import csv
import json

import pytest

import octfl
from octfl.evaluation.wilson import Z, wilson
from octfl.review.agreement import cohen_kappa
from tests.audit import second_verifier as second
from tests.audit.history import head_of

FILES = ("grades.csv", "kappa.csv")


@pytest.fixture
def people(site, tab):
    site.hire(2, Ann="grader", Ben="grader", Cy="grader", Judy="adjudicator")
    return [tab.signed_in(name) for name in ("Ann", "Ben", "Cy", "Judy")]


def grade(person, i, label):
    response = person.decide(i, "relabel" if label else "exclude", label)
    assert response.status_code == 200, response.text
    return response.json


def labels(site):
    return [row.label for row in octfl.export_labels(site.state)[:4]]


def all_that_is_sent(person):
    cases = [person.case(i) for i in range(4)]
    lists = [person.ask("queue", status="any"), person.ask("queue", search="p0"), person.ask("overview")]
    return json.dumps([cases, lists, person.ask("news", scans=person.site.ids[:4])])


def test_agreement_settles_a_label_and_disagreement_goes_to_the_adjudicator(site, people):
    ann, ben, cy, judy = people
    for i, label in enumerate(["DME", "DME", "CNV", None]):
        grade(ann, i, label)
    assert (labels(site), ann.queue(), ben.queue()) == (["CNV", "DME", "NORMAL", "CNV"], [], [1, 2, 0, 3])
    assert (judy.queue(), "must grade this first" in judy.decide(0, "keep").json["error"]) == ([], True)

    for i, label in enumerate(["DME", "DME", "DME", None]):
        grade(ben, i, label)
    assert (labels(site), cy.queue(), judy.queue()) == (["DME", "DME", "NORMAL", None], [], [2])
    assert "needs no grade from you" in cy.decide(2, "exclude").json["error"]
    assert [(given["actor"], given["new"]) for given in judy.case(2)["grades"]] == [("Ann", "CNV"), ("Ben", "DME")]

    judy.decide(2, "accept", "CNV")
    assert (labels(site), judy.queue()) == (["DME", "DME", "CNV", None], [])
    settled = [(entry["actor"], entry["action"]) for entry in site.decisions() if entry["action"] != "grade"]
    assert settled == [*(("Ann and Ben", action) for action in ("relabel", "keep", "exclude")), ("Judy", "accept")]

    site.propose({})
    assert list(site.store.current[:4]) == [1, 1, 0, -1]
    head, entries = head_of(site.store, 2), second.check_chain((site.state / "audit.jsonl").read_bytes())
    assert second.labels_hash(entries, head) == head["labels"]


def test_a_grader_is_sent_nothing_of_the_others_grade_or_of_whether_they_agreed(site, people):
    ann, ben, *_ = people
    before = all_that_is_sent(ben)
    for i in (0, 1):
        grade(ann, i, "DME")
    assert all_that_is_sent(ben) == before
    counts = ben.ask("overview")
    assert {name for sort in counts["tally"] + counts["sample"] for name in sort} == {"status", "count"}

    graded = all_that_is_sent(ann)
    answers = [grade(ben, 0, "DME")["decided"], grade(ben, 1, "CNV")["decided"]]
    assert all_that_is_sent(ann) == graded
    assert [(answer["status"], answer["hidden"]) for answer in answers] == [("decided", True)] * 2
    assert ben.post("queue", status="accepted").status_code == 422
    assert ben.post(f"scans/{site.ids[0]}/heatmap").status_code == 422
    assert all(entry["detail"]["blind"] for entry in site.decisions())


def test_only_the_adjudicator_is_told_which_disputed_scan_holds_up_the_sample(site, people):
    ann, ben, _, judy = people
    disputed, agreed, _ = ann.queue(kind="sample")
    for person, i, label in (
        (ann, disputed, "CNV"),
        (ben, disputed, "DME"),
        (ann, agreed, "CNV"),
        (ben, agreed, "CNV"),
    ):
        grade(person, i, label)

    assert ann.ask("overview")["agreement"] is None
    assert judy.ask("overview")["agreement"]["gap"]["scan"] == site.ids[disputed]


def test_a_graders_search_tells_nothing_of_paths_which_can_hold_the_class(site, people):
    ann, *_, judy = people
    assert (sorted(ann.queue(search="p1")), ann.queue(search="Scan-4.png")) == ([3, 4, 5], [4])
    assert (ann.queue(search="scan-"), len(judy.queue(search="scan-"))) == ([], 12)
    assert ".png" not in json.dumps(ann.ask("queue", search="p1"))
    grade(ann, 3, "DME")
    assert site.decisions()[0]["detail"]["blind"]


def test_a_grade_can_be_taken_back_with_what_it_settled_but_an_adjudication_stands(site, people):
    ann, ben, _, judy = people
    grade(ann, 0, "DME")
    assert "Undo your grade" in ann.decide(0, "relabel", "DME").json["error"]
    assert ben.decide(0, "undo").status_code == 422
    grade(ben, 0, "DME")
    assert judy.decide(0, "undo").status_code == 422

    assert ann.decide(0, "undo").status_code == 200
    assert (labels(site)[0], 0 in ann.queue(), 0 in ben.queue()) == ("CNV", True, False)
    grade(ann, 0, "DME")
    judy.decide(0, "relabel", "NORMAL")
    judy.decide(0, "undo")
    assert (judy.case(0)["decision"]["actor"], labels(site)[0]) == ("Ben and Ann", "DME")
    judy.decide(0, "relabel", "NORMAL")
    assert (ann.decide(0, "undo").status_code, labels(site)[0]) == (200, "NORMAL")


def test_a_grade_of_an_unquestioned_case_joins_the_other_graders_queue(make_site, open_tab):
    site = make_site(count=3)
    slices = site.add_case("eye", "NORMAL")
    tab = open_tab(site.open().hire(2, Ann="grader", Ben="grader", Judy="adjudicator"))
    ann, ben = tab.signed_in("Ann"), tab.signed_in("Ben")

    grade(ann, *ann.queue(search="eye"), "CNV")
    assert ben.queue() == slices[:1]
    grade(ben, slices[0], "CNV")
    assert [row.label for row in octfl.export_labels(site.state) if row.file.startswith("eye")] == ["CNV"] * 5


def test_the_overview_gives_kappa_between_the_graders_and_against_the_method(people):
    ann, ben, _, judy = people  # the method says DME, NORMAL, CNV and NORMAL
    for i, (first, other) in enumerate([("DME", "DME"), ("NORMAL", "NORMAL"), ("CNV", "DME"), (None, "NORMAL")]):
        for person, label in [(ann, first), (ben, other)][:: 1 if i % 2 else -1]:
            grade(person, i, label)

    found = {
        (k["against"], *k["graders"]): (k["agreed"], k["count"], k["value"]) for k in judy.ask("overview")["kappas"]
    }
    assert found == {
        ("graders", "Ann", "Ben"): (2, 4, pytest.approx((1 / 2 - 1 / 4) / (1 - 1 / 4))),
        ("method", "Ann"): (3, 3, 1),
        ("method", "Ben"): (3, 4, pytest.approx((3 / 4 - 3 / 8) / (1 - 3 / 8))),
        ("method",): (2, 2, 1),
    }


def test_the_export_has_each_grade_the_adjudication_and_kappa(site, people, cli, tmp_path):
    ann, ben, _, judy = people
    for i, (first, other) in enumerate([("DME", "DME"), ("NORMAL", "NORMAL"), ("CNV", "DME")]):
        grade(ann, i, first)
        grade(ben, i, other)
    judy.decide(2, "other")
    ann.decide(2, "undo")
    grade(ann, 2, "DME")

    assert cli("reviewers", "export", site.state, "--out", tmp_path / "out").status == 0

    grades, kappas = (list(csv.DictReader((tmp_path / "out" / name).read_text().splitlines())) for name in FILES)
    columns = ("file", "first_grade_1", "grade_1", "grade_2", "decision", "decided_by", "settled_by")
    assert [[row[name] for name in columns] for row in grades] == [
        ["scan-0.png", "DME", "DME", "DME", "DME", "Ann and Ben", "agreement"],
        ["scan-1.png", "NORMAL", "NORMAL", "NORMAL", "NORMAL", "Ann and Ben", "agreement"],
        ["scan-2.png", "CNV", "DME", "DME", "(other pathology)", "Judy", "adjudication"],
    ]
    # They agreed on 2 of 3, and chance gives 1/3: κ = (2/3 - 1/3) / (1 - 1/3).
    assert list(kappas[0].values())[:6] == ["all", "Ann", "Ben", "3", "2", "0.5"]
    assert "already exists" in cli("reviewers", "export", site.state, "--out", tmp_path / "out").err
    assert ann.post("export").status_code == 422


def test_kappa_and_its_interval_on_worked_values():
    # Equal margins of 1/2 and 80% agreed: κ = 0.6, and its variance is 0.8 · 0.2 / (100 · 0.5²) = 0.08².
    found = cohen_kappa({("a", "a"): 40, ("a", "b"): 10, ("b", "a"): 10, ("b", "b"): 40})
    assert (found.value, *found.interval) == pytest.approx((0.6, 0.6 - 0.08 * Z, 0.6 + 0.08 * Z))

    table = [[106, 10, 4], [22, 28, 10], [2, 12, 6]]
    found = cohen_kappa({(i, j): count for i, row in enumerate(table) for j, count in enumerate(row)})
    assert (found.value, ((found.interval[1] - found.value) / Z) ** 2) == pytest.approx((3 / 7, 0.002885), abs=1e-6)

    perfect = cohen_kappa({("a", "a"): 5, ("b", "b"): 5})
    assert (perfect.value, *perfect.interval) == pytest.approx((1, 2 * wilson(1, 10)[0] - 1, 1))
    assert cohen_kappa({("a", "a"): 9}).value is None
    assert cohen_kappa({("a", "a"): 9, ("a", "b"): 1}).interval is None

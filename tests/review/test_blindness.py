"""Whatever a blind person does, the replies are the same for any recorded label, proposal and other person's answer.

Each test plays one random script at two sites that differ in only those, and compares all that the person is sent.
"""

import json
import shutil
from dataclasses import replace
from random import Random

import pytest

import octfl
from tests.review.conftest import Site

pytestmark = pytest.mark.usefixtures("unsynced")
CLASSES = ("CNV", "DME", "NORMAL")
VOLUME = [4, 5, 6]
QUESTIONED = [0, 1, 2, 4]
HELD_BACK = 7
ITEMS = [*QUESTIONED, 3, HELD_BACK]


class World:
    """A site whose `secrets` choose all that must stay hidden. The scans in `known` are alike in every world."""

    def __init__(self, folder, secrets, key_from, known):
        self.secrets, self.known = secrets, known
        self.site = site = Site(folder, count=0)
        volume_label = self.secret_class(VOLUME[0])
        for i in range(8):
            label = volume_label if i in VOLUME else self.secret_class(i)
            scan = site.draw(f"{label}/{label}-{i}.png", i)
            volume = {"volume": "eye", "inherited": "volume", "position": i} if i in VOLUME else {}
            site.scans.append(replace(scan, label=label, uid=str(i), patient=f"p{i // 4}-{i // 7}", **volume))
        if key_from:  # so that the scans have the same ids
            site.state.mkdir()
            shutil.copy(key_from.site.state / "site.json", site.state)
        self.run("r1")

    def secret_class(self, i, besides=None):
        others = [name for name in CLASSES if name != besides]
        return others[0] if i in self.known else self.secrets.choice(others)

    def run(self, name):
        """The method questions the same items in every world, but of those graded twice only the unsettled ones."""
        site = self.site.open(name, held_back=[HELD_BACK])
        graders = {(entry["scan"], entry["actor"]) for entry in site.decisions() if entry["action"] == "grade"}
        site.store.begin_round(1, None)
        site.round = 1
        changes = {}
        for i in QUESTIONED:
            if site.store.decided[i] and sum(scan == site.ids[i] for scan, _ in graders) > 1:
                continue
            proposed = CLASSES.index(self.secret_class(i, besides=CLASSES[site.store.given[i]]))
            changes |= dict.fromkeys(VOLUME if i in VOLUME else [i], (proposed, 0.9 - i / 100))
        site.propose(changes, drivers=dict.fromkeys(VOLUME, self.secrets.choice(VOLUME)))


def worlds(tmp_path, seed, known=()):
    first = World(tmp_path / "a", Random(f"a{seed}"), None, known)
    return first, World(tmp_path / "b", Random(f"b{seed}"), first, known)


def reply(response, known=None):
    """A reply, less what differs between any two logs: times, and the hash that is the version of a `known` scan."""

    def timeless(part):
        left_out = ("time", "version") if known and part.get("scan") == known else ("time",)
        return {name: value for name, value in part.items() if name not in left_out}

    return response.status_code, json.loads(response.text, object_hook=timeless)


def look_around(tab, script, known=None, **who):
    """Make every kind of request that reads."""
    site = tab.site
    i = script.choice(ITEMS)
    folder, prefix = script.choice(CLASSES), script.choice(CLASSES)
    searches = [f"{folder}/{prefix}-{i}.png", script.choice([folder, f"{folder}/", f"-{i}.png", "p0-0", "p1-0"])]
    requests = [
        ("overview", {}),
        ("export", {}),
        ("news", {"scans": site.ids}),
        (f"scans/{site.ids[i]}", {}),
        (f"scans/{site.ids[i]}/heatmap", {}),
        ("queue", {"status": script.choice(["accepted", "kept"])}),
        ("queue", {"pair": [folder, prefix], "status": "any"}),
        ("queue", {"kind": script.choice(["edit", "propose", "suspect", "referred"])}),
        ("queue", {"status": script.choice(["open", "any"]), "kind": "held_back"}),
        *(("queue", {"search": text}) for text in searches),
        *(("queue", {"status": status, "kind": kind}) for status in ("open", "decided") for kind in ("any", "sample")),
    ]
    return [(path, body, reply(tab.post(path, **body, **who), known)) for path, body in requests]


@pytest.mark.parametrize("seed", range(3))
def test_one_of_two_graders_is_sent_the_same_in_any_world(seed, tmp_path, open_tab):
    def play(world):
        script = Random(seed)
        tab = open_tab(world.site.hire(2, Ann="grader", Ben="grader", Judy="adjudicator"))
        ann, ben, judy = map(tab.signed_in, ("Ann", "Ben", "Judy"))
        for step in range(16):
            i = script.choice(ITEMS[:4] if step < 8 else ITEMS)
            if script.random() < 0.7:
                ben.decide(
                    i, *world.secrets.choice([("relabel", name) for name in CLASSES] * 2 + [("ask",), ("other",)])
                )
            choice = script.choice([("relabel", name) for name in CLASSES] + [("undo",)] * (step // 4) + [("keep",)])
            yield reply(ann.decide(i, *choice))
            adjudicates = step % 2 and step > 5 * seed  # so that some disputes are still open at the second run
            for disputed in judy.queue() if adjudicates else []:
                judy.decide(disputed, "relabel", world.secret_class(disputed))
            if step == 8:
                world.run("r2")
            if step % 2:
                yield from look_around(ann, script)

    for one, other in zip(*map(play, worlds(tmp_path, seed)), strict=True):
        assert one == other


@pytest.mark.parametrize("seed", range(2))
def test_a_person_in_blind_mode_is_sent_the_same_for_all_that_she_has_not_decided(seed, tmp_path, open_tab):
    def play(world):
        script = Random(seed)
        tab = open_tab(world.site)
        for _ in range(8):
            theirs = script.choice(ITEMS[1:])
            tab.decide(theirs, "relabel", world.secret_class(theirs), by="Ben")
            i, choice = script.choice([(0, ("relabel", "DME")), (script.choice(ITEMS), ("ask",)), (theirs, ("undo",))])
            yield reply(tab.decide(i, *choice, by="Ann", blind=True), world.site.ids[0])
            yield from look_around(tab, script, world.site.ids[0], by="Ann", blind=True)

    first, second = worlds(tmp_path, seed, known=[0])
    for one, other in zip(play(first), play(second), strict=True):
        assert one == other
    assert octfl.export_labels(first.site.state) != octfl.export_labels(second.site.state)


@pytest.mark.parametrize("name", ["img{}7.png", "{}_7.png", "{}-or-dme-7.png", "{}-1111111111.png"])
def test_a_blind_search_finds_a_file_whichever_class_and_folder_are_typed(name, make_site, open_tab):
    site = make_site(count=2, classes=("wet AMD", "DME", "NO", "1"))
    site.scans.append(replace(site.draw(f"wet/{name.format('wet_amd')}", 2), label="wet AMD", patient="dme-4"))
    tab = open_tab(site.open().propose({}))

    for text in (name.format("wet_amd"), f"wet/{name.format('DME')}", f"dry\\{name.format('wetAMD')}", "no-4"):
        assert tab.queue(search=text, blind=True) == [2]
    assert tab.queue(search=name.format("other"), blind=True) == tab.queue(search="wet/", blind=True) == []
    assert [tab.ask("overview", blind=blind)["id_starts"] for blind in (False, True)] == [["dm", "p0"], ["p0"]]

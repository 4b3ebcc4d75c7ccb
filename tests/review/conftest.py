import logging
import subprocess
import sys
import threading
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from werkzeug.security import generate_password_hash
from werkzeug.serving import make_server

import octfl
from octfl.audit.held_back import Sides, write_sides
from octfl.audit.identity import read_index, record_source, register
from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.audit.store import LabelStore
from octfl.data.class_map import ClassMap
from octfl.data.readers import read_frames
from octfl.data.records import Inventory, Scan
from octfl.review.routes import create_app
from octfl.review.service import ReviewService
from octfl.storage.files import write_json

PASSWORD = "a test's password"


@cache
def _password_hash():
    return generate_password_hash(PASSWORD, "scrypt:1024:8:1")


class Site:
    """A state folder over real files. Scan `i` has class `i % 3`, and three scans in a row share a patient."""

    def __init__(self, folder, classes=("CNV", "DME", "NORMAL"), count=12, name="scan"):
        self.state, self.data, self.classes, self.scans = folder / "state", folder / "data", classes, []
        self.data.mkdir(parents=True)
        for i in range(count):
            self.scans.append(self.draw(f"{name}-{i}.png", i))

    def draw(self, file, i, seed=0):
        pixels = np.random.default_rng([i, seed]).integers(0, 256, (24, 32), dtype=np.uint8)
        (self.data / file).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(self.data / file)
        image = next(read_frames(self.data / file)).pixel_hash()
        return Scan(file, 1, image, patient=f"p{i // 3}", label=self.classes[i % 3])

    def add_case(self, name, label, slices=5):
        """Add a volume of pictures with one label, stored in the reverse of its slice order. Gives their numbers."""
        (self.data / name).mkdir()
        first = len(self.scans)
        for i in range(first, first + slices):
            scan = self.draw(f"{name}/{i}.png", i)
            self.scans.append(replace(scan, patient=name, label=label, volume=name, inherited="volume", position=-i))
        return list(range(first, first + slices))[::-1]

    def hire(self, graders=1, **roles):
        """Give these people accounts. Hashing is slow on purpose, so they share one hash."""
        accounts = [{"name": name, "role": role, "password": _password_hash()} for name, role in roles.items()]
        write_json(self.state / "reviewers.json", {"accounts": accounts}, 1)
        octfl.required_graders(self.state, graders)
        return self

    def open(self, run="r1", policy="review", crop=None, held_back=(), class_map=None):
        """Open a run. Scans that are `held_back` must be the last, so that the others keep their numbers."""
        about = {"run": run, "method": "m", "policy": policy, "classes": self.classes}
        self.store = LabelStore(self.state, "site", class_map=ClassMap(class_map), **about)
        ids = register(self.state, "site", self.scans)
        write_sides(self.state, run, Sides(scans={ids[i] for i in held_back}))
        self.store.open(self.scans, np.isin(range(len(self.scans)), held_back), {})
        record_source(self.state, Inventory(self.data, crop=crop))
        by_file = {file: scan for scan, (file, *_) in read_index(self.state).items()}
        self.ids, self.round = [by_file[scan.file] for scan in self.scans], 0
        return self

    def propose(self, changes, suspects=(), reason="It looks like another class.", drivers=None, **scores):
        """Play a round. `changes` and `suspects` map a scan's number to a class's number and a confidence.

        `drivers` maps a slice's number to that of the slice that drove its case's finding.
        """
        self.round += 1
        self.store.begin_round(self.round, None)
        labels = self.store.given.copy()
        doubted, confidence = np.full(len(labels), NO_LABEL), np.ones(len(labels))
        for array, marks in ((labels, changes), (doubted, dict(suspects))):
            for i, mark in marks.items():
                array[i], confidence[i] = mark
        driving = drivers and np.array([drivers.get(i, i) for i in range(len(labels))])
        self.store.propose(
            Proposal(labels, reason, {"confidence": confidence, **scores}, None, doubted, drivers=driving)
        )
        return self

    def decisions(self):
        """People's entries about scans."""
        return [entry for entry in octfl.audit_entries(self.state) if entry["actor_type"] == "person" and entry["scan"]]

    def made(self):
        return [(entry["actor"], entry["action"], self.ids.index(entry["scan"])) for entry in self.decisions()]

    def labels(self, numbers):
        found = {row.file: row.label for row in octfl.export_labels(self.state)}
        return [found[self.scans[i].file] for i in numbers]


class Tab:
    """Makes the page's requests, with scans given by number."""

    def __init__(self, site, service):
        self.site, self.service, self.name = site, service, None
        self.client = create_app(service, "token").test_client()

    def signed_in(self, name):
        """Another browser at the same server."""
        other = copy(self)
        other.client, other.name = self.client.application.test_client(), name
        assert other.ask("sign-in", name=name, password=PASSWORD)["name"] == name
        return other

    def post(self, path, **body):
        while (response := self.client.post(f"/token/{path}", json=body)).status_code == 503:
            pass
        return response

    def ask(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json

    def queue(self, **body):
        return [self.site.ids.index(row["scan"]) for row in self.ask("queue", **body)["rows"]]

    def case(self, i, **body):
        return self.ask(f"scans/{self.site.ids[i]}", **body)

    def picture(self, i, run="r1"):
        self.ask("overview", run=run)
        return self.client.get(f"/token/scans/{self.site.ids[i]}/picture?run={run}")

    def decide(self, i, decision, label=None, **body):
        body = {"by": self.name or "A. Tester", "reason": "a test"} | body
        if "version" not in body:
            looking = {name: body[name] for name in ("by", "tab", "blind", "run") if name in body}
            body["version"] = self.case(i, **looking)["version"]
        return self.post(f"scans/{self.site.ids[i]}/decision", decision=decision, label=label, **body)


@pytest.fixture
def make_site(tmp_path):
    return lambda **options: Site(tmp_path / "site", **options)


@pytest.fixture
def site(make_site):
    """Under review: scans 0, 1 and 2 have proposals, and scan 3 is a suspect."""
    return make_site().open().propose({0: (1, 0.8), 1: (2, 0.99), 2: (0, 0.9)}, {3: (2, 0.6)})


@pytest.fixture
def open_tab():
    with ExitStack() as stack:

        def opened(site, data=None, model=None):
            tab = Tab(site, ReviewService(site.state, data, model))
            stack.callback(tab.service.close)
            return tab

        yield opened


@pytest.fixture
def tab(site, open_tab):
    return open_tab(site)


@pytest.fixture
def serve(caplog):
    """Serves the page from a thread on a free port, which is quicker than the command. Gives its `address`."""
    caplog.set_level(logging.WARNING, "werkzeug")
    with ExitStack() as stack:

        def start(state):
            service = ReviewService(state, None)
            stack.callback(service.close)
            server = make_server("127.0.0.1", 0, create_app(service, "token"), threaded=True)
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            stack.callback(server.shutdown)
            return SimpleNamespace(address=f"http://127.0.0.1:{server.port}/?token=token")

        yield start


@pytest.fixture
def command():
    """Runs the real command on a free port, and gives the process, with its `address`."""
    servers = []

    def start(state, *options):
        command = [sys.executable, "-m", "octfl", "review", state, "--port", "0", *options]
        servers.append(server := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        server.address = server.stdout.readline().strip()
        assert server.address.startswith("http://127.0.0.1:")
        return server

    yield start
    for server in servers:
        with server:
            server.terminate()


@pytest.fixture
def visit(browser):
    """Opens the page and gives a name, or signs in. A script error or a request elsewhere fails the test.

    With `blind` None, the page's own default stands.
    """
    from tests.review.driving import give_name

    faults = []
    with ExitStack() as stack:

        def opened(server, name="A. Tester", blind=False, width=1280):
            page = stack.enter_context(browser.new_context(viewport={"width": width, "height": 720})).new_page()
            origin = server.address.partition("/?")[0]
            page.on("pageerror", faults.append)
            page.on("request", lambda request: origin in request.url or faults.append(request.url))
            page.goto(server.address)
            give_name(page, name, blind=blind)
            return page

        yield opened
    assert not faults

import signal
import subprocess
import sys
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image
from werkzeug.security import generate_password_hash

import octfl
from octfl.audit.identity import read_index, record_source
from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.audit.store import LabelStore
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

    def open(self, run="r1", policy="review", crop=None):
        self.store = LabelStore(self.state, "site", run=run, method="m", policy=policy, classes=self.classes)
        self.store.open(self.scans, np.zeros(len(self.scans), bool), {})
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
        labels, doubted, confidence = self.store.given.copy(), np.full(len(self.ids), NO_LABEL), np.ones(len(self.ids))
        for array, marks in ((labels, changes), (doubted, dict(suspects))):
            for i, mark in marks.items():
                array[i], confidence[i] = mark
        driving = drivers and np.array([drivers.get(i, i) for i in range(len(self.ids))])
        self.store.propose(
            Proposal(labels, reason, {"confidence": confidence, **scores}, None, doubted, drivers=driving)
        )
        return self

    def decisions(self):
        return [entry for entry in octfl.audit_entries(self.state) if entry["actor_type"] == "person"]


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
        body = {"version": self.case(i)["version"], "by": self.name or "A. Tester", "reason": "a test"} | body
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
def serve():
    """Runs the real command on a free port, and gives the process, with its `address`."""
    servers = []

    def start(state):
        command = [sys.executable, "-m", "octfl", "review", state, "--port", "0"]
        servers.append(server := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        server.address = server.stdout.readline().strip()
        assert server.address.startswith("http://127.0.0.1:")
        return server

    yield start
    for server in servers:
        with server:
            server.send_signal(signal.SIGTERM)


@pytest.fixture
def visit(browser):
    """Opens the page and gives a name, and any password. A script error or a request elsewhere fails the test."""
    faults = []
    with ExitStack() as stack:

        def opened(server, name="A. Tester", blind=False):
            page = stack.enter_context(browser.new_context()).new_page()
            origin = server.address.partition("/?")[0]
            page.on("pageerror", faults.append)
            page.on("request", lambda request: origin in request.url or faults.append(request.url))
            page.goto(server.address)
            page.get_by_label("Your name").fill(name)
            if page.get_by_label("Password").is_visible():
                page.get_by_label("Password").fill(PASSWORD)
            page.locator("#start-blind").set_checked(blind)
            page.get_by_label("Your name").press("Enter")
            return page

        yield opened
    assert not faults

import json
import shutil
import socket
import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

import octfl
from octfl.federation.config import CoordinatorConfig, SiteConfig
from octfl.flare.connection import check_server
from tests.support import ROOT, fingerprint

PROJECT = ROOT / "site_templates/project.yml"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The template, with a loopback port that these tests hold and that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        path = tmp_path_factory.mktemp("project") / "project.yml"
        path.write_text(PROJECT.read_text().replace("8002", str(held.getsockname()[1])))
        yield path


@pytest.fixture(scope="module")
def provisioned(project, tmp_path_factory):
    out = tmp_path_factory.mktemp("provisioned") / "kits"
    octfl.provision(project, out=out)
    return out


@pytest.fixture
def kits(provisioned, tmp_path):
    return shutil.copytree(provisioned, tmp_path / "kits")


@pytest.fixture
def hospital(kits, federation):
    octfl.init_site(kits / "hospital-a", data=federation / "site-1")
    return kits / "hospital-a"


def failures(kit):
    return {finding.topic: finding.text for finding in octfl.check_site(kit) if finding.status == "FAIL"}


def test_kits_are_locked_down_out_of_the_box(provisioned):
    for name in ("localhost", "hospital-a"):
        resources = json.loads((provisioned / name / "local/resources.json.default").read_text())
        assert all(path.startswith("octfl.flare.") for path in resources["class_allow_list"])
        assert "/tmp" not in json.dumps(resources)
        rights = json.loads((provisioned / name / "local/authorization.json.default").read_text())["permissions"]
        assert {(role["byoc"], role["shell_commands"]) for role in rights.values()} == {("none", "none")}
    assert resources["allow_log_streaming"] is False
    secrets = [path for path in provisioned.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert [path.stat().st_mode & 0o077 for path in secrets] == [0] * 5
    assert (
        CoordinatorConfig.read(provisioned / "localhost/local/coordinator.yaml").runs.resolve()
        == provisioned / "localhost/runs"
    )


def test_a_hospital_is_added_with_its_gpus_without_touching_the_others(kits, project, tmp_path):
    project = yaml.safe_load(project.read_text())
    capacity = {"num_of_gpus": 2, "mem_per_gpu_in_GiB": 16}
    project["participants"].append({"name": "hospital-c", "type": "client", "org": "c", "capacity": capacity})
    (tmp_path / "project.yml").write_text(yaml.safe_dump(project))
    before = {name: fingerprint(kits / name) for name in ("localhost", "hospital-a")}

    new = octfl.provision(tmp_path / "project.yml", out=kits)["hospital-c"]

    assert before == {name: fingerprint(kits / name) for name in before}
    assert (new / "startup/rootCA.pem").read_bytes() == (kits / "localhost/startup/rootCA.pem").read_bytes()
    assert (
        json.loads((new / "local/resources.json.default").read_text())["components"][0]["args"].items()
        >= capacity.items()
    )


def test_a_hospital_whose_name_holds_a_line_break_gets_no_kit(project, tmp_path):
    project = yaml.safe_load(project.read_text())
    project["participants"].append({"name": "hospital-c\n", "type": "client", "org": "c"})
    (tmp_path / "project.yml").write_text(yaml.safe_dump(project))
    with pytest.raises(octfl.InputError, match="hospital-c"):
        octfl.provision(tmp_path / "project.yml", out=tmp_path / "kits")
    assert not (tmp_path / "kits/hospital-c\n").exists()


def test_a_new_site_reviews_edits_and_passes_its_check(hospital, federation, cli):
    config = SiteConfig.read(hospital / "local/site.yaml")
    assert (config.label_edits, config.data) == ("review", federation / "site-1")
    assert yaml.safe_load((hospital / "local/site.yaml").read_text()).keys() == {"format", *SiteConfig.model_fields}
    assert f'"{hospital}/startup/sub_start.sh" --once' in (hospital / "local/octfl.service").read_text()
    assert cli("site", "check", hospital).status == 0
    assert cli("site", "init", hospital, "--data", federation).status == 2


def test_a_site_without_labels_passes_its_check_with_a_warning(kits, phantoms):
    octfl.init_site(kits / "hospital-a", data=phantoms / "CNV")
    assert not failures(kits / "hospital-a")
    assert [f.status for f in octfl.check_site(kits / "hospital-a") if "only in sage" in f.text] == ["warn"]


@pytest.mark.parametrize(
    ("file", "old", "new", "topic", "remedy"),
    [
        ("site.yaml", "label_edits: review", "label_edits: reveiw", "settings", "Did you mean 'review'"),
        ("site.yaml", "state: ../state", "state: DATA/state", "settings", "only reads"),
        ("site.yaml", ', "DRUSEN"', "", "data", "not under 'classes'"),
        ("site.yaml", "site-1", "site-9", "data", "Give the folder"),
        ("site.yaml", "device: auto", "device: cuda:99", "device", "Set 'device'"),
        ("site.yaml", "allowed_methods: null", "allowed_methods: [concorde]", "policy", "Did you mean 'concord'"),
        ("resources.json.default", '"num_of_gpus": 0', '"num_of_gpus": 99', "device", "Correct 'num_of_gpus'"),
        ("resources.json.default", '"allow_log_streaming": false', '"allow_log_streaming": true', "policy", "set"),
        ("authorization.json.default", '"byoc": "none"', '"byoc": "any"', "policy", "their own code"),
        ("authorization.json.default", '"submit_job": "any"', '"submit_job": "none"', "rights", '"submit_job": "any"'),
        ("authorization.json.default", '"view": "any"', '"view": "anyone"', "rights", "take it from a new kit"),
        ("resources.json.default", '"id": "process_launcher"', '"id": "x"', "rights", "Copy that component"),
    ],
)
def test_the_check_fails_with_a_remedy(file, old, new, topic, remedy, hospital, federation):
    path = hospital / "local" / file
    path.write_text(path.read_text().replace(old, new.replace("DATA", str(federation / "site-1"))))
    found = failures(hospital)
    assert list(found) == [topic]
    assert remedy in found[topic]


def answer_to_handshake(hospital, server_kit):
    """What the check makes of a loopback listener that has this kit's certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(server_kit / "startup/server.crt", server_kit / "startup/server.key")
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            with listener.accept()[0] as connection, suppress(OSError):
                context.wrap_socket(connection, server_side=True).close()

        config = json.loads((path := hospital / "startup/fed_client.json").read_text())
        config["servers"][0]["service"]["target"] = f"127.0.0.1:{listener.getsockname()[1]}"
        path.write_text(json.dumps(config))
        (thread := threading.Thread(target=serve, daemon=True)).start()
        ((status, text),) = check_server(hospital)
        thread.join()
    return status, text


def test_the_check_tells_the_server_from_silence_and_from_another_projects(hospital, kits, project, tmp_path):
    ((status, text),) = check_server(hospital)
    assert (status, "does not answer (Connection refused)" in text) == ("warn", True)
    assert answer_to_handshake(hospital, kits / "localhost")[0] == "ok"
    status, text = answer_to_handshake(hospital, octfl.provision(project, out=tmp_path / "other")["localhost"])
    assert (status, "not with a valid certificate of this project" in text) == ("FAIL", True)


def test_another_sites_key_fails_the_check(hospital, kits):
    shutil.copy(kits / "hospital-b/startup/client.key", hospital / "startup")
    assert [(status, "cannot be used" in text) for status, text in check_server(hospital)] == [("FAIL", True)]


def test_an_expired_certificate_fails_the_check_until_it_is_renewed(hospital, kits, project):
    path, now = hospital / "startup/client.crt", datetime.now(UTC)
    old = x509.load_pem_x509_certificate(path.read_bytes())
    key = serialization.load_pem_private_key((hospital / "startup/client.key").read_bytes(), None)
    expired = x509.CertificateBuilder(
        old.issuer, old.subject, old.public_key(), 1, now - timedelta(362), now - timedelta(2)
    )
    path.write_bytes(expired.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    assert "expired" in failures(hospital)["certificates"]
    local = fingerprint(hospital / "local")

    octfl.provision(project, out=kits, renew=True)

    assert (failures(hospital), fingerprint(hospital / "local")) == ({}, local)
    assert x509.load_pem_x509_certificate(path.read_bytes()).serial_number != old.serial_number

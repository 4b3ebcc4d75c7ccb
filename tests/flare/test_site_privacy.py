"""What `site init` writes of a hospital's classes, and what becomes of NVFlare's privacy filters."""

import json
import shutil

import pytest
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.apis.workspace import Workspace
from nvflare.private.fed.app.fl_conf import create_privacy_manager

import octfl
from octfl.federation.config import SiteConfig
from octfl.federation.protocol.messages import Response
from octfl.federation.protocol.records import decode
from octfl.flare.executor import SiteExecutor
from octfl.flare.filters import job_has_filters
from octfl.flare.kit_checks import check_filters
from octfl.flare.names import PAYLOAD, TASK
from tests.support import ROOT, lay_out

FILTER = {"path": "nvflare.app_common.filters.percentile_privacy.PercentilePrivacy", "args": {"percentile": 10}}
SCOPES = [{"name": "open"}, {"name": "strict", "task_result_filters": [FILTER]}]


@pytest.fixture(scope="module")
def provisioned(tmp_path_factory):
    return octfl.provision(ROOT / "site_templates/project.yml", out=tmp_path_factory.mktemp("kits") / "kits")


@pytest.fixture
def kit(provisioned, tmp_path):
    return shutil.copytree(provisioned["hospital-a"], tmp_path / "kit")


def test_init_lists_the_classes_that_it_finds_and_warns_of_a_rare_one(kit, phantoms, tmp_path, caplog):
    data = lay_out(phantoms, tmp_path / "fed", {"a": {"CNV": 10, "NORMAL": 10, "DME": 2}}) / "a"
    (data / "NORMAL").rename(data / "NO")
    (data / "DME").rename(data / 'O"Brien: $1 😀')

    config = SiteConfig.read(octfl.init_site(kit, data=data))

    assert config.classes == ["CNV", "NO", 'O"Brien: $1 😀']
    assert 'Few patients have O"Brien' in caplog.text
    assert not list(kit.rglob("*.sqlite"))


def test_init_leaves_classes_null_if_it_cannot_read_the_scans_yet(kit, tmp_path, caplog):
    (tmp_path / "empty").mkdir()

    assert SiteConfig.read(octfl.init_site(kit, data=tmp_path / "empty")).classes is None
    assert "'classes' is left null" in caplog.text


def test_a_job_whose_scope_has_a_filter_is_refused_with_the_reason(kit):
    (kit / "local/privacy.json").write_text(json.dumps({"scopes": SCOPES, "default_scope": "strict"}))
    manager, context = create_privacy_manager(Workspace(str(kit), "hospital-a"), names_only=False), FLContext()

    context.set_prop(FLContextKey.SCOPE_OBJECT, manager.get_scope("open"), private=True, sticky=False)
    assert not job_has_filters(context)
    context.set_prop(FLContextKey.SCOPE_OBJECT, manager.get_scope(None), private=True, sticky=False)
    answer = SiteExecutor().execute(TASK, Shareable(), context, Signal())

    assert "privacy.json has NVFlare filters" in decode(answer[PAYLOAD], Response).describe_failure()


@pytest.mark.parametrize(
    ("policy", "statuses"),
    [
        ({"scopes": SCOPES, "default_scope": "open"}, ["warn", "ok"]),
        ({"scopes": SCOPES, "default_scope": "strict"}, ["FAIL"]),
        ({"scopes": SCOPES[:1]}, ["FAIL"]),
        ({}, ["ok"]),
    ],
)
def test_filters_fail_the_check_if_a_job_would_get_them(policy, statuses, kit):
    (kit / "local/privacy.json").write_text(json.dumps(policy))

    assert [status for status, _ in check_filters(kit)] == statuses


def test_the_check_reports_the_budget_and_a_malformed_privacy_file(kit, federation):
    path = octfl.init_site(kit, data=federation / "site-1")
    path.write_text(path.read_text().replace("epsilon_budget: null", "epsilon_budget: 8"))
    (kit / "local/privacy.json").write_text('{"scopes": ["strict"]}')

    found = {finding.topic: finding for finding in octfl.check_site(kit)}

    assert "spent 0 of an epsilon_budget of 8" in found["privacy"].text
    assert (found["filters"].status, "must list its 'scopes'" in found["filters"].text) == ("FAIL", True)

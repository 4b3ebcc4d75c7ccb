"""Accounts, signing in and roles."""

import io

import pytest

import octfl
from octfl.review.accounts import read_team
from octfl.review.sign_in import IDLE_SECONDS, Sessions, SignInNeeded, TooManyTries
from tests.review.conftest import PASSWORD


@pytest.fixture
def team(site):
    return site.hire(Ann="grader", Ben="grader", Judy="adjudicator", Rita="reader")


def test_the_commands_add_list_and_remove_and_store_no_password(site, tab, cli, monkeypatch):
    def add(*arguments, password=PASSWORD):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{password}\n"))
        return cli("reviewers", "add", site.state, *arguments)

    assert "no accounts" in cli("reviewers", "list", site.state).out
    assert add("Ann Lee", "--role", "adjudicator").status == 0
    for result, cause in (
        (add("ann lee"), "already has an account"),
        (add("Ben", password="short"), "8 to 1,000"),
        (add("Ben", "--role", "admin"), "not a role"),
        (add("B\nen"), "printable"),
        (cli("reviewers", "require", site.state, "--graders", 2), "lacks two graders"),
        (cli("reviewers", "remove", site.state, "Ann Le"), "Did you mean 'Ann Lee'"),
        (cli("reviewers", "list", site.data), "holds no audit.jsonl"),
    ):
        assert (result.status, cause in result.err) == (2, True), result.err

    stored = site.state / "reviewers.json"
    assert (PASSWORD in stored.read_text(), stored.stat().st_mode & 0o077) == (False, 0)
    assert "Ann Lee  adjudicator" in cli("reviewers", "list", site.state).out
    assert tab.signed_in("Ann Lee").queue() == [1, 2, 0, 3]
    assert "last account" in cli("reviewers", "remove", site.state, "ann lee").err
    assert tab.post("queue").status_code == 401
    assert "--no-accounts" in cli("review", site.state, "--port", 0).err


def test_with_accounts_no_route_tells_of_a_scan_before_a_sign_in(team, tab):
    bodies = {
        "decision": {"version": "", "decision": "keep", "by": "Ann", "reason": "x"},
        "receipt": {"request": "x"},
        "password": {"old": PASSWORD, "new": "another one", "by": "Ann"},
    }
    public = {"static", "page", "account", "sign_in", "sign_out"}
    guarded = [rule for rule in tab.client.application.url_map.iter_rules() if rule.endpoint not in public]
    assert len(guarded) > 7
    for rule in guarded:
        path, method = rule.rule.replace("<scan>", team.ids[0]), "POST" if "POST" in rule.methods else "GET"
        assert tab.client.open(f"{path}?run=r1", method=method, json=bodies.get(rule.endpoint, {})).status_code == 401
    assert tab.ask("account") == {"accounts": True, "name": None, "role": None}


def test_the_log_names_who_was_signed_in_and_roles_limit_who_decides(team, tab):
    ann, judy, rita = map(tab.signed_in, ("Ann", "Judy", "Rita"))

    assert ann.decide(0, "keep", by="Ben", version="").status_code == 401
    assert "can look but not decide" in rita.decide(0, "keep").json["error"]
    assert ann.decide(0, "keep", by="").status_code == judy.decide(0, "exclude").status_code == 200
    assert "only an adjudicator" in ann.decide(0, "keep").json["error"]
    made = [(entry["actor"], entry["detail"]) for entry in team.decisions()]
    assert made == [("Ann", {"role": "grader"}), ("Judy", {"role": "adjudicator"})]


def test_a_session_ends_with_a_sign_out_a_removal_or_a_new_password(team, tab):
    ann, ben, judy = map(tab.signed_in, ("Ann", "Ben", "Judy"))
    cookie = ann.client.get_cookie("octfl-review", path="/token/")
    assert (cookie.http_only, cookie.same_site) == (True, "Strict")

    ann.ask("sign-out")
    ann.client.set_cookie(cookie.key, cookie.value, path=cookie.path)
    octfl.remove_reviewer(team.state, "Ben")
    octfl.add_reviewer(team.state, "Judy", password="another one", replace=True)

    assert [person.post("queue").status_code for person in (ann, ben, judy)] == [401] * 3


def test_wrong_passwords_are_slowed_and_an_idle_session_ends(team):
    now, accounts = [0], read_team(team.state)
    sessions = Sessions(lambda: now[0])

    def refusal(name, password="wrong"):
        with pytest.raises((SignInNeeded, TooManyTries)) as raised:
            sessions.begin(accounts, name, password)
        return str(raised.value)

    assert {refusal(name) for name in ("Ann", "ann", "ANN", "Nobody")} == {"The name or the password is wrong."}
    assert "in 5 seconds" in refusal("Ann", PASSWORD)
    now[0] = 5
    assert ("is wrong" in refusal("Ann"), "in 10 seconds" in refusal("Ann")) == (True, True)
    ben = sessions.begin(accounts, "Ben", PASSWORD)
    now[0] = 15
    ann = sessions.begin(accounts, "Ann", PASSWORD)

    now[0] = IDLE_SECONDS
    assert sessions.account(accounts, ann, active=True).name == "Ann"
    assert sessions.account(accounts, ben, active=False).name == "Ben"
    now[0] = 2 * IDLE_SECONDS
    assert [bool(sessions.account(accounts, session, active=True)) for session in (ann, ben)] == [True, False]


def test_a_damaged_file_of_accounts_lets_nobody_in(team, tab):
    (team.state / "reviewers.json").write_text('{"accounts": [{"name": "Ann"}]}')

    assert "reviewers.json is damaged" in tab.post("queue").json["error"]

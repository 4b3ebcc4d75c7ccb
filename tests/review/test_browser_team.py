"""Several people at the page at once, in real Chromium."""

import csv
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import octfl
from tests.review.conftest import PASSWORD
from tests.review.driving import choose, click, find, give_name, on_screen, press, says, shows

pytestmark = pytest.mark.browser
TEAM = {"Ann Lee": "grader", "Ben": "grader", "Judy": "adjudicator"}


@pytest.fixture
def team_at(serve, visit):
    """Has a site require two graders, and gives the pages of those two and of the adjudicator."""

    def opened(site):
        server = serve(site.hire(2, **TEAM).state)
        return [visit(server, name) for name in TEAM]

    return opened


def grade_together(ann, ben, keys):
    """Both grade the same item at once."""
    scan = on_screen(ann)
    assert on_screen(ben) == scan
    for page, key in zip((ann, ben), keys, strict=True):
        page.keyboard.press(key)
    for page in (ann, ben):
        expect(page.locator("#workspace")).not_to_have_attribute("data-scan", scan)
        on_screen(page)


def test_two_reviewers_share_a_queue_and_the_later_decision_is_refused(site, serve, visit):
    server = serve(site.state)
    one = visit(server, "One")
    assert on_screen(one) == site.ids[1]
    two = visit(server, "Two")
    assert on_screen(two) == site.ids[2]

    press(two, "ArrowUp")
    shows(two, "#taken", "Another reviewer has this scan open")
    press(one, "k")
    says(two, "a", "Not saved: this scan changed")
    shows(two, "#finding", "One kept DME")
    says(two, "u", "decided by One, and you can undo only your own")
    two.wait_for_timeout(700)  # or the next key would be taken for typing
    press(two, "x")
    says(two, "u", "An earlier decision stands again: One kept DME")

    assert site.made() == [("One", "keep", 1), ("Two", "exclude", 1), ("Two", "restore", 1)]


def test_blind_mode_hides_a_scan_that_a_colleague_decided_and_one_can_ask_a_colleague(site, serve, visit):
    server = serve(site.state)
    one, two = visit(server, "One"), visit(server, "Two", blind=True)
    find(one, "scan-0.png")
    says(one, "a", "you accepted DME")

    assert find(two, "scan-0.png") == site.ids[0]
    shows(two, "#finding", "A colleague has decided on this")
    shown = "".join(map(two.inner_html, ("#rows", "#finding", "#stage", "#history")))
    assert not [word for word in (*site.classes, ".png", "Accepted") if word in shown]
    says(two, "3", "you chose NORMAL. Recorded: CNV. The method: DME.")
    assert site.decisions()[-1]["detail"]["blind"]

    find(two, "scan-7.png")
    says(two, "q", "you asked a colleague")
    one.get_by_label("Search all scans").fill("")
    shows(one, "#rows", "Passed on")
    one.locator("#rows .row").first.click()
    shows(one, "#finding", "Two asked a colleague")
    says(one, "e", "you found other pathology")
    assert (site.labels([7]), site.decisions()[-1]["detail"]["answer"]) == ([None], "other")


def test_the_sample_is_called_skipped_only_when_it_was_and_only_the_unswayed_count(make_site, serve, visit, open_tab):
    site = make_site().open().propose({i: ((i + 1) % 3, 0.99 - i / 100) for i in range(5)})
    drawn = open_tab(site).queue(kind="sample")
    server = serve(site.state)
    swayed = visit(server, "Swayed")
    on_screen(swayed)
    swayed.locator(f"#row-{site.ids[drawn[1]]}").click()
    expect(swayed.locator("#workspace")).to_have_attribute("data-scan", site.ids[drawn[1]])
    press(swayed, "a")
    click(swayed, "Overview")
    shows(swayed, "#agreement", "1 more will count once those before are decided")
    assert "skipped" not in swayed.inner_text("body")

    click(swayed, "Review the random sample")
    shows(swayed, "#finding", "will not count as blind")
    press(swayed, "ArrowDown")
    press(swayed, "ArrowDown")
    swayed.reload()
    assert (on_screen(swayed), swayed.input_value("#kind")) == (site.ids[drawn[3]], "sample")
    expect(swayed.locator("#blind")).to_be_checked()
    press(swayed, "1")
    for go, number in ((swayed.go_back, 3), (swayed.go_forward, 4)):
        go()
        expect(swayed.locator("#workspace")).to_have_attribute("data-scan", site.ids[drawn[number]])
    shows(swayed, "#skipped", "2 scans of the sample were skipped, so the agreement leaves out the 2 decided")

    fresh = visit(server, "Fresh", blind=True)
    click(fresh, "Overview")
    click(fresh, "Go to the first undecided one")
    expect(fresh.locator("#skipped")).to_be_visible()
    assert press(fresh, "1") == site.ids[drawn[0]]
    shows(fresh, "#skipped", "1 scan of the sample was skipped")
    click(fresh, "Overview")
    fresh.get_by_role("switch", name="Blind").click()
    shows(fresh, "#agreement", "Not counted: 1 decided by someone who had seen the labels")


def test_a_stalled_decision_that_was_called_unsaved_never_is_saved(site, serve, visit):
    page = visit(serve(site.state))
    sent = []
    page.route("**/decision", lambda route: sent.append(route.request))  # it is never answered
    page.route("**/receipt", lambda route: route.abort())
    says(page, "k", "has not answered for 10 seconds")
    page.unroute("**/receipt")
    shows(page, "#said", "was not saved")

    assert page.request.post(sent[0].url, data=sent[0].post_data_json).status == 422
    assert site.made() == []


def test_a_folder_never_affects_a_graders_search(make_site, serve, visit):
    site = make_site(count=2)
    site.scans.append(replace(site.draw("CNV/name.png", 2), label="CNV"))
    ann = visit(serve(site.open().hire(2, **TEAM).state), "Ann Lee")

    assert [find(ann, text) for text in ("CNV/", "DME/")] == ["", ""]
    assert [find(ann, f"{folder}/name.png") for folder in ("CNV", "DME")] == [site.ids[2]] * 2
    assert "CNV/" not in ann.inner_text("#workspace")
    says(ann, "1", "you graded it CNV")
    assert site.decisions()[0]["detail"]["blind"]


def test_an_adjudication_shows_a_grader_nothing_and_kappa_uses_first_grades(site, team_at):
    ann, ben, judy = team_at(site)
    shows(judy, "#nothing", "No disagreement to settle")
    grade_together(ann, ben, "33")
    grade_together(ann, ben, "12")
    shows(judy, "#grades", "The graders disagreeAnn LeeCNVBenDME")
    grade_together(ann, ben, "2q")
    expect(judy.locator("#count")).to_contain_text("2 scans")
    expect(judy.locator("#rows .row")).to_have_count(2)  # the list follows its count
    grade_together(ann, ben, "xx")
    shows(ann, "#nothing", "All graded")

    def own_list():
        ann.reload()
        ann.locator(f"#row-{site.ids[2]}").click()
        expect(ann.locator("#workspace")).to_have_attribute("data-scan", site.ids[2])
        return [ann.inner_text(part) for part in ("header", "#queue", "#case")]

    choose(ann, "Status", "Graded by me")
    before = own_list()
    press(judy, "a")
    shows(judy, "#grades", "A grader asks for an opinion")
    press(judy, "k")
    assert own_list() == before

    says(ann, "u", "Undone: “you graded it CNV”")
    says(ann, "2", "Saved: you graded it DME")
    assert site.labels(range(4)) == ["CNV", "NORMAL", "CNV", None]
    agreed = [entry["detail"]["role"] for entry in site.decisions() if "graders" in entry["detail"]]
    assert agreed == ["grader"] * 2

    click(judy, "See the overview")
    shows(judy, "#graders", "Ann Lee40Ben40")
    octfl.remove_reviewer(site.state, "Ann Lee")
    shows(ann, "#refusal", "You have been signed out.")
    expect(judy.locator("#graders")).not_to_contain_text("Ann Lee")
    shows(judy, "#kappas", "Ann Lee and Ben2 of 3too few to say yet0.57")  # chance gives 2/9
    with judy.expect_download() as download:
        click(judy, "Export the grades")
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert [row["settled_by"] for row in rows] == ["adjudication", "agreement", "adjudication", "agreement"]


def test_two_graders_grade_volumes_across_two_runs_and_any_scan_that_they_are_sent(make_site, team_at):
    site = make_site(count=3)
    eyes = [site.add_case(name, "NORMAL", slices=3) for name in ("first", "second", "third")]

    def run(name, questioned):
        changes = {i: (0, 0.9 - number / 10) for number in questioned for i in eyes[number]}
        site.open(name).propose(changes, drivers={i: eye[0] for eye in eyes for i in eye})

    run("r1", [0, 1, 2])
    ann, ben, judy = team_at(site)
    shows(ann, "#slice-number", "Slice 2 of 3")  # not the slice that the method found telling
    grade_together(ann, ben, "11")
    grade_together(ann, ben, "13")
    says(ann, "2", "you graded it DME, for all 3 slices")

    run("r2", [1, 2])  # the method no longer questions the eye that was settled
    for page in (ann, ben, judy):
        shows(page, "#said", "A new run has begun")
        with page.expect_response("**/queue"):
            page.get_by_label("Run").select_option("r2")
        on_screen(page)
        page.keyboard.press("Escape")
    shows(ann, "#progress", "3 of 3 graded")
    assert press(ben, "2") == site.ids[eyes[2][0]]
    shows(judy, "#grades", "The graders disagreeAnn LeeCNVBenNORMAL")
    says(judy, "k", "you kept NORMAL, for all 3 slices")

    find(judy, "scan-1.png")
    says(judy, "g", "you sent it to the graders")
    for page in (ann, ben):
        expect(page.locator("#workspace")).to_have_attribute("data-scan", site.ids[1])
    grade_together(ann, ben, "33")
    assert site.labels([1, *eyes[0], *eyes[1], *eyes[2]]) == ["NORMAL"] + ["CNV"] * 3 + ["NORMAL"] * 3 + ["DME"] * 3


def test_two_graders_make_the_reference_standard_of_the_held_back_set(make_site, team_at):
    site = make_site(count=5).open(held_back=[3, 4])
    ann, ben, judy = team_at(site)
    shows(ann, "#nothing", "Nothing to review")
    click(judy, "See the overview")
    click(judy, "Send 2 scans to the graders")
    shows(judy, "#said", "Sent 2 scans")

    click(ben, "Overview")
    click(ben, "Grade the held-back set, blind")
    shows(ann, "#finding", "Held back")
    grade_together(ann, ben, "33")
    grade_together(ann, ben, "12")
    click(judy, "Queue")
    shows(judy, "#grades", "The graders disagree")
    says(judy, "3", "you chose NORMAL")
    click(judy, "See the overview")

    shows(judy, "#held-back", "2 of 2 scans decided")
    shows(judy, "#kappas", "on the held-back set1 of 2")
    assert all(entry["detail"]["blind"] for entry in site.decisions() if entry["action"] == "grade")
    site.open("r2", held_back=[3, 4]).propose({})
    assert list(site.store.held_back) == [2, 2]


def test_passwords_roles_and_the_last_account(site, serve, command, visit):
    page = visit(serve(site.hire(Rita="reader").state), "Rita")
    click(page, "Sign out")
    for _ in range(3):
        with page.expect_response("**/sign-in"):
            give_name(page, "Rita", "a wrong one")
        shows(page, "#refusal", "is wrong")
    give_name(page, "Rita")
    shows(page, "#refusal", "Too many wrong passwords")

    octfl.add_reviewer(site.state, "rita", password="a second password", replace=True)
    give_name(page, "Rita", "a second password")
    click(page, "Rita · reader")
    for field, text in (("#old-password", "a second password"), ("#new-password", PASSWORD), ("#new-again", PASSWORD)):
        page.fill(field, text)
    page.keyboard.press("Enter")
    shows(page, "#said", "Your password is changed")
    click(page, "Sign out")
    give_name(page, "Rita")
    on_screen(page)

    octfl.remove_reviewer(site.state, "Rita")
    shows(page, "#refusal", "You have been signed out.")
    expect(page.locator("#password")).to_be_visible()
    says(visit(command(site.state, "--no-accounts")), "k", "Saved")

    logged = [entry["detail"].get("change", entry["action"]) for entry in octfl.audit_entries(site.state)]
    assert logged[logged.index("sign_in") :] == [
        *("sign_in", "sign_out", *["sign_in_failed"] * 3, "password"),
        *("sign_in", "password", "sign_out", "sign_in", "remove", "keep"),
    ]

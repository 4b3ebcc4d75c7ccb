"""One person at the page, in real Chromium."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

import octfl
from octfl.data.readers import read_frames
from octfl.data.records import Scan
from tests.review.driving import choose, click, find, give_name, on_screen, press, says, shows
from tests.support import dicom, run_over_network

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("tiny_network")]


def test_training_uses_just_the_labels_decided_by_keyboard(federation, tmp_path, serve, visit):
    def run(name, data=federation, states=tmp_path / "states"):
        policy = {"all": {"label_edits": "review"}}
        sites = run_over_network(data, tmp_path / name, "concord", rounds=1, site=policy, states=states)["sites"]
        return sites, (tmp_path / name / "model/model.safetensors").read_bytes()

    sites, first = run("first")
    (noisy,) = (name for name, site in sites.items() if site["flagged"])
    state = tmp_path / "states" / noisy
    proposals = {entry["scan"]: entry for entry in octfl.audit_entries(state) if entry["action"] == "propose"}

    page = visit(serve(state))
    on_screen(page)
    click(page, "Heat map")
    expect(page.locator("#heat-note")).to_contain_text("restart 'octfl review' with --model")
    accepted = [press(page, "a"), press(page, "a")]
    press(page, "ArrowDown")
    page.keyboard.press("r")
    page.keyboard.type("a flat band\n")  # its letters are no commands
    kept, undone = press(page, "k"), press(page, "a")
    press(page, "u")
    assert press(page, "ArrowDown") == undone
    accepted.append(press(page, "a"))
    expect(page.locator("#progress")).to_contain_text("4 of")

    made = list(octfl.audit_entries(state, actor="A. Tester"))
    assert [entry["action"] for entry in made] == ["accept", "accept", "keep", "accept", "undo", "accept"]
    assert (made[2]["scan"], made[2]["reason"]) == (kept, "a flat band")
    assert made[3]["reason"] == f"The scan shows {proposals[undone]['new']}."

    sites, second = run("second")
    assert sites[noisy]["edits"] == 3
    by_hand = shutil.copytree(federation, tmp_path / "by-hand")
    table = (by_hand / noisy / "labels.csv").read_text()
    for entry in map(proposals.get, accepted):
        table = table.replace(f"{entry['file']},{entry['old']},", f"{entry['file']},{entry['new']},")
    (by_hand / noisy / "labels.csv").write_text(table)
    assert first != second == run("corrected", by_hand, tmp_path / "other-states")[1]


def test_markup_stays_text_and_nothing_is_served_without_the_token(make_site, serve, visit):
    def markup(word):
        return f"<u id={word}>'\"&amp;{word}"

    site = make_site(classes=(markup("class"), "DME", "NORMAL"), name=markup("file")).open(markup("run"))
    site.propose({1: (0, 0.9), 3: (1, 0.8)}, reason=markup("finding"))
    server = serve(site.state)
    page = visit(server, name=markup("name"))

    on_screen(page)
    page.fill("#reason", markup("reason"))
    page.keyboard.press("Enter")
    press(page, "a")
    press(page, "ArrowUp")
    page.keyboard.press("s")
    expect(page.locator("#other img")).to_be_visible()
    for word in ("class", "file", "finding", "name", "reason"):
        expect(page.locator("#workspace")).to_contain_text(markup(word))
    click(page, "Overview")
    for word in ("class", "run"):
        expect(page.locator("#overview")).to_contain_text(markup(word))
    assert page.locator("u").count() == 0

    origin, _, token = server.address.partition("/?token=")
    assert page.goto(f"{origin}/{token}/page/main.js").status == 200
    for path in ("/", "/?token=wrong", "/page/main.js", "/wrong/page/main.js", f"/scans/{site.ids[1]}/picture"):
        assert page.goto(origin + path).status == 403


def test_the_obvious_route_gives_a_blind_figure(site, serve, visit):
    page = visit(serve(site.state), blind=None)

    assert on_screen(page) == site.ids[1]
    shown = "".join(map(page.inner_html, ("#queue", "#finding", "#stage")))
    assert not [word for word in (*site.classes, ".png", "99%") if word in shown]
    says(page, "a", "choose a diagnosis")
    page.wait_for_timeout(700)  # or the next key would be taken for typing
    page.keyboard.press("h")
    shows(page, "#heat-note", "a blind review has none")
    click(page, "Overview")
    click(page, "Review the random sample, blind")
    for _ in range(3):  # the method says DME, NORMAL and CNV
        says(page, "3", "Saved: you chose NORMAL. Recorded: ")
    shows(page, "#nothing", "sample is done")
    click(page, "See the overview")

    shows(page, "#agreement", "33% with every change reviewed")
    shows(page, "#agreement", "Deciding blind, you agreed on 1 of 3")
    assert [entry["detail"]["blind"] for entry in site.decisions()] == [True] * 3


def test_a_scan_that_cannot_be_shown_can_only_be_excluded(site, serve, visit):
    (site.data / site.scans[1].file).unlink()
    page = visit(serve(site.state))

    shows(page, "#scan", "This scan cannot be shown")
    says(page, "k", "can only be excluded")
    click(page, "Ungradable")
    shows(page, "#said", "Saved: you excluded it")


def test_the_address_never_holds_a_label_even_after_signing_out_and_going_back(site, serve, visit):
    page = visit(serve(site.hire(Rita="reader").state), "Rita")
    addresses = []
    page.on("framenavigated", lambda frame: addresses.append(frame.url))
    choose(page, "Recorded and proposed label", "CNV → DME")
    choose(page, "Status", "Any status")
    page.reload()
    assert (on_screen(page), page.input_value("#pair")) == (site.ids[0], '["CNV","DME"]')

    expect(page.locator("#blind")).to_be_hidden()  # a reader is offered no blind review
    click(page, "Overview")
    shows(page, "#agreement", "See the random sample")
    assert "blind" not in page.inner_text("body").lower()

    click(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    page.go_back()
    give_name(page, "Rita")
    on_screen(page)
    assert page.input_value("#pair") == "null"
    assert len(addresses) > 4
    assert not [address for address in addresses if any(name in address for name in site.classes)]


def test_after_a_cut_connection_the_page_returns_to_the_scan_and_names_it(site, serve, visit):
    page = visit(serve(site.state))
    assert on_screen(page) == site.ids[1]
    page.wait_for_load_state("networkidle")
    page.fill("#reason", "motion blur")
    page.keyboard.press("Enter")

    page.context.set_offline(True)
    says(page, "x", "not known yet whether your choice on scan-1.png was saved (you excluded it)")
    press(page, "ArrowDown")
    says(page, "k", "Wait until it is known")
    page.context.set_offline(False)

    shows(page, "#said", "on scan-1.png, was not saved (you excluded it). Here is that scan again.")
    assert (on_screen(page), page.input_value("#reason"), site.made()) == (site.ids[1], "motion blur", [])


def test_after_a_restart_the_address_works_and_each_person_is_told_what_was_saved(site, command, visit):
    server = command(site.hire(Ann="grader", Ben="grader").state)
    ann, ben = visit(server, "Ann"), visit(server, "Ben")
    find(ann, "scan-0.png")
    find(ben, "scan-1.png")
    ben.route("**/receipt", lambda route: route.abort())
    ben.route("**/decision", lambda route: (route.fetch(), route.abort()))  # only the answer is lost
    says(ben, "1", "not known yet")

    server.terminate()
    server.wait()
    ben.unroute("**/receipt")
    says(ann, "2", "not known yet")
    assert command(site.state).address == server.address

    for page, name in ((ann, "Ann"), (ben, "Ben")):
        shows(page, "#refusal", "You have been signed out")
        give_name(page, name)
    shows(ann, "#said", f"on scan {site.ids[0][:6]}, was not saved (you chose DME)")
    shows(ben, "#said", f"on scan {site.ids[1][:6]}, was saved: you chose CNV")
    assert (on_screen(ann), site.made()) == (site.ids[0], [("Ben", "relabel", 1)])


def test_an_undo_takes_back_just_what_the_footer_names(site, serve, visit):
    page = visit(serve(site.state))
    press(page, "k")
    press(page, "2")
    shows(page, "#undoes", "“you chose DME” on scan-2.png")
    expect(page.locator("#rows .row").nth(1)).to_contain_text("NORMAL → DMECorrected")  # the method said CNV

    press(page, "ArrowUp")
    press(page, "ArrowUp")
    shows(page, "#undoes", "“you kept DME” on scan-1.png")
    press(page, "x")
    says(page, "u", "Undone: “you excluded it” on scan-1.png. An earlier decision stands again: A. Tester kept DME")
    assert (on_screen(page), site.labels([1, 2])) == (site.ids[1], ["DME", "DME"])

    press(page, "ArrowDown")
    press(page, "ArrowDown")
    page.reload()
    shows(page, "#undoes", "“you chose DME” on scan-2.png")
    says(page, "u", "Undone: “you chose DME” on scan-2.png.")
    assert (on_screen(page), site.labels([1, 2])) == (site.ids[2], ["DME", "NORMAL"])


def test_typing_on_the_scan_decides_nothing_and_starts_a_search(site, serve, visit):
    page = visit(serve(site.state), blind=True)
    scan = on_screen(page)

    for text in ("1234", "11", "0012", "X-17", "B2", "c3", "73", "p1"):
        page.keyboard.type(text, delay=80)
        expect(page.locator("#search")).to_have_value(text)
        shows(page, "#said", "nothing was decided")
        assert on_screen(page) == scan
        if text != "p1":
            page.keyboard.press("Escape")
    page.keyboard.press("Enter")

    shows(page, "#count", "3 found")
    expect(page.locator("#blind")).to_be_checked()
    assert site.made() == []


def test_a_slowly_typed_id_decides_nothing_and_a_quick_grader_keeps_their_keys(make_site, serve, visit):
    site = make_site()
    site.scans = [replace(scan, patient=f"12{i // 3}") for i, scan in enumerate(site.scans)]
    site.open().propose({i: ((i + 1) % 3, 0.99 - i / 100) for i in range(6)}, {6: (1, 0.99)})
    page = visit(serve(site.state))
    scan = on_screen(page)
    expect(page.locator("#rows .row").last).to_have_text("CNV → DME?scan-6.pngDoubted")  # and not "very sure"

    page.keyboard.type("121", delay=1500)
    expect(page.locator("#search")).to_have_value("121")
    assert (on_screen(page), site.made()) == (scan, [])
    page.keyboard.press("Escape")

    page.keyboard.type("13", delay=1800)  # no id begins so
    shows(page, "#progress", "2 of")
    on_screen(page)
    page.keyboard.type("12", delay=1500)
    click(page, "I was grading")
    on_screen(page)
    page.keyboard.type("12", delay=2000)
    shows(page, "#progress", "4 of")
    assert site.labels(range(4)) == ["CNV", "NORMAL", "CNV", "DME"]


def test_no_slip_of_the_hand_decides_on_a_scan_unseen(site, serve, visit):
    page = visit(serve(site.state), "One")
    for key in ("Enter", " "):
        scan = on_screen(page)
        page.get_by_role("button", name="Ungradable").focus()
        for _ in range(8):  # held for longer than the page waits
            page.keyboard.down(key)
            page.wait_for_timeout(100)
        page.keyboard.up(key)
        expect(page.locator("#workspace")).not_to_have_attribute("data-scan", scan)
    on_screen(page)
    page.get_by_role("button", name="Keep").dblclick()
    shows(page, "#progress", "3 of")

    on_screen(page)
    page.get_by_label("Status", exact=True).focus()
    page.keyboard.press("k")
    expect(page.locator("#count")).to_have_text("1 scan")  # it chose the filter "Kept"
    page.get_by_label("Search all scans").press_sequentially("123 kx")
    expect(page.locator("#unfocused")).to_be_visible()
    page.get_by_role("listbox", name="Scans").focus()
    says(page, "x", "only while the scan has the focus")
    assert site.made() == [("One", "exclude", 1), ("One", "exclude", 2), ("One", "keep", 0)]


def test_a_case_opens_on_its_telling_slice_or_the_one_searched_for_and_takes_one_decision(make_site, serve, visit):
    site = make_site(count=3)
    slices = site.add_case("eye", "NORMAL", slices=7)
    site.scans[1].label = site.scans[2].label = None
    changes = dict.fromkeys(slices, (0, 0.9)) | {1: (1, 0.99)}
    site.open().propose(changes, {2: (2, 0.4)}, drivers=dict.fromkeys(slices, slices[4]))
    page = visit(serve(site.state))

    def is_at(number):
        expect(page.locator("#slice-number")).to_have_text(f"Slice {number} of 7")
        expect(page.locator("#title")).to_have_text(site.scans[slices[number - 1]].file)

    is_at(5)
    expect(page.locator("#rows .row")).to_have_count(3)
    page.hover("#scan img")
    page.mouse.wheel(0, 100)
    is_at(6)
    for key, number in (("ArrowRight", 7), ("ArrowRight", 7), ("PageUp", 6), ("Home", 5), ("ArrowLeft", 4)):
        page.keyboard.press(key)
        is_at(number)
    says(page, "a", "you accepted CNV, for all 7 slices")

    shows(page, "#finding", "Worth grading")
    press(page, "1")
    shows(page, "#finding", "ProposalRecordedNo label")
    page.keyboard.press("a")
    shows(page, "#nothing", "All reviewed")
    assert [row.label for row in octfl.export_labels(site.state)] == ["CNV"] * 8 + ["DME", "CNV"]

    find(page, site.scans[slices[1]].file)
    is_at(2)


BROKEN_WORDS = """() => {
  const broken = [];
  const walker = document.createTreeWalker(document.getElementById("case"), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/[A-Za-z]+/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1 || range.getBoundingClientRect().right > innerWidth) broken.push(word[0]);
    }
  }
  return broken;
}"""


def test_the_eye_date_device_and_scale_are_beside_the_scan_and_no_word_breaks(make_site, serve, visit):
    site = make_site(count=2, classes=("NEOVASCULAR", "MACULOPATHY", "Chorioretinopathy"))
    pixels = np.random.default_rng(0).integers(0, 256, (200, 300), dtype=np.uint8)
    tags = {"Manufacturer": "Acme", "ManufacturerModelName": "OCT 2", "StudyDate": "20240311"}
    dicom(pixels, PixelSpacing=[0.01, 0.02], **tags).save_as(site.data / "a.dcm", enforce_file_format=True)
    (frame,) = read_frames(site.data / "a.dcm")
    site.scans.append(Scan("a.dcm", 1, frame.pixel_hash(), patient="q", label="NEOVASCULAR", eye="L"))
    page = visit(serve(site.open().propose({2: (1, 0.9), 0: (1, 0.8)}).state), width=1024)

    def width(selector):
        return page.locator(selector).bounding_box()["width"]

    expect(page.locator("#about")).to_have_text("Patient q · Left eye (OS) · 2024-03-11 · Acme OCT 2")
    assert page.evaluate(BROKEN_WORDS) == []
    fitted = width("#scan img")
    page.keyboard.press("+")
    page.keyboard.press("]")
    assert width("#scan img") == pytest.approx(1.25 * fitted, abs=1)
    assert "contrast(1.07" in page.locator("#scan img").evaluate("image => getComputedStyle(image).filter")
    shows(page, "#scale", "200 µm")
    assert width("#scale i") == pytest.approx(1.25 * fitted * 0.2 / 6, abs=1)  # the scan is 6 mm wide

    click(page, "Reset")
    click(page, "Full screen")
    page.wait_for_function("document.fullscreenElement")
    expect(page.locator("#queue")).to_be_hidden()
    page.wait_for_function("fitted => document.querySelector('#scan img').width > 1.2 * fitted", arg=fitted)
    press(page, "k")
    expect(page.locator("#scale")).to_be_hidden()

"""The main flow in the system's Firefox. Playwright drives only its own build, so this uses Mozilla's Marionette."""

import shutil
import socket

import pytest
from marionette_driver import Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

import octfl
from tests.review.conftest import PASSWORD

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
pytestmark = [pytest.mark.browser, pytest.mark.skipif(not FIREFOX, reason="Firefox is not installed")]


class Window:
    def __init__(self, driver):
        self.driver = driver

    def until(self, selector, text=""):
        script = (
            "const found = document.querySelector(arguments[0]); return found?.checkVisibility() && found.innerText"
        )

        def holds(driver):
            return isinstance(found := driver.execute_script(script, [selector]), str) and text in found

        Wait(self.driver, timeout=60).until(holds, message=f"{selector} does not show '{text}'")

    def type(self, keys):
        self.driver.actions.sequence("key", "keyboard").send_keys(keys).perform()

    def press(self, key, selector, text):
        self.until("#workspace[aria-busy=false]")
        self.type(key)
        self.until(selector, text)

    def sign_in(self, name):
        self.until("#naming #password")
        self.type(f"{name}{Keys.TAB}{PASSWORD}{Keys.ENTER}")
        self.until("#reviewer", name)

    def sign_out(self):
        self.driver.find_element("id", "sign-out").click()


@pytest.fixture
def firefox(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = {"headless": True, "workspace": str(tmp_path), "gecko_log": str(tmp_path / "firefox.log")}
    driver = Marionette("127.0.0.1", port, bin=FIREFOX, **options)
    try:
        driver.start_session()
        yield Window(driver)
    finally:
        driver.cleanup()


def test_two_graders_and_an_adjudicator_settle_a_case_and_a_scan(make_site, serve, firefox):
    site = make_site(count=3)
    slices = site.add_case("eye", "NORMAL")
    site.open().propose(dict.fromkeys(slices, (0, 0.9)) | {0: (1, 0.8)}, drivers=dict.fromkeys(slices, slices[4]))
    firefox.driver.navigate(serve(site.hire(2, Ann="grader", Ben="grader", Judy="adjudicator").state).address)

    for name, key, label in (("Ann", "1", "CNV"), ("Ben", "3", "NORMAL")):
        firefox.sign_in(name)
        firefox.press(Keys.RIGHT, "#slice-number", "Slice 4 of 5")
        firefox.press("12", "#said", "nothing was decided")  # the start of a patient's id
        firefox.type(Keys.ESCAPE)
        firefox.until("#finding", "What does this case show?")
        firefox.press(key, "#said", f"you graded it {label}, for all 5 slices")
        firefox.until("#workspace[aria-busy=false]")
        firefox.driver.refresh()
        firefox.until("#finding", "What does this scan show?")
        firefox.press("2", "#nothing", "All graded")
        firefox.sign_out()

    firefox.sign_in("Judy")
    firefox.until("#grades", "The graders disagree")
    firefox.until("#slice-number", "Slice 5 of 5")
    firefox.press("k", "#nothing", "All reviewed")
    firefox.press("u", "#said", "Undone")
    firefox.press("a", "#nothing", "All reviewed")
    firefox.press("/scan-2" + Keys.ENTER, "#title", "scan-2.png")
    firefox.type(f"{Keys.ESCAPE}o")
    firefox.until("#kappas", "Ann and Ben")
    assert [row.label for row in octfl.export_labels(site.state)] == ["CNV"] * 5 + ["DME", "DME", "NORMAL"]

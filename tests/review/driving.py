"""Working the page as a reviewer does."""

import re

from playwright.sync_api import expect

from tests.review.conftest import PASSWORD

expect.set_options(timeout=20_000)


def give_name(page, name, password=PASSWORD, blind=None):
    page.get_by_label("Your name").fill(name)
    if page.locator("#password").is_visible():
        page.fill("#password", password)
    elif blind is not None:
        page.locator("#start-blind").set_checked(blind)
    page.get_by_label("Your name").press("Enter")


def on_screen(page):
    """Wait until the page would take a decision, and give the item's id."""
    page.wait_for_selector("#workspace[aria-busy=false]")
    return page.get_attribute("#workspace", "data-scan")


def press(page, key):
    """Press a key that leads to another scan, and give the scan that it was pressed on."""
    scan = on_screen(page)
    page.keyboard.press(key)
    expect(page.locator("#workspace")).not_to_have_attribute("data-scan", scan)
    on_screen(page)
    return scan


def says(page, key, words):
    """Press a key, and wait until the footer reports that."""
    on_screen(page)
    page.keyboard.press(key)
    expect(page.locator("footer")).to_contain_text(words)
    on_screen(page)


def click(page, name):
    page.get_by_role("button", name=re.compile(f"^{name}")).click()


def find(page, text):
    """Search, and give the id of the first result, which is then on screen. It is empty if there is none."""
    on_screen(page)
    page.get_by_label("Search all scans").fill(text)
    with page.expect_response("**/queue"):
        page.keyboard.press("Enter")
    scan = on_screen(page)
    page.keyboard.press("Escape")
    return scan


def choose(page, label, option):
    """Choose from one of the queue's filters."""
    on_screen(page)
    with page.expect_response("**/queue"):
        page.get_by_label(label, exact=True).select_option(label=option)
    on_screen(page)
    page.keyboard.press("Escape")


def shows(page, selector, words):
    expect(page.locator(selector)).to_contain_text(words)

"""The report in real Chromium: on a phone, on paper, and in its colours."""

import io

import numpy as np
import pytest
from pypdf import PdfReader

from octfl.evaluation.cases import Answers
from octfl.evaluation.measures import differences_of, measure
from octfl.evaluation.tally import Rubric, paired_moments
from octfl.models.referral import Referral
from tests.reporting.test_report import site, stored

pytestmark = pytest.mark.browser
SHORT = ["AMD", "DME", "ERM", "NO", "RAO", "RVO", "VID"]
LONG = [f"Central_serous_chorioretinopathy {i}" for i in range(12)]
VERDICTS = {"St_Elsewhere_University_Hospitals_Trust": "noisy", "b": "clean", "c": "undetermined", "d": "clean"}
_CUT_OFF = """() => [...document.querySelectorAll("body :not(svg *)")].filter((e) => e.checkVisibility() && (
    e.getBoundingClientRect().right > innerWidth || (e.clientWidth && e.scrollWidth > e.clientWidth + 1)
)).map((e) => e.outerHTML.slice(0, 80))"""
_CROWDED = """() => [...document.querySelectorAll(".matrix th[scope=col]")].filter((e) => {
    const text = document.createRange();
    text.selectNodeContents(e.querySelector("span"));
    const [inner, outer] = [text.getBoundingClientRect(), e.getBoundingClientRect()];
    const lines = new Set([...text.getClientRects()].map((line) => Math.round(line.top + line.left)));
    return lines.size > 1 || inner.left < outer.left || inner.right > outer.right;
}).map((e) => e.outerHTML)"""
_UNNAMED = """() => [...document.querySelectorAll(".rows tbody td:not(.long)")].filter((e) => !e.checkVisibility() || (
    !e.closest("table").tHead.checkVisibility() && getComputedStyle(e, "::before").content === "none"
)).map((e) => e.outerHTML)"""


def evaluation_with(classes):
    rng = np.random.default_rng(0)
    answers = Answers(rng.dirichlet(np.ones(len(classes)), 300), np.arange(300) % len(classes), np.arange(300))
    rubric = Rubric(classes, classes, Referral(classes[:2], 0.3, 0.95))
    scores = measure(answers, rubric)
    differences = differences_of(paired_moments([answers] * 2, [rubric] * 2, [[], []]), [rubric] * 2)
    return {
        "pooled": scores,
        "sites": dict.fromkeys(VERDICTS, scores),
        "subgroups": {"device": {"Heidelberg Spectralis": scores}},
        "bases": dict.fromkeys(VERDICTS, "external"),
        "comparison": {"scores": scores, "differences": differences},
    }


@pytest.fixture
def report(browser, tmp_path):
    """Opens the report of a run with every table. Site `i`'s matrix begins with 700 + i and ends with 900 + i."""

    def opened(classes):
        table = [[1234 if a == b else 56 for b in classes] for a in classes]
        score = {"basis": "left_out", "accuracy": 0.9, "samples": 12345, "withheld": 4, "confusion": table}
        sites = {}
        for i, (name, verdict) in enumerate(VERDICTS.items()):
            counts = {a: dict(zip(classes, row, strict=True)) for a, row in zip(classes, table, strict=True)}
            counts[classes[0]][classes[0]], counts[classes[-1]][classes[-1]] = 700 + i, 900 + i
            evidence = {"recorded_as": counts, "noise_rate": 0.25, "log_likelihood_gain": 31.5}
            sites[name] = site(verdict, samples=12345, score=score, evidence=evidence)
        estimate = {"value": 0.9, "low": 0.8, "high": 0.95}
        of_class = {"samples": 9, "patients": 5} | dict.fromkeys(("sensitivity", "specificity", "auroc"), estimate)
        stored(
            tmp_path,
            [{"loss": 1, "site_loss": dict.fromkeys(sites, 1), "site_share": dict.fromkeys(sites, 0.25)}] * 3,
            classes=classes,
            sites=sites,
            test={"accuracy": 0.9, "macro_f1": 0.9},
            test_confusion=table,
            evaluation=evaluation_with(classes),
            test_detail=of_class | {"accuracy": estimate, "classes": dict.fromkeys(classes, of_class)},
            missing=[{"round": 2, "site": "b", "reason": "it was not connected to the server"}],
        )
        page.goto((tmp_path / "report.html").as_uri())
        return page

    with browser.new_page() as page:
        yield opened


@pytest.mark.parametrize("classes", [SHORT, LONG], ids=["7 short names", "12 long names"])
def test_all_can_be_read_on_a_phone_and_on_paper(report, classes):
    page = report(classes)
    for media, width in [*(("screen", width) for width in (320, 390, 630, 830, 900, 1200)), ("print", 703)]:
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert not (faults := [fault for check in (_CUT_OFF, _CROWDED, _UNNAMED) for fault in page.evaluate(check)]), (
            f"at {width} px: {faults}"
        )

    sheets = [sheet.extract_text() for sheet in PdfReader(io.BytesIO(page.pdf(format="A4"))).pages]
    for i in range(len(VERDICTS)):
        assert [f"{900 + i}" in text for text in sheets if f"{700 + i}" in text] == [True]
    assert "31.5" in "".join(sheets)


def test_a_site_has_its_badges_colour_in_the_charts_and_statistics_wait_behind_details(report):
    page = report(SHORT)
    for name, verdict in VERDICTS.items():
        badge = page.locator(f"#sites .badge.{verdict}").first.evaluate("e => getComputedStyle(e).color")
        lines = page.locator("#training g").filter(has_text=f"{name} ({verdict})").locator(".line")
        assert set(lines.evaluate_all("all => all.map(e => getComputedStyle(e).stroke)")) == {badge}
    markers = (
        page.locator("#training .legend")
        .first.locator(".marker")
        .evaluate_all("all => all.map(e => e.getAttribute('d'))")
    )
    assert len(set(markers[:4])) == 4

    shown = page.inner_text("body")
    assert "likelihood" not in shown.lower()
    top = shown.partition("Each hospital's own score")[0]
    assert not [word for word in ("engine", "flagged") if word in top]

"""A real run's report, in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
import tiny
from playwright.sync_api import sync_playwright
from troubles import start

from training.reporting.report import write_report

pytestmark = pytest.mark.slow

SCRIPT = "<script>document.title='ran'</script><img src=x.png onerror=\"document.title='ran'\">"
DESKTOP, PHONE = 1280, 390


@pytest.fixture(scope="module")
def chromium():
    found = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH: apt-get install chromium")
    return found


@pytest.fixture(scope="module")
def reports():
    return []


@pytest.fixture
def report(chromium, reports, stage_settings, tmp_path):
    """Of one run for all the tests. It starts inside the first, whose working folder and caches are isolated."""
    if not reports:
        rows = [row | {"prompt": row["prompt"].replace("Human: ", f"Human: {SCRIPT} ")} for row in tiny.pairs(90)]
        rows += [rows[0] | {"chosen": " " + "unbroken" * 15}] * 3
        settings = stage_settings("train") | {"output_dir": str(tmp_path / "run"), "max_prompt_seq_len": 200}
        settings |= {"data_path": [tiny.write_rows(tmp_path / "pairs.jsonl", rows)], "max_seq_len": 256}
        start(**settings, dedup=True, data_order="d3", d3_window=3, eval_fraction=0.3)
        # So that one page has the sections of both of D3's ways.
        start(**stage_settings("sft"), d3_solver="balanced", d3_window=3, output_dir=str(tmp_path / "batches"))
        shutil.copy(tmp_path / "batches/d3_windows.jsonl", tmp_path / "run/sft")
        write_report(tmp_path / "run")
        reports.append(tmp_path / "run/report.html")
    return reports[0]


@contextmanager
def opened(chromium, path, width=DESKTOP, **options):
    """The page, what it has asked for, and what the browser has complained of."""
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        yield page, requests, complaints


def test_a_script_in_a_prompt_is_shown_and_not_run_even_without_the_security_policy(chromium, report):
    with opened(chromium, report, bypass_csp=True) as (page, requests, _):
        assert page.title() == "run: d3-rlhf report"
        assert page.locator("script, [onerror]").count() == 0
        assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
        for section in ("answers", "suspects", "duplicates"):
            assert page.locator(f"#{section}").get_by_text(SCRIPT).first.is_visible()


def test_the_security_policy_would_stop_a_script_that_got_in(chromium, report, tmp_path):
    (tampered := tmp_path / "tampered.html").write_text(report.read_text().replace("<main>", f"<main>{SCRIPT}"))
    for bypass in (False, True):
        with opened(chromium, tampered, bypass_csp=bypass) as (page, _, _):
            assert (page.title() == "ran") == bypass


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_every_section_is_drawn_and_fits_the_screen(chromium, report, width):
    with opened(chromium, report, width) as (page, _, complaints):
        assert complaints == []
        assert page.locator(".badge").inner_text() == "finished"
        sections = page.eval_on_selector_all("section", "all => all.map(each => each.id)")
        assert " ".join(sections) == "results warnings curves answers audit suspects order data duplicates time"
        lines = page.eval_on_selector_all(
            "#curves .chart", "all => all.map(each => each.querySelector('.series path').getBoundingClientRect().width)"
        )
        assert len(lines) > 12
        assert min(lines) > 100
        assert page.eval_on_selector(".series path", "line => getComputedStyle(line).stroke") != "none"
        assert page.eval_on_selector(".heat img", "image => [image.naturalWidth, image.width > 100]") == [3, True]
        assert page.evaluate("document.documentElement.scrollWidth") == width
        too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.innerText)"
        assert page.eval_on_selector_all(".card, .text", too_wide) == []

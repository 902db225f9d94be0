"""The HTML report, in a real browser."""

import shutil
from dataclasses import replace

import pytest

pytest.importorskip("playwright")

from nets import mlp, rows
from playwright.sync_api import sync_playwright
from views.reports import gelu_report, hostile_report

import stillsame
from stillsame.report.exhibit import LayerGap

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and afterwards holds that it asked for nothing and logged nothing."""
    trouble, file = [], tmp_path / "report.html"

    def opened(report, **options):
        file.write_text(report.to_html(), encoding="utf-8")
        page = browser.new_page(**options)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda r: r.url.startswith(("data:", file.as_uri())) or trouble.append(r.url))
        page.goto(file.as_uri())
        return page

    yield opened
    assert trouble == []


def layer(page, path):
    return page.locator(f'li[data-name^="{path} "]')


def test_verdict_cause_and_fix_come_first_and_then_the_pictures(show):
    page = show(gelu_report())
    assert page.inner_text("h1") == "✗ Differs"
    assert page.locator("article dt").all_inner_texts()[:2] == ["Cause", "Fix"]
    assert page.locator("svg").count() == 2
    assert "first divergence" in page.locator("svg").first.text_content()
    assert "torch" in page.locator("section > :last-child").inner_text()


def test_the_tree_is_folded_but_for_the_fault_and_opens_by_keyboard(show):
    page = show(gelu_report())
    assert "at fault" in layer(page, "blocks.1.mlp.1").inner_text()
    assert not layer(page, "blocks.0.norm1").is_visible()
    layer(page, "blocks.0").locator("summary").first.press("Enter")
    assert layer(page, "blocks.0.norm1").is_visible()


def test_search_shows_what_matches_and_clearing_it_folds_again(show):
    page = show(gelu_report())
    page.get_by_label("Find a layer").fill("ATTN.q")
    assert page.inner_text("[role=status]") == "3 found"
    assert (layer(page, "blocks.2.attn.q").is_visible(), layer(page, "embed").is_visible()) == (True, False)
    page.get_by_label("Find a layer").fill("")
    assert (layer(page, "blocks.2.attn.q").is_visible(), layer(page, "embed").is_visible()) == (False, True)


def test_five_thousand_layers(show):
    report = gelu_report()
    blocks = tuple(
        LayerGap(
            f"b{i}",
            "Block",
            1e-4,
            1e-7,
            tuple(LayerGap(f"b{i}.l{j}", "Linear", 1e-4, 1e-7) for j in range(50)),
        )
        for i in range(100)
    )
    exhibit = replace(report.findings[0].exhibit, model=LayerGap("", "Net", 1e-4, 1e-7, blocks))
    page = show(replace(report, findings=[replace(report.findings[0], where="b70.l3", exhibit=exhibit)]))
    assert page.locator(".tree li").count() == 5101
    assert page.locator("svg *").count() < 500
    page.get_by_label("Find a layer").fill("b99.l49")
    assert layer(page, "b99.l49").is_visible()


def test_names_stay_text(show):
    page = show(hostile_report())
    assert page.evaluate("window.pwned") is None
    assert "<script>window_pwned=1</script>[red]|" in page.inner_text("article h2")
    assert "\\x1b[31m" in page.inner_text(".tree")


def test_a_clean_run_in_light_and_dark(show):
    report = stillsame.check(mlp(), rows(), checks="repeat,padding")
    pages = [show(report, color_scheme=scheme) for scheme in ("light", "dark")]
    assert pages[0].inner_text("h1") == "✓ Same: identical results"
    assert "skipped" in pages[0].inner_text("table")
    assert len({page.evaluate("getComputedStyle(report).backgroundColor") for page in pages}) == 2

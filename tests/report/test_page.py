import shutil

import pytest
from playwright.sync_api import sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*_QUIET, "--disable-sync"])


@pytest.fixture
def page(browser, folder, tmp_path):
    """The page on its own, away from the other files. Any error or request fails the test."""
    address = (tmp_path / "index.html").as_uri()
    shutil.copy(folder / "index.html", tmp_path)
    page, complaints = browser.new_page(offline=True), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on(
        "request", lambda request: request.url.startswith((address, "data:")) or complaints.append(request)
    )
    page.goto(address)
    yield page
    page.close()
    assert complaints == []


def test_a_cell_opens_to_its_sentence_evidence_and_commands(page):
    assert page.get_by_role("dialog").count() == 0
    page.locator(".matrix").get_by_role("button", name="wrong").first.click()
    shown = page.get_by_role("dialog").inner_text()
    assert "On call 2, the gradient for x is off." in shown
    assert "compiled forward runs\n7" in shown
    assert "gradgauge repro iou --backend jit_script --probe switch --size small --seed 0" in shown
    page.keyboard.press("Escape")
    assert page.get_by_role("dialog").count() == 0


def test_the_answer_names_the_fastest_that_is_right_and_not_the_fastest(page):
    assert page.locator(".picks .pick").all_inner_texts() == ["inductor", "inductor"]
    assert "no win: wrong on switch" in page.locator(".line", has_text="jit_script").first.inner_text()
    assert "On call 2" in page.locator("#answer .faults").inner_text()


def test_every_figure_is_inside_the_page(page, folder):
    widths = page.locator("figure img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == len(list(folder.glob("figures/*.svg"))) > 0
    assert all(widths)


def test_a_users_text_stays_text(page):
    page.locator(".matrix").get_by_role("button", name="error").click()
    shown = page.get_by_role("dialog").inner_text()
    assert "<img src=x onerror=alert(1)>" in shown
    assert "</div><script>console.error('ran')</script>" in shown


def test_the_filters_narrow_the_matrix(page):
    page.get_by_label("Faults only").check()
    assert page.locator(".line:visible").count() == 3
    page.get_by_label("Filter the matrix").fill("large")
    assert page.locator(".line:visible th").all_inner_texts() == ["jit_script"]


def test_changed_verdicts_are_listed_for_each_file(page):
    assert page.locator("#changes tbody tr").first.locator(".chip").all_inner_texts() == ["✓ ok", "✗ wrong"]
    assert "old: torch 2.8.0 on cpu, commit abc1234" in page.locator("#changes").inner_text()

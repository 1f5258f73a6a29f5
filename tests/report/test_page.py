import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from gradgauge import load_results
from gradgauge.probes import PROBES
from gradgauge.report.page import page as render
from gradgauge.report.runs import Run
from gradgauge.report.summary import Summary

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 740}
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


def page_width(page):
    return page.evaluate("document.documentElement.scrollWidth")


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_first_screen_is_the_grid_and_a_square_opens_to_its_command(page, screen):
    page.set_viewport_size(screen)
    assert page.locator("main section").evaluate_all("all => all.map(each => each.id)")[:2] == [
        "answer",
        "changes",
    ]
    assert page_width(page) == screen["width"]
    squares = page.locator(".grid tr", has_text="iou size=small").locator(".square")
    assert [text.split()[-2:] for text in squares.all_inner_texts()] == [
        ["ok", "1x"],
        ["ok", "2.00x"],
        ["wrong", "9.00x"],
    ]
    assert squares.locator("s").all_inner_texts() == ["9.00x"]
    box = squares.last.bounding_box()
    assert box["x"] + box["width"] <= screen["width"] and box["y"] + box["height"] <= screen["height"]
    squares.last.click()
    dialog = page.get_by_role("dialog")
    assert "gradgauge run scenario=iou backend=jit_script probe=switch" in dialog.inner_text()
    assert dialog.evaluate("each => each.scrollWidth <= each.clientWidth && each.offsetWidth < innerWidth")
    dialog.get_by_role("button", name="wrong").click()
    assert "gradgauge repro iou" in page.get_by_role("dialog").last.inner_text()


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_every_backend_and_probe_fit_the_screens_width(page, results, screen):
    cell, timing = results.cells[1], results.timings[1]
    backends, probes = [f"inductor_variant_{n}" for n in range(21)], [*PROBES, *map(str, range(8))]
    rows = [replace(cell, backend=backend, probe=probe) for backend in backends for probe in probes]
    wide = replace(results, cells=tuple(rows), timings=tuple(replace(timing, backend=b) for b in backends))
    page.set_viewport_size(screen)
    page.goto("about:blank")  # or the first page's script would still hold its names
    page.set_content(render(Summary.of(wide), [], [Run("wide", wide)]))
    assert page_width(page) == screen["width"]
    edges = page.locator(".square").evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")
    assert len(edges) == 21 and max(edges) <= screen["width"]
    assert page.locator(".matrix thead th").count() == len(probes) + 2
    assert page.locator(".grid").inner_text().count("★") == 1


def test_no_backend_is_called_the_fastest_while_another_was_not_tried(page):
    assert "★" not in page.locator(".grid").inner_text() + page.locator(".matrix").inner_text()
    page.locator(".square.best").first.click()
    assert "The best of the backends tried. Not tried: a_backend" in page.get_by_role("dialog").inner_text()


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
    assert "On call 2" in page.locator("#faults").inner_text()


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
    assert page.locator("#changes thead th").all_inner_texts()[1:] == ["torch 2.8.0", "torch 2.13.0"]
    page.locator("#changes").get_by_role("button", name="ok").first.click()
    assert "measured with\ntorch 2.8.0" in page.get_by_role("dialog").inner_text()
    assert "old: torch 2.8.0 on cpu, commit abc1234" in page.locator("#changes").inner_text()


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_grid_of_the_committed_matrix_is_legible(page, request, screen):
    matrix = load_results(request.config.rootpath / "results/full.json")
    shown = replace(
        matrix, cells=tuple(cell for cell in matrix.cells if cell.scenario == "forces"), timings=()
    )
    page.set_viewport_size(screen)
    page.goto("about:blank")
    page.set_content(render(Summary.of(shown), [], [Run("full", shown)]))
    assert page_width(page) == screen["width"]
    assert (
        page.locator(".square > *").evaluate_all("all => all.filter(x => x.scrollWidth > x.clientWidth)")
        == []
    )
    assert "second_order" in page.locator(".square[title^='inductor:']").inner_text()
    assert "first_order" not in page.locator(".square[title^='export:']").inner_text()
    assert "tensorrt" not in page.locator(".grid").text_content()
    assert "tensorrt_aot" in page.get_by_text("Unavailable on this machine").inner_text()

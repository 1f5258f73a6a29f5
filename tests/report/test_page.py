import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

from gradgauge import load_results
from gradgauge.report.page import page as render
from gradgauge.report.page.content import glossary
from gradgauge.report.runs import merged
from gradgauge.report.summary import Summary
from gradgauge.results import Verdict
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.uses import USES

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
    page.wait_for_selector("main h2")
    yield page
    page.close()
    assert complaints == []


def go(page, action):
    """Views are drawn after the address has changed."""
    before = page.url
    action()
    page.wait_for_function(
        "old => location.href != old && document.querySelector('main').dataset.address == location.hash",
        arg=before,
    )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page.locator("main").inner_text()


def follow(page, link, hand):
    """By keyboard, the link must be one that Tab reaches."""
    if hand == "pointer":
        return go(page, link.first.click)
    for _ in range(40):
        if link.first.evaluate("each => each == document.activeElement"):
            return go(page, lambda: page.keyboard.press("Enter"))
        page.keyboard.press("Tab")
    raise AssertionError("Tab does not reach it")


def ask(page, question, hand="pointer"):
    page.reload()
    page.wait_for_selector("main h2")
    return follow(page, page.get_by_role("link", name=question), hand)


@pytest.fixture(params=[(LAPTOP, "pointer"), (PHONE, "pointer"), (LAPTOP, "keyboard")], ids=str)
def hand(request, page):
    page.set_viewport_size(request.param[0])
    return request.param[1]


def test_what_to_use_is_the_fastest_that_is_right_and_not_the_fastest(page, hand):
    shown = ask(page, "What should I use?", hand)
    assert page.locator(".pick").all_inner_texts() == ["inductor"]
    assert "pays back after 4,000 steps" in shown and "compiled = torch.compile(model)" in shown
    assert page.locator(".grid s").all_inner_texts() == ["9.00x"]
    go(page, lambda: page.get_by_label("Size").select_option("small"))
    page.reload()
    assert "do not hold for real models" in page.locator("main:has(h2)").inner_text()
    assert "The best of the backends tried. Not tried: a_back" in follow(page, page.locator(".pick a"), hand)


def test_a_red_cell_gives_its_cause_its_commands_and_what_to_use_instead(page, hand):
    ask(page, "Why is this red?", hand)
    shown = follow(page, page.locator(".faults .silent"), hand)
    assert "On call 2, the gradient for x is off." in shown
    assert "gradgauge repro iou --backend jit_script --probe switch --size small --seed 0" in shown
    assert "Use inductor at 2.00x" in shown
    assert page.url.endswith("#cell?row=iou,seed:0,size:small&backend=jit_script&probe=switch")
    assert "Why is this red?" in go(page, page.go_back)


def test_an_upgrade_has_releases_in_order_and_each_change_marked(page, hand):
    shown = ask(page, "Should I upgrade torch?", hand)
    own = page.locator(".changes table").last
    assert own.locator("thead th").all_text_contents()[1:] == ["torch 2.8.0", "torch 2.13.0"]
    assert own.locator("tbody tr").first.locator("td").all_text_contents() == ["✓ ok", "✗ wrongworse"]
    assert "old: torch 2.8.0 on cpu, commit abc1234" in shown
    assert page.locator(".corpus .worse").count() > 0 < page.locator(".corpus .better").count()
    follow(page, own.locator(".chip"), hand)
    assert "torch 2.8.0 on cpu" in page.locator("main details").text_content()


def test_scaling_gives_each_backends_speed_at_each_size(page, hand):
    ask(page, "How does it scale?", hand)
    assert page.locator(".scale thead th").all_text_contents()[1:] == ["small", "large"]
    assert page.locator(".scale tr", has_text="inductor").locator("td").all_text_contents() == ["2.00x"] * 2
    assert "Eager's step, in the same rounds\n1 ms" in follow(page, page.locator(".speed"), hand)


def test_the_filters_give_one_backends_faults_and_say_when_nothing_matches(page):
    ask(page, "Why is this red?")
    go(page, lambda: page.get_by_label("Backend").select_option("jit_script"))
    assert page.locator(".faults li").count() == 2
    page.get_by_label("Search").fill("nothing like it")
    assert "No cell matches" in go(page, lambda: page.keyboard.press("Enter"))


def test_every_figure_is_inside_the_page(page, folder):
    ask(page, "Figures")
    widths = []
    for number in range(page.locator(".choices a").count()):
        follow(page, page.locator(".choices a").nth(number), "pointer")
        widths += page.locator("img").evaluate_all(
            "all => Promise.all(all.map(image => image.decode().then(() => image.naturalWidth)))"
        )
    assert len(widths) == len(list(folder.glob("figures/*.svg"))) > 0
    assert all(widths)


def test_a_users_text_stays_text(page):
    ask(page, "Why is this red?")
    shown = follow(page, page.locator(".faults .loud"), "pointer")
    assert "<img src=x onerror=alert(1)>" in shown
    assert "</div><script>console.error('ran')</script>" in shown


def test_every_built_in_name_is_explained():
    names = glossary()
    assert set(names["backends"]) == set(Catalog().files("backend"))
    assert set(names["verdicts"]) == set(Verdict) and set(names["uses"]) == set(USES)


@pytest.fixture(scope="module")
def published(request, tmp_path_factory):
    """The committed results, without the figures, which take a minute to draw."""
    runs = runpy.run_path(str(request.config.rootpath / "tools/build_site.py"))["published"]()
    file = tmp_path_factory.mktemp("published") / "index.html"
    file.write_text(render(Summary.of(merged(runs)), [], runs), encoding="utf-8")
    return file


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_every_view_of_the_committed_results_fits_the_screen(page, published, tmp_path, screen):
    shutil.copy(published, tmp_path)
    page.set_viewport_size(screen)
    for question in (
        "Why is this red?",
        "Should I upgrade torch?",
        "How does it scale?",
        "What should I use?",
    ):
        ask(page, question)
    assert page.evaluate("document.querySelectorAll('*').length") < 5000
    for size in ("small", "large"):
        go(page, lambda size=size: page.get_by_label("Size").select_option(size))
        assert (
            page.locator(".square").evaluate_all("all => all.filter(x => x.scrollWidth > x.clientWidth)")
            == []
        )


def test_a_command_that_is_copied_from_the_page_gives_its_verdict_again(page, published, tmp_path):
    shutil.copy(published, tmp_path)
    page.reload()
    cell = (
        "row=finetune_head,device:cpu,dtype:float32,seed:0,size:small&backend=fuser_onednn&probe=first_order"
    )
    go(page, lambda: page.evaluate("hash => { location.hash = hash }", f"#cell?{cell}"))
    verdict = page.locator("section .chip").first.inner_text().partition(" ")[2].replace(" ", "_")
    page.get_by_role("button", name="Copy").first.click()
    _, *words = shlex.split(page.evaluate("getSelection().toString()"))
    subprocess.run([sys.executable, "-m", "gradgauge", *words, "timing=false"], cwd=tmp_path, check=False)
    assert [cell.verdict for cell in load_results(*tmp_path.glob("outputs/*")).cells] == [verdict]

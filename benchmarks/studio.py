"""Time the studio as its user sees it, in Chromium with the starter model, and take the README's screenshot.

python benchmarks/studio.py [IMAGE or DIR...] [--repeats 5]
python benchmarks/studio.py --screenshot docs/studio.jpg
"""

import shutil
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import tyro
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from slotrae import SlotRAE
from slotrae.evaluation.efficiency import get_peak_process_memory
from slotrae.pipelines.demo import SAMPLE_DIRECTORY
from slotrae.studio.launch import serve_studio

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic"]  # Playwright itself turns off Chromium's background traffic
_TIMEOUT_MS = 120_000
# Runs in the page, where no polling blurs the time. The second frame begins once the first has been painted.
_PAINT_TIMER_SCRIPT = """(selector) => {
    let start;
    for (const type of ["keydown", "change", "pointerup"])
        addEventListener(type, (event) => (start = event.timeStamp), true);
    window.shown = new Promise((resolve) => {
        const painted = () => requestAnimationFrame(() => resolve((performance.now() - start) / 1000));
        const watcher = new MutationObserver((records) => {
            if (!records.some(({ target }) => target.matches(selector))) return;
            watcher.disconnect();
            requestAnimationFrame(painted);
        });
        watcher.observe(document.body, { subtree: true, attributeFilter: ["data-step", "data-selection"] });
    });
}"""


def find_chromium() -> str | None:
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=find_chromium(), args=_CHROMIUM_FLAGS) as browser,
    ):
        yield browser


def wait_until_idle(page: Page, image_count: int) -> list[Locator]:
    """Wait until this many images are shown and none is being worked on."""
    expect(page.locator(".panel[data-step][aria-busy=false]")).to_have_count(image_count, timeout=_TIMEOUT_MS)
    return page.locator(".panel").all()


def get_page_point(panel: Locator, x: float, y: float) -> tuple[float, float]:
    """Where in the window a point of an image lies, given as fractions of its sides."""
    box = panel.locator(".content").bounding_box()
    assert box is not None
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def drag(page: Page, start: tuple[float, float], end: tuple[float, float]) -> None:
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def measure_until_painted(page: Page, action: Callable[[], None], selector: str = ".panel") -> float:
    page.evaluate(_PAINT_TIMER_SCRIPT, selector)
    action()
    wait_until_idle(page, 1)
    if errors := page.locator("#messages p").all_inner_texts():
        raise SystemExit(errors[0])
    return page.evaluate("shown")


def measure_latencies(page: Page, path: Path) -> tuple[float, ...]:
    """Seconds from choosing a file to its masks, from a click to its two outlines, and from Delete to the image."""
    upload = measure_until_painted(page, lambda: page.set_input_files("#files", path))
    panel = page.locator(".panel")
    outline = measure_until_painted(page, lambda: page.mouse.click(*get_page_point(panel, 0.3, 0.7)))
    refined = measure_until_painted(
        page, lambda: page.mouse.click(*get_page_point(panel, 0.5, 0.5)), "[data-selection=refined]"
    )
    removal = measure_until_painted(page, lambda: page.keyboard.press("Delete"))
    page.get_by_label("Close").click()
    expect(page.locator(".panel")).to_have_count(0)
    return upload, outline, refined, removal


def take_screenshot(page: Page, out: Path) -> None:
    """The cup, selected by a box and dragged from one sample into the other."""
    coffee, rocket = wait_until_idle(page, 2)
    drag(page, get_page_point(coffee, 0.27, 0.03), get_page_point(coffee, 0.7, 0.78))
    wait_until_idle(page, 2)
    drag(page, get_page_point(coffee, 0.48, 0.3), get_page_point(rocket, 0.76, 0.5))
    wait_until_idle(page, 2)
    page.keyboard.press("Escape")
    coffee.locator(".stage").focus()
    wait_until_idle(page, 2)
    page.screenshot(path=out)


def main(
    images: tuple[Path, ...] = (), /, repeats: int = 5, screenshot: Path | None = None, selector: str | None = None
) -> None:
    """Print the times for each image, repeated, or for all those of a directory in turn; or write a screenshot."""
    samples = [SAMPLE_DIRECTORY / "coffee.jpg", SAMPLE_DIRECTORY / "rocket.jpg"]
    with (
        serve_studio(samples if screenshot else (), SlotRAE.from_pretrained(), selector=selector) as (address, _),
        launch_chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(address)
        if screenshot:
            take_screenshot(page, screenshot)
            return
        print("| Images | Upload to masks | Click to outline | Click to refined | Delete to image | Peak memory |")
        print("|---" * 6 + "|")
        for path in images or samples:
            paths = sorted(path.iterdir()) if path.is_dir() else [path] * repeats
            columns = zip(*(measure_latencies(page, each) for each in paths), strict=True)
            cells = [
                f"first {each[0]:.2f} s, median {statistics.median(each):.2f}, worst {max(each):.2f}"
                for each in columns
            ]
            print(f"| {path.name} | {' | '.join(cells)} | {get_peak_process_memory() / 2**30:.2f} GiB |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)

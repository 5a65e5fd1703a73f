"""The studio in a real browser. Its downloads must equal the library's results for the same edits."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from studio import drag, find_chromium, get_page_point, launch_chromium, wait_until_idle

from slotrae import Scene, open_studio

pytestmark = pytest.mark.skipif(not (find_chromium() or os.environ.get("CI")), reason="Chromium is not on PATH")
expect.set_options(timeout=30_000)

RED, BLUE, BACKGROUND = (0.25, 0.5), (0.75, 0.5), (0.5, 0.1)  # points of `squares_path`


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, studio_url):
    """Also fails a test whose page throws, or sends a request to another origin."""
    with browser.new_context(viewport={"width": 1280, "height": 900}, has_touch=True) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url.removeprefix("blob:")))
        page.goto(studio_url)
        yield page
    assert not errors
    assert all(url.startswith(studio_url) for url in requests)


@pytest.fixture
def panel(page, squares_path):
    return upload_images(page, squares_path)[0]


@pytest.fixture
def swipe(page):
    """Returns a function that moves one finger along each (start, end) pair at the same time."""
    session = page.context.new_cdp_session(page)

    def swipe(*paths):
        for index, fraction in enumerate(np.linspace(0, 1, 6)):
            positions = [np.add(start, fraction * np.subtract(end, start)) for start, end in paths]
            points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(positions)]
            session.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if index else "touchStart", "touchPoints": points}
            )
        page.wait_for_timeout(150)  # a finger that rests before it lifts starts no fling
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        wait_for_panels(page)

    return swipe


@pytest.fixture
def download_file(page, tmp_path):
    def download_file(panel, kind):
        panel.get_by_text("Download").click()
        with page.expect_download() as download:
            panel.locator(f"[data-action={kind}]").click()
        download.value.save_as(path := tmp_path / "saved" / download.value.suggested_filename)
        return path

    return download_file


def upload_images(page, *paths):
    before = page.locator(".panel").count()
    page.set_input_files("#files", paths)
    return wait_until_idle(page, before + len(paths))


def wait_for_panels(page):
    wait_until_idle(page, page.locator(".panel").count())


def click_image(panel, point, modifier=None):
    box = panel.locator(".content").bounding_box()
    position = {"x": point[0] * box["width"], "y": point[1] * box["height"]}
    panel.locator(".content").click(position=position, modifiers=[modifier] if modifier else [])


def drag_image(panel, start, end, target=None):
    drag(panel.page, get_page_point(panel, *start), get_page_point(target or panel, *end))
    wait_for_panels(panel.page)


def filter_selected(panel, *points):
    """Return those of `points` at which the page displays the selection, once it is idle."""
    wait_for_panels(panel.page)
    is_in_fill = """(path, [x, y]) => {
        const { width, height } = path.ownerSVGElement.viewBox.baseVal;
        return path.isPointInFill(new DOMPoint(x * width + 0.25, y * height + 0.25));
    }"""
    return [point for point in points if panel.locator(".fill").evaluate(is_in_fill, list(point))]


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_for_panels(page)


def is_same_image(path, image):
    return np.array_equal(Image.open(path), image)


def test_browser_reaches_the_page_through_the_redirect_file(browser, two_image_paths, tiny_model, monkeypatch, capsys):
    def open_browser(argument):
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(argument)
            (panel,) = wait_until_idle(page, 1)
            assert page.url == capsys.readouterr().out.strip() and context.cookies() == []
            panel.get_by_text("Download").click()
            expect(panel.locator("[data-action=scene]")).to_contain_text("includes the original image")
        raise KeyboardInterrupt

    monkeypatch.setattr("webbrowser.open", open_browser)
    open_studio(two_image_paths[0], tiny_model)


def test_from_upload_to_download(page, panel, download_file, squares_path, tiny_model):
    selection = tiny_model.select(tiny_model.encode(squares_path), [(40, 50)])
    click_image(panel, (0.253, 0.505))
    assert is_same_image(download_file(panel, "cutout"), selection.scene.cut_out(selection.slot))
    press_keys(page, "Delete")
    removed = selection.scene.remove(selection.slot)
    assert is_same_image(download_file(panel, "image"), tiny_model.render(removed))
    assert is_same_image(download_file(panel, "masks"), removed.labels % 256)
    press_keys(page, "s", "b")
    expect(panel.locator(".before")).to_be_visible()
    press_keys(page, "Control+z", "Control+z")
    expect(panel.locator(".before")).to_be_hidden()
    assert is_same_image(download_file(panel, "image"), removed.photo)
    press_keys(page, "Control+Shift+z", "Control+Shift+z")

    _, reopened = upload_images(page, download_file(panel, "scene"))
    assert Scene.load(download_file(reopened, "scene")).seed == 1
    assert is_same_image(download_file(reopened, "image"), tiny_model.render(removed, seed=1))


def test_clicks_and_boxes_replace_add_and_subtract(page, panel):
    steps = [
        (RED, None, [RED]),
        (BLUE, "Shift", [RED, BLUE]),
        (RED, "Alt", [BLUE]),
        (RED, None, [RED]),
        (BLUE, "Shift", [RED, BLUE]),
        (BLUE, "Shift", [RED]),
    ]
    for point, modifier, expected in steps:
        click_image(panel, point, modifier)
        assert filter_selected(panel, RED, BLUE, BACKGROUND) == expected
    drag_image(panel, (0.9, 0.75), (0.6, 0.25))
    assert filter_selected(panel, RED, BLUE, BACKGROUND) == [BLUE]
    press_keys(page, "Escape")
    assert filter_selected(panel, RED, BLUE) == []


def test_key_cycles_the_candidates(page, panel, monkeypatch):
    left_half = (torch.arange(160) < 80).expand(100, -1)
    monkeypatch.setattr("slotrae.studio.selecting.predict_candidates", lambda *_: [left_half, ~left_half])
    click_image(panel, RED)
    page.keyboard.press("c")
    assert filter_selected(panel, RED, BLUE) == [BLUE]
    expect(page.get_by_role("status")).to_contain_text("Outline 2 of 2")
    panel.get_by_text("Next outline").tap()
    assert filter_selected(panel, RED, BLUE) == [RED]


def test_brush_and_eraser_follow_zoom_and_pan(page, panel, download_file):
    before = get_page_point(panel, *RED)
    page.mouse.move(*before)
    for _ in range(2):
        page.mouse.wheel(0, -150)
    expect(panel.get_by_label("Fit")).to_have_text("200%")
    assert get_page_point(panel, *RED) == pytest.approx(before, abs=2)
    page.keyboard.down("Space")
    drag(page, before, np.add(before, (60, 40)))
    page.keyboard.up("Space")
    assert get_page_point(panel, *RED) == pytest.approx(np.add(before, (60, 40)), abs=2)

    press_keys(page, "d", "]")
    drag_image(panel, (0.2, 0.5), (0.4, 0.5))
    press_keys(page, "e")
    drag_image(panel, (0.3, 0.4), (0.3, 0.6))
    press_keys(page, "Delete", "0")
    expect(panel.get_by_label("Fit")).to_have_text("100%")
    vacated = Scene.load(download_file(panel, "scene")).labels == -1
    assert vacated[50, [28, 36, 48, 60, 68]].tolist() == [False, True, False, True, False]
    assert vacated[:, 36].sum() == pytest.approx(3, abs=1)


def test_dragging_moves_resizes_and_copies(page, panel, download_file, two_image_paths):
    _, square = upload_images(page, two_image_paths[1])
    click_image(panel, RED)
    wait_for_panels(page)
    drag_image(panel, RED, (0.5, -0.1))  # beside the image, but inside its stage
    expect(panel.get_by_text("Undo")).to_be_disabled()

    page.get_by_label("Drawn from slots").check()
    drag_image(panel, RED, (0.5, 0.5), square)
    copied = Scene.load(download_file(square, "scene"))
    (layer,) = copied.layers
    assert not layer.own_pixels and copied.object_at(48, 48) == layer.numbers

    page.get_by_label("Own pixels").check()
    drag_image(panel, RED, (0.5, 0.6))
    moved = Scene.load(download_file(panel, "scene"))
    (layer,) = moved.layers
    assert layer.own_pixels and moved.centre(layer.numbers) == pytest.approx((80, 60), abs=2)

    handle = panel.locator(".handle").bounding_box()
    corner = np.array([handle["x"] + handle["width"] / 2, handle["y"] + handle["height"] / 2])
    drag(page, corner, (corner + get_page_point(panel, 0.5, 0.6)) / 2)
    assert Scene.load(download_file(panel, "scene")).layers[0].zoom == pytest.approx(0.5, abs=0.05)
    expect(page.locator("#floating canvas")).to_have_count(0)


def test_input_during_an_edit_is_applied_in_order_and_survives_a_reload(
    page, panel, download_file, pause_model, two_image_paths
):
    click_image(panel, RED)
    with pause_model():
        page.keyboard.press("-")
        click_image(panel, BLUE)
        for key in ("Delete", "Control+z", "Control+Shift+z"):
            page.keyboard.press(key)
        with page.expect_response(lambda response: '"revision":6' in (response.request.post_data or "")):
            page.keyboard.press("Control+Shift+z")
        page.set_input_files("#files", two_image_paths[0])
        expect(page.locator(".panel")).to_have_count(2)
        page.reload()
        expect(page.locator(".progress span")).to_have_text(["Resizing…", "Finding objects…"])
        expect(page.locator("#welcome")).to_be_hidden()
    panel, _ = wait_until_idle(page, 2)
    scene = Scene.load(download_file(panel, "scene"))
    assert scene.labels[50, 120] == -1 and scene.at(40, 50) in scene.layers[0].numbers


def test_closing_during_the_first_edit_asks(page, panel, pause_model):
    questions = []
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    click_image(panel, RED)
    with pause_model():
        page.keyboard.press("Delete")
        panel.get_by_label("Close").click()
    wait_until_idle(page, 1)
    assert questions == ["Close squares.png and discard its edits?"]


@pytest.mark.parametrize("action", ["image", "close"])
def test_stale_tab_cannot_download_or_close(page, panel, studio_url, action):
    downloads, other_page = [], page.context.new_page()
    page.on("download", lambda download: downloads.append(download))
    other_page.goto(studio_url)
    (other_panel,) = wait_until_idle(other_page, 1)
    click_image(other_panel, RED)
    press_keys(other_page, "Delete")

    panel.locator(f"[data-action={action}]").dispatch_event("click")  # without the focus that would refresh the page
    expect(page.get_by_role("alert")).to_contain_text("changed in another window")
    expect(panel).to_have_attribute("data-step", other_panel.get_attribute("data-step"))
    assert not downloads


def test_touch_scrolls_selects_paints_and_zooms(page, panel, swipe, two_image_paths):
    page.set_viewport_size({"width": 400, "height": 800})
    upload_images(page, *two_image_paths)
    page.evaluate("scrollTo(0, 0)")
    start = get_page_point(panel, *RED)
    swipe((start, np.subtract(start, (0, 60))))
    assert page.evaluate("scrollY") > 0 and filter_selected(panel, RED) == []

    page.evaluate("scrollTo(0, 0)")
    for tool, point, expected in [("Select", RED, [RED]), ("Add", BLUE, [RED, BLUE]), ("Subtract", RED, [BLUE])]:
        page.get_by_role("radio", name=tool).tap()
        page.touchscreen.tap(*get_page_point(panel, *point))
        assert filter_selected(panel, RED, BLUE) == expected
    for tool, start, end, expected in [
        ("Box", (0.1, 0.25), (0.4, 0.75), [RED]),
        ("Brush", RED, BLUE, [RED, BLUE]),
        ("Eraser", (0.25, 0.2), (0.25, 0.8), [BLUE]),
        ("Select", BLUE, (0.75, 0.9), []),
    ]:
        page.get_by_role("radio", name=tool).tap()
        swipe((get_page_point(panel, *start), get_page_point(panel, *end)))
        assert filter_selected(panel, RED, BLUE) == expected
    assert filter_selected(panel, (0.75, 0.9))
    panel.get_by_text("Deselect").tap()
    assert not filter_selected(panel, (0.75, 0.9))

    page.get_by_role("radio", name="Brush").tap()
    swipe(*[(get_page_point(panel, 0.5 + dx, 0.5), get_page_point(panel, 0.5 + 2 * dx, 0.5)) for dx in (-0.1, 0.1)])
    expect(panel.get_by_label("Fit")).to_have_text("200%")
    expect(panel).to_have_attribute("data-selection", "none")


def test_keyboard_draws_boxes_and_strokes(page, panel):
    expect(panel.locator(".stage")).to_be_focused()
    keys = ["r", *["ArrowRight"] * 5, *["ArrowUp"] * 12, "Space", *["ArrowRight"] * 15, *["ArrowDown"] * 24, "Enter"]
    for key in [*keys, "d", "Space", *["ArrowDown"] * 10, "Space"]:
        page.keyboard.press(key)
    assert filter_selected(panel, RED, BLUE, (0.9, 0.9)) == [BLUE, (0.9, 0.9)]


def test_every_message_stays_and_focus_is_kept(page, panel, two_image_paths):
    files = [{"name": f"{index}.png", "mimeType": "image/png", "buffer": b"text"} for index in range(6)]
    page.set_input_files("#files", files)
    expect(page.locator("#messages p")).to_have_count(6)
    page.get_by_label("Dismiss").first.press("Enter")
    expect(page.get_by_label("Dismiss").first).to_be_focused()
    page.get_by_text("Dismiss all").press("Enter")
    expect(panel.locator(".stage")).to_be_focused()

    upload_images(page, *two_image_paths)
    click_image(panel, RED)
    press_keys(page, "Tab")
    expect(panel.get_by_text("Remove")).to_be_focused()
    assert filter_selected(panel, RED) == [RED]


def test_dropped_directory_opens_its_images(page, two_image_paths, tmp_path):
    (tmp_path / "notes.txt").write_text("not an image")
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 600, "y": 400, "data": data})
    wait_until_idle(page, 2)
    expect(page.locator(".panel h2")).to_have_text(["square.png", "wide.png"])
    expect(page.locator("#messages p")).to_have_count(0)


def test_keyboard_only_editing_in_narrow_window(page, download_file, two_image_paths, tiny_model):
    page.set_viewport_size({"width": 320, "height": 640})
    wide, square = upload_images(page, *two_image_paths)
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    def tab_to(panel):
        for _ in range(40):
            page.keyboard.press("Tab")
            focused = page.locator(":focus").bounding_box()
            assert focused["y"] + focused["height"] <= page.locator("footer").bounding_box()["y"]
            if panel.locator(".stage:focus").count():
                return
        pytest.fail("Tab does not reach the image")

    expect(wide.locator(".stage")).to_be_focused()
    press_keys(page, "p", "ArrowLeft")
    parts = len(tiny_model.encode(two_image_paths[0]).labels.unique())
    expect(page.get_by_role("status")).to_contain_text(f"Part {parts} of {parts}")
    press_keys(page, "Space", "Control+c", "Shift+ArrowDown", "Escape")
    expect(wide.get_by_text("Undo")).to_be_disabled()
    press_keys(page, "Shift+ArrowRight", "Enter", "-")
    tab_to(square)
    press_keys(page, "Control+v")

    (layer,) = Scene.load(download_file(wide, "scene")).layers
    assert layer.zoom == pytest.approx(0.8)
    assert Scene.load(download_file(square, "scene")).added_slot_count == len(layer.numbers)


def test_edits_persist_across_slot_count_change_invalid_drop_and_reload(page, panel, download_file, two_image_paths):
    click_image(panel, RED)
    press_keys(page, "Delete")
    edited = np.array(Image.open(download_file(panel, "image")))

    panel.get_by_label("Slots").select_option("6")
    wait_until_idle(page, 1)
    split = Scene.load(download_file(panel, "scene"))
    assert len(split) == 6 and np.array_equal(split.photo, edited)
    press_keys(page, "Control+z")
    expect(panel.get_by_label("Slots")).to_have_value("")

    name = "<b>bold & co.png"
    drop = """([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["not an image"], name));
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(drop, [name, list(two_image_paths[1].read_bytes())])
    expect(page.get_by_role("alert")).to_contain_text(f"{name} is not a readable image")
    expect(wait_until_idle(page, 2)[1].get_by_role("heading")).to_have_text(name)

    page.reload()
    panel, dropped = wait_until_idle(page, 2)
    assert is_same_image(download_file(panel, "image"), edited)
    page.once("dialog", lambda dialog: dialog.dismiss())
    panel.get_by_label("Close").click()
    dropped.get_by_label("Close").click()
    expect(page.locator(".panel h2")).to_have_text(["squares.png"])

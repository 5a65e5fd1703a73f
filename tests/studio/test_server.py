"""The server's access control, request validation and startup."""

import io
import json
import logging
import re
import signal
import socket
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from PIL import Image

from slotrae import SlotRAEError, cli
from slotrae.studio import launch, routes, serialization
from slotrae.studio.launch import serve_studio


def send_request(base_url, path, body=None, **headers):
    """`path` is appended to the path of `base_url` as it is, not normalised as a browser would."""
    url = urlsplit(base_url)
    connection = HTTPConnection(url.netloc)
    connection.request("GET" if body is None else "POST", url.path.removesuffix("/") + path, body, headers)
    response = connection.getresponse()
    response.content = response.read()
    connection.close()
    return response


def upload_image(base_url, name, content, **headers):
    return send_request(base_url, f"/api/images?name={quote(name)}", content, **headers)


def wait_for_listing(base_url):
    """Return the listing once the server is idle, with all messages since it started."""
    version = 0
    while (listing := json.loads(send_request(base_url, f"/api/images?version={version}&wait=true").content))["busy"]:
        version = listing["version"]
    return json.loads(send_request(base_url, "/api/images?version=0").content)


def list_images(base_url):
    return wait_for_listing(base_url)["images"]


def open_image(base_url, name, content):
    assert upload_image(base_url, name, content).status == 202
    return list_images(base_url)[-1]


def post_change(base_url, image, **change):
    """Advances `image["revision"]` if the change is accepted."""
    body = json.dumps({"revision": image["revision"], "change": change})
    response = send_request(base_url, f"/api/images/{image['id']}", body)
    image["revision"] += response.status == 202
    return response


def download_file(base_url, image, kind):
    return send_request(base_url, f"/api/images/{image['id']}/download/{kind}?revision={image['revision']}")


def test_foreign_host_and_origin_are_rejected(studio_url, two_image_paths):
    port, content = urlsplit(studio_url).port, two_image_paths[0].read_bytes()
    hosts = [f"example.test:{port}", "localhost.example.test", "127.0.0.1.example.test", ""]
    origins = ["https://example.test", "null", f"http://127.0.0.1:{port + 1}"]
    for headers in [*({"Host": host} for host in hosts), *({"Origin": origin} for origin in origins)]:
        assert (
            send_request(studio_url, "/", **headers).status
            == upload_image(studio_url, "a.png", content, **headers).status
            == 403
        )
    assert list_images(studio_url) == []

    page = send_request(studio_url, "/", Host="localhost:9000", Origin="http://localhost:9000")
    assert page.status == 200 and "default-src 'self'" in page.headers["content-security-policy"]


def test_every_route_requires_the_token(studio_url, two_image_paths):
    content = two_image_paths[0].read_bytes()
    state = open_image(studio_url, "a.png", content)
    image, step = f"/api/images/{state['id']}", f"/api/steps/{state['state']['step']}"
    paths = ["/", "/main.js", "/api/images", f"{image}/before", f"{image}/download/scene?revision=0"]
    paths += [f"{step}/preview", f"{step}/labels"]
    url = urlsplit(studio_url)
    origin, token = f"http://{url.netloc}", url.path.strip("/")
    for invalid in (origin, f"{origin}/{token[:-1]}", f"{origin}/{token}0", f"{origin}/%C3%A9"):
        responses = [send_request(invalid, path) for path in paths]
        responses += [upload_image(invalid, "b.png", content), post_change(invalid, state, kind="reseed")]
        responses += [post_change(invalid, state, kind="close")]
        assert {response.status for response in responses} == {403}
        assert not any(token in f"{response.headers}{response.content}" for response in responses)
    assert list_images(studio_url) == [state]
    assert {send_request(studio_url, path).status for path in paths} == {200}


def test_each_server_has_its_own_token_and_never_logs_it(studio_url, tiny_model, caplog):
    caplog.set_level(logging.INFO)
    with serve_studio(model=tiny_model) as (other, _):
        list_images(other)
    assert urlsplit(other).path != urlsplit(studio_url).path
    assert urlsplit(other).path not in caplog.text


def test_server_listens_on_loopback_and_reports_port_in_use(tiny_model):
    with launch.create_listener(None) as listener:
        host, port = listener.getsockname()
        assert host == "127.0.0.1" and listener.family == socket.AF_INET
        with pytest.raises(SlotRAEError, match=f"port {port}"), serve_studio(model=tiny_model, port=port):
            pass


def test_no_other_file_is_served(studio_url, two_image_paths):
    for path in ["/../routes.py", "/%2e%2e/routes.py", "/..%2froutes.py", f"/{two_image_paths[0]}"]:
        assert send_request(studio_url, path).status == 404
    upload_image(studio_url, str(two_image_paths[0]), b"")
    assert list_images(studio_url) == []


def test_download_file_name_is_sanitized(studio_url, two_image_paths):
    state = open_image(studio_url, '../café"\r\nx: y.png', two_image_paths[0].read_bytes())
    headers = download_file(studio_url, state, "image").headers
    assert headers["content-disposition"] == "attachment; filename*=UTF-8''caf%C3%A9___x_%20y.edited.png"
    assert headers["x-content-type-options"] == "nosniff"


def test_oversized_upload_is_rejected_with_or_without_content_length(tiny_model, monkeypatch):
    monkeypatch.setattr(routes, "MAX_UPLOAD_BYTES", 1000)
    with serve_studio(model=tiny_model) as (base_url, _):
        assert upload_image(base_url, "a.png", bytes(1001)).status == 413
        chunked = {"Transfer-Encoding": "chunked"}
        assert upload_image(base_url, "a.png", b"3e9\r\n" + bytes(1001) + b"\r\n0\r\n\r\n", **chunked).status == 413


def test_invalid_requests_are_rejected(studio_url, squares_path):
    image = open_image(studio_url, "a.png", squares_path.read_bytes())
    stale = image | {"revision": 7}
    responses = [
        (409, "revision=7, expected 0", post_change(studio_url, stale, kind="close")),
        (409, "another window", download_file(studio_url, stale, "image")),
        (
            409,
            "not open",
            post_change(studio_url, image, kind="add", source="x", source_revision=0, anchor=[0, 0], at=[0, 0]),
        ),
        (400, "validation", post_change(studio_url, image, kind="resize", factor=-1)),
        (400, "validation", post_change(studio_url, image, kind="move", by=[float("nan"), 0])),
        (400, "nothing is selected", download_file(studio_url, image, "cutout")),
        (413, "", post_change(studio_url, image, kind="stroke", points=[[1, 1]] * 50_000, radius=1)),
    ]
    for status, message, response in responses:
        assert response.status == status and message in response.content.decode()
    assert list_images(studio_url) == [image]


def test_failed_jobs_are_reported_and_change_nothing(studio_url, squares_path):
    image = open_image(studio_url, "a.png", squares_path.read_bytes())
    upload_image(studio_url, "cut.png", squares_path.read_bytes()[:200])
    upload_image(studio_url, "a.scene", b"nothing")
    for change in [{"kind": "split", "slots": 0}, {"kind": "click", "point": [160, 0]}, {"kind": "paste"}]:
        post_change(studio_url, *list_images(studio_url), **change)
    listing = wait_for_listing(studio_url)
    expected_messages = ["cut.png is not a readable", "a.scene", "slots=0", "outside the 160x100", "clipboard is empty"]
    for expected, (_, actual) in zip(expected_messages, listing["messages"], strict=True):
        assert expected in actual
    assert [each["state"] for each in listing["images"]] == [image["state"]]


def test_failed_change_cancels_the_requests_behind_it(studio_url, squares_path, pause_model):
    image = open_image(studio_url, "a.png", squares_path.read_bytes())
    with pause_model("encode"):
        post_change(studio_url, image, kind="split", slots=3)
        post_change(studio_url, image, kind="click", point=[40, 50])
        post_change(studio_url, image, kind="click", point=[999, 50])
        assert post_change(studio_url, image, kind="remove").status == 202
    listing = wait_for_listing(studio_url)
    assert "later requests were cancelled" in listing["messages"][0][1]
    assert not listing["images"][0]["state"]["edited"]
    assert post_change(studio_url, image, kind="remove").status == 409


def test_first_ctrl_c_names_unsaved_edits(tiny_model, squares_path, monkeypatch, capsys, caplog):
    survived = []

    def open_browser(argument):
        base_url = capsys.readouterr().out.strip()
        (image,) = list_images(base_url)
        post_change(base_url, image, kind="click", point=[40, 50])
        for kind in ("remove", "reseed"):
            post_change(base_url, image, kind=kind)
            signal.raise_signal(signal.SIGINT)
            survived.append(kind)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the second Ctrl-C did not stop the studio")

    monkeypatch.setattr("webbrowser.open", open_browser)
    launch.open_studio(squares_path, tiny_model)
    assert survived == ["remove", "reseed"] and "edits of squares.png were not downloaded" in caplog.text
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_downloaded_edits_count_as_saved(tiny_model, squares_path):
    with serve_studio(squares_path, tiny_model) as (base_url, scheduler):
        (image,) = list_images(base_url)
        post_change(base_url, image, kind="click", point=[40, 50])
        post_change(base_url, image, kind="remove")
        download_file(base_url, image, "masks")
        assert scheduler.list_unsaved_names() == ["squares.png"]
        download_file(base_url, image, "scene")
        assert scheduler.list_unsaved_names() == []


def test_command_checks_the_selector():
    with pytest.raises(SystemExit, match="selector='sam3' is invalid"):
        cli.main(["studio", "--selector", "sam3"])


def test_previews_are_bounded_and_downloads_are_not(studio_url, two_image_paths):
    Image.open(two_image_paths[0]).resize((2400, 600)).save(file := io.BytesIO(), "JPEG")
    state = open_image(studio_url, "a.jpg", file.getvalue())

    def get_image_size(path):
        return Image.open(io.BytesIO(send_request(studio_url, path).content)).size

    assert get_image_size(f"/api/steps/{state['state']['step']}/preview") == (
        serialization.PREVIEW_SIDE,
        serialization.PREVIEW_SIDE // 4,
    )
    assert get_image_size(f"/api/images/{state['id']}/download/masks?revision=0") == (2400, 600)


def test_command_opens_images_and_stops_on_ctrl_c(tiny_run, two_image_paths, tmp_path, monkeypatch, capsys):
    (tmp_path / "broken.jpg").write_text("not an image")
    seen = {}

    def open_browser(argument):
        redirect_file = Path.from_uri(argument)
        [base_url] = re.findall(r'url=(.*)"', redirect_file.read_text())
        assert urlsplit(base_url).path.strip("/") not in argument
        assert sys.platform == "win32" or redirect_file.parent.stat().st_mode & 0o077 == 0
        seen[base_url] = [image["name"] for image in list_images(base_url)]
        raise KeyboardInterrupt

    monkeypatch.setattr("webbrowser.open", open_browser)
    cli.main(["studio", str(tmp_path), "--model", str(tiny_run), "--device", "cpu"])
    out, err = capsys.readouterr()
    assert seen == {out.strip(): ["square.png", "wide.png"]} and "broken.jpg" in err


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SlotRAEError, match=r"pip install '\.\[studio\]'"):
        launch.open_studio()

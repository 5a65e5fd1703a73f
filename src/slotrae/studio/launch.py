"""`open_studio`: starts the studio's web server."""

import logging
import secrets
import signal
import socket
import threading
import time
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

from slotrae.config import check_range
from slotrae.data.photos import find_photos
from slotrae.errors import ImageError, SettingsError, summarize_error
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.runtime.extras import require_extra
from slotrae.runtime.files import PathArgument
from slotrae.segmentation.selector_factory import check_selector_name
from slotrae.studio.scheduler import Scheduler
from slotrae.studio.workspace import MAX_IMAGE_COUNT, MIB, Workspace

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


def open_studio(
    photos: PathArgument | Sequence[PathArgument] = (),
    model: ModelArgument = None,
    port: int | None = None,
    browser: bool = True,
    memory: int = 2048,
    selector: str | None = None,
) -> None:
    """Serve the studio on 127.0.0.1, print its URL, and block until Ctrl-C.

    If an image has edits that were not downloaded, the first Ctrl-C only names it, and a second one stops the server.

    Args:
        photos: Up to 32 images or scene files to open, as files or directories.
        model: A `SlotRAE`, a model directory or a hub id. None is the starter model.
        port: The TCP port. None chooses a free one.
        browser: Whether to open the page in the default browser.
        memory: The limit, in MiB, for open images and their undo history.
        selector: As for `SlotRAE.select`.

    Raises:
        SlotRAEError: If an extra is missing, `selector` is invalid, `port` is in use, or the images exceed a limit.
    """
    with (
        serve_studio(photos, model, port, memory, selector) as (url, scheduler),
        _confirm_interrupt(scheduler),
        TemporaryDirectory(prefix="slotrae-studio-") as private_directory,
        suppress(KeyboardInterrupt),
    ):
        print(url, flush=True)
        log.info("the studio is running; Ctrl-C stops it")
        if browser:
            # Other accounts can read a browser's command line, so the token goes through a file that they cannot.
            redirect_file = Path(private_directory) / "open.html"
            redirect_file.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={url}">')
            webbrowser.open(redirect_file.as_uri())
        while True:
            time.sleep(3600)


@contextmanager
def _confirm_interrupt(scheduler: Scheduler) -> Iterator[None]:
    """Turn a SIGINT that would discard edits into a warning. The next one passes, unless a request came in between."""
    previous_handler, warned_change_count = signal.getsignal(signal.SIGINT), -1
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield
        return

    def handle_interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal warned_change_count
        if (names := scheduler.list_unsaved_names()) and warned_change_count != scheduler.change_count:
            warned_change_count = scheduler.change_count
            log.warning("edits of %s were not downloaded; press Ctrl-C again to discard them", ", ".join(names))
        else:
            previous_handler(number, frame)

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@contextmanager
def serve_studio(
    photos: PathArgument | Sequence[PathArgument] = (),
    model: ModelArgument = None,
    port: int | None = None,
    memory: int = 2048,
    selector: str | None = None,
) -> Iterator[tuple[str, Scheduler]]:
    """Serve the studio from a thread. Yield its URL, which holds a new access token, and its scheduler."""
    with require_extra("studio", "the studio"):
        import uvicorn

        from slotrae.studio.routes import create_app

    check_range("memory", memory, 2**30)
    check_selector_name(selector)
    paths = find_photos(photos) if photos else []
    if len(paths) > MAX_IMAGE_COUNT:
        raise SettingsError(f"photos has {len(paths)} images; expected at most {MAX_IMAGE_COUNT}")
    with create_listener(port) as listener:
        workspace = Workspace(load_model(model), memory * MIB, selector)
        for path in paths:
            try:
                workspace.open_image(path, path.name)
            except ImageError as error:
                log.warning("skipped: %s", error)
        scheduler, token = Scheduler(workspace), secrets.token_hex(24)
        url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/{token}/"
        config = uvicorn.Config(
            create_app(scheduler, token),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # each line would hold the token
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url, scheduler
        finally:
            server.should_exit = True
            thread.join()


def create_listener(port: int | None) -> socket.socket:
    try:
        listener = socket.create_server((_LOOPBACK, 0 if port is None else check_range("port", port, 65535)))
    except OSError as error:
        raise SettingsError(f"cannot listen on port {port} ({summarize_error(error)}); choose another") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
    return listener

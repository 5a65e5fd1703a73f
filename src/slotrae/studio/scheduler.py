"""Runs the page's requests in order, and publishes the state of the images.

A request is acknowledged as soon as it is queued, so a reload of the page cannot lose it. Each change increments its
image's revision, and each request names the revision that it follows. All methods run in the event loop; one worker
thread at a time uses the workspace.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from slotrae.errors import DataError, SlotRAEError, summarize_error
from slotrae.studio.changes import Add, Change, Edit, Split
from slotrae.studio.history import ImageHistory, create_id
from slotrae.studio.serialization import serialize_state
from slotrae.studio.workspace import Workspace, check_image_count

log = logging.getLogger(__name__)

_POLL_TIMEOUT = 20  # seconds
_MAX_QUEUE_LENGTH = 1000
_MAX_MESSAGE_COUNT = 1000
_EVICTION_NOTICE = "The memory limit was reached, so the oldest undo steps were dropped. No image lost an edit."


class RevisionError(DataError):
    """A request names a revision that is not the image's latest."""


@dataclass(eq=False)
class _ImageEntry:
    name: str
    state: dict[str, Any] | None = None
    """From `serialize_state`; None until the image is encoded."""
    revision: int = 0
    """It includes the changes that are still queued."""


@dataclass(eq=False)
class _Job:
    image_id: str
    run: Callable[[], Any]
    change: Change | None = None
    result: asyncio.Future[Any] | None = None
    """Set for a download, whose request waits for it."""
    upload_bytes: int = 0

    def depends_on(self, image_id: str) -> bool:
        return image_id == self.image_id or (isinstance(self.change, Add) and self.change.source == image_id)


class Scheduler:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.change_count = 0
        self._entries = {each.id: _ImageEntry(each.name, serialize_state(each)) for each in workspace.images.values()}
        # The images' queues are interleaved in order of arrival, since a paste depends on a copy in another image.
        self._requests: deque[_Job] = deque()
        self._uploads: deque[_Job] = deque()
        self._messages: deque[tuple[int, str]] = deque(maxlen=_MAX_MESSAGE_COUNT)
        self._version = 0
        self._updated = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None

    def submit_change(self, image_id: str, revision: int, change: Change) -> int:
        """Queue `change`, and return the revision that it creates."""
        entry = self._check_revision(image_id, revision)
        if isinstance(change, Add):
            self._check_revision(change.source, change.source_revision)
        last = self._requests[-1] if len(self._requests) > 1 else None
        if last and last.image_id == image_id and isinstance(last.change, Split) and isinstance(change, Split):
            self._requests.pop()  # arrow keys in the menu request every intermediate slot count
        entry.revision += 1
        self.change_count += 1
        run = partial(self._call_with_history, image_id, partial(self.workspace.apply_change, change=change))
        self._enqueue_job(self._requests, _Job(image_id, run, change))
        return entry.revision

    def submit_download[T](self, image_id: str, revision: int, build: Callable[[ImageHistory], T]) -> asyncio.Future[T]:
        """Queue `build`, which sees the image at `revision`."""
        self._check_revision(image_id, revision)
        result = asyncio.get_running_loop().create_future()
        self._enqueue_job(
            self._requests, _Job(image_id, partial(self._call_with_history, image_id, build), None, result)
        )
        return result

    def submit_upload(self, path: Path, name: str, cleanup: ExitStack) -> str:
        """Queue the opening of `path`, and return the image's id. This takes over the callbacks of `cleanup`."""
        check_image_count(name, len(self._entries))
        image_id, byte_count, cleanup = create_id(), path.stat().st_size, cleanup.pop_all()

        def open_upload() -> None:
            with cleanup:
                try:
                    self.workspace.open_image(path, name, image_id)
                except SlotRAEError as error:
                    raise DataError(str(error).replace(str(path), name)) from None

        self._entries[image_id] = _ImageEntry(name)
        self._enqueue_job(self._uploads, _Job(image_id, open_upload, upload_bytes=byte_count))
        return image_id

    async def wait_for_upload_capacity(self, byte_limit: int) -> None:
        while sum(job.upload_bytes for job in self._uploads) >= byte_limit:
            await self._updated.wait()

    async def poll_listing(self, version: int, wait: bool) -> dict[str, Any]:
        """Return all images, and the messages after `version`. With `wait`, a running job finishes first."""
        if wait and version == self._version and self._worker:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._updated.wait(), _POLL_TIMEOUT)
        return {
            "version": self._version,
            "busy": self._worker is not None,
            "clipboard": self.workspace.clipboard is not None,
            "messages": [message for message in self._messages if message[0] > version >= 0],
            "images": [self._serialize_entry(image_id, entry) for image_id, entry in self._entries.items()],
        }

    def list_unsaved_names(self) -> list[str]:
        """Return the names of the images with edits that were not downloaded. Any thread may call this."""
        editing = {job.image_id for job in self._requests.copy() if isinstance(job.change, Edit)}
        return [
            _sanitize_name(entry.name)
            for image_id, entry in self._entries.copy().items()
            if image_id in editing or (entry.state and entry.state["unsaved"])
        ]

    def _serialize_entry(self, image_id: str, entry: _ImageEntry) -> dict[str, Any]:
        return {
            "id": image_id,
            "name": _sanitize_name(entry.name),
            "revision": entry.revision,
            "pending": [job.change.kind for job in self._requests if job.image_id == image_id and job.change],
            "state": entry.state,
        }

    def _check_revision(self, image_id: str, revision: int) -> _ImageEntry:
        if (entry := self._entries.get(image_id)) is None or entry.state is None:
            raise RevisionError("this image is not open")
        if revision != entry.revision:
            raise RevisionError(
                f"{entry.name} was changed in another window, or an earlier request failed (revision={revision}, "
                f"expected {entry.revision}); check the image and try again"
            )
        if len(self._requests) >= _MAX_QUEUE_LENGTH:
            raise DataError(f"{_MAX_QUEUE_LENGTH} requests are queued; wait for them to finish")
        return entry

    def _call_with_history[T](self, image_id: str, function: Callable[[ImageHistory], T]) -> T:
        return function(self.workspace.get_image(image_id))

    def _enqueue_job(self, queue: deque[_Job], job: _Job) -> None:
        queue.append(job)
        self._worker = self._worker or asyncio.create_task(self._run_jobs())
        self._publish_version()

    def _publish_version(self) -> None:
        self._version += 1
        self._updated.set()
        self._updated = asyncio.Event()

    def _create_refinement_jobs(self) -> deque[_Job]:
        return deque(
            _Job(history.id, partial(self.workspace.refine_selection, history))
            for history in self.workspace.images.values()
            if history.selection and not history.selection.is_refined
        )

    async def _run_jobs(self) -> None:
        """A job stays in its queue while it runs, so that it is listed as pending."""
        while queue := self._requests or self._create_refinement_jobs() or self._uploads:
            job = queue[0]
            result, error, states = await asyncio.to_thread(self._execute_job, job)
            queue.popleft()
            for image_id, state in states.items():
                self._entries[image_id].state = state
            if job.image_id not in states:  # it was closed, or could not be opened
                self._entries.pop(job.image_id, None)
            if error:
                self._handle_failure(job, error)
            elif job.result and not job.result.done():
                job.result.set_result(result)
            elif job.change and result:
                self._add_message(_EVICTION_NOTICE)
            self._publish_version()
        self._worker = None

    def _execute_job(self, job: _Job) -> tuple[Any, Exception | None, dict[str, dict[str, Any]]]:
        """Return the result or the error of `job`, and the states that it may have changed. Runs in the thread."""
        result = failure = None
        try:
            result = job.run()
        except Exception as error:
            failure = error
        has_evicted = bool(job.change and result)
        changed = [each for each in self.workspace.images.values() if has_evicted or job.depends_on(each.id)]
        return result, failure, {history.id: serialize_state(history) for history in changed}

    def _handle_failure(self, job: _Job, error: Exception) -> None:
        if job.result:
            if not job.result.done():
                job.result.set_exception(error)
            return
        if not isinstance(error, SlotRAEError):
            log.error("a request failed", exc_info=error)
        message = describe_error(error)
        # Later requests assumed that the change succeeded: a queued removal would take the previous selection.
        cancelled = [other for other in self._requests if job.change and other.depends_on(job.image_id)]
        for other in cancelled:
            self._requests.remove(other)
            if other.result and not other.result.done():
                other.result.set_exception(DataError("the download was cancelled, because an earlier request failed"))
        if job.change and job.image_id in self._entries:
            self._entries[job.image_id].revision += 1  # rejects the requests that are still in transit
        self._add_message(f"{message}; later requests were cancelled" if cancelled else message)

    def _add_message(self, text: str) -> None:
        self._messages.append((self._version + 1, text))


def describe_error(error: Exception) -> str:
    summary = summarize_error(error)
    return summary if isinstance(error, SlotRAEError) else f"internal error ({summary}); see the studio's terminal"


def _sanitize_name(name: str) -> str:
    return "".join(character if character.isprintable() else " " for character in name)

"""The HTTP routes. No request names a file path, so only uploads and the page's own files are served."""

import asyncio
import mimetypes
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from slotrae.data.photos import IMAGE_EXTENSIONS
from slotrae.errors import SlotRAEError, summarize_error
from slotrae.scene.scene_file import SCENE_SUFFIX
from slotrae.studio.access_control import restrict_access
from slotrae.studio.changes import ChangeRequest, DownloadRequest, ListingRequest
from slotrae.studio.downloads import build_download
from slotrae.studio.scheduler import RevisionError, Scheduler, describe_error
from slotrae.studio.serialization import encode_labels
from slotrae.studio.workspace import MAX_IMAGE_COUNT, MIB

MAX_UPLOAD_BYTES = 256 * MIB
_MAX_CHANGE_BYTES = 262_144  # enough for the longest stroke
_OPEN_LIMITS = {"image_limit": MAX_IMAGE_COUNT, "suffixes": sorted({*IMAGE_EXTENSIONS, SCENE_SUFFIX})}


def create_app(scheduler: Scheduler, token: str) -> ASGIApp:
    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which browsers refuse for a module
    api = _Api(scheduler)
    routes = [
        Route("/api/images", api.list_images),
        Route("/api/images", api.upload_image, methods=["POST"], max_body_size=MAX_UPLOAD_BYTES),
        Route("/api/images/{image}", api.submit_change, methods=["POST"], max_body_size=_MAX_CHANGE_BYTES),
        Route("/api/images/{image}/before", api.get_original_preview),
        Route("/api/images/{image}/download/{kind}", api.download_file),
        Route("/api/steps/{step}/preview", api.get_preview),
        Route("/api/steps/{step}/labels", api.get_labels),
        Mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True)),
    ]
    client_error_handlers = dict.fromkeys((SlotRAEError, ValidationError, ClientDisconnect), _handle_client_error)
    handlers = {**client_error_handlers, Exception: _handle_server_error}
    return restrict_access(Starlette(routes=[Mount(f"/{token}", routes=routes)], exception_handlers=handlers), token)


def _handle_client_error(request: Request, error: Exception) -> Response:
    return PlainTextResponse(summarize_error(error), 409 if isinstance(error, RevisionError) else 400)


def _handle_server_error(request: Request, error: Exception) -> Response:
    return PlainTextResponse(describe_error(error), 500)


class _Api:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._workspace = scheduler, scheduler.workspace
        self._upload_lock = asyncio.Lock()

    async def list_images(self, request: Request) -> Response:
        query = ListingRequest.model_validate(dict(request.query_params))
        listing = await self._scheduler.poll_listing(query.version, query.wait)
        return JSONResponse(listing | {"upload_limit": MAX_UPLOAD_BYTES, **_OPEN_LIMITS})

    async def upload_image(self, request: Request) -> Response:
        name = request.query_params.get("name", "image")[:255]
        suffix = re.search(r"\.[A-Za-z0-9]{1,16}\Z", name)  # selects the decoder; the rest never reaches the disk
        async with self._upload_lock:  # with the wait, it bounds the temporary files, which may be on a tmpfs
            await self._scheduler.wait_for_upload_capacity(MAX_UPLOAD_BYTES)
            with ExitStack() as cleanup:
                path = Path(cleanup.enter_context(TemporaryDirectory())) / f"upload{suffix[0] if suffix else ''}"
                with path.open("wb") as file:
                    async for chunk in request.stream():
                        file.write(chunk)
                return JSONResponse({"id": self._scheduler.submit_upload(path, name, cleanup)}, 202)

    async def submit_change(self, request: Request) -> Response:
        body = ChangeRequest.model_validate_json(await request.body())
        revision = self._scheduler.submit_change(request.path_params["image"], body.revision, body.change)
        return JSONResponse({"revision": revision}, 202)

    async def download_file(self, request: Request) -> Response:
        revision = DownloadRequest.model_validate(dict(request.query_params)).revision
        build = partial(build_download, self._workspace, kind=request.path_params["kind"])
        name, content = await self._scheduler.submit_download(request.path_params["image"], revision, build)
        headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
        return Response(content, headers=headers, media_type="application/octet-stream")

    async def get_original_preview(self, request: Request) -> Response:
        history = self._workspace.get_image(request.path_params["image"])
        return Response(history.original_preview, media_type="image/jpeg")

    async def get_preview(self, request: Request) -> Response:
        return Response(self._workspace.get_step(request.path_params["step"]).preview, media_type="image/jpeg")

    async def get_labels(self, request: Request) -> Response:
        scene = self._workspace.get_step(request.path_params["step"]).scene
        return Response(encode_labels(scene), media_type="application/octet-stream")

"""Access control. Every account on this computer, and every page in its browsers, can send requests to loopback."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOCAL_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # any port, for the local end of an SSH tunnel
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_FORBIDDEN_MESSAGE = "invalid token, Host or Origin; open the whole URL that `slotrae studio` printed"


def restrict_access(app: ASGIApp, token: str) -> ASGIApp:
    """Require `token` as the first path segment. Refuse a foreign `Host` (DNS rebinding) and a foreign `Origin`.

    In the path, the token reaches every relative URL. A cookie would also be sent to other ports of this host.
    """

    async def check_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        host = headers.get("host", "")
        is_same_origin = _LOCAL_HOST_PATTERN.fullmatch(host) and headers.get("origin") in (None, f"http://{host}")
        first_segment = scope["path"].removeprefix("/").partition("/")[0]
        is_allowed = is_same_origin and secrets.compare_digest(first_segment.encode(), token.encode())
        await (app if is_allowed else PlainTextResponse(_FORBIDDEN_MESSAGE, 403))(scope, receive, send_with_headers)

    return check_request

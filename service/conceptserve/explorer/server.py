"""The explorer's ASGI application, its access control, and its loopback server."""

import asyncio
import secrets
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from html import escape
from importlib.util import find_spec
from pathlib import Path

import uvicorn
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from conceptserve.bundle.storage import BundleLocation
from conceptserve.core.errors import ConceptServeError, ForbiddenError, UnavailableError
from conceptserve.core.limits import MAX_BYTES
from conceptserve.core.options import LoadOptions
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.routes import RouteHandler, build_routes, explain_upload
from conceptserve.explorer.sessions import BundleSession, SessionRegistry
from conceptserve.explorer.tasks.held_out import HeldOutTask
from conceptserve.serving.admission.access import check_origin, open_listening_socket
from conceptserve.serving.admission.uploads import read_body
from conceptserve.serving.http.errors import create_problem_response

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_ERROR_PAGE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><title>conceptserve explorer</title>'
    '<link rel="icon" href="data:,">'
    '<main style="max-width:36rem;margin:20vh auto;font:16px/1.5 system-ui,sans-serif">'
    "<h1>The explorer cannot show this page</h1><p>{}</p>{}</main></html>"
)
_SECURITY_HEADERS = {
    # Plotly styles its charts inline.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' blob: data:; frame-ancestors 'none'; form-action 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class AccessMiddleware:
    """Accepts only same-origin requests that carry the token.

    As in Jupyter, the token is in the query of the first request and in a cookie after that.
    It also converts a ConceptServeError to a response.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, headers, started = Request(scope), dict(_SECURITY_HEADERS), False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                MutableHeaders(scope=message).update(headers)
            await send(message)

        try:
            _check_same_origin(request)
            # Browsers share cookies between ports, so each port needs its own name.
            port = request.headers.get("host", "").rpartition(":")[2]
            cookie = f"conceptserve-token-{port if port.isdecimal() else 80}"
            if self._is_token(request.query_params.get("token", "")):
                headers["set-cookie"] = f"{cookie}={self._token}; Path=/; HttpOnly; SameSite=Lax"
            elif not self._is_token(request.cookies.get(cookie, "")):
                raise ForbiddenError(
                    "Open the whole address that `conceptserve explore` printed, with its token. "
                    "The token changes at each start."
                )
            await self._app(scope, receive, send_with_headers)
        except ConceptServeError as error:
            await _create_error_response(request, error)(scope, receive, send_with_headers)
        except asyncio.CancelledError:  # Ctrl-C. uvicorn would print a traceback.
            if not started:
                unavailable = UnavailableError("The explorer has stopped.")
                await create_problem_response(unavailable)(scope, receive, send_with_headers)

    def _is_token(self, text: str) -> bool:
        return text.isascii() and secrets.compare_digest(text, self._token)


def _create_error_response(request: Request, error: ConceptServeError) -> Response:
    """Return `error` as a page if the browser is navigating, and otherwise as JSON."""
    if "text/html" not in request.headers.get("accept", ""):
        return create_problem_response(error)
    link = "" if isinstance(error, ForbiddenError) else '<p><a href="/">Go to the start page</a>'
    return HTMLResponse(_ERROR_PAGE.format(escape(str(error)), link), error.http_status)


def _check_same_origin(request: Request) -> None:
    check_origin(request.headers, set())
    # An image or a script that another site embeds is fetched without an Origin header.
    is_cross_site = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if is_cross_site and request.headers.get("sec-fetch-dest") != "document":
        raise ForbiddenError("Pages from other origins may not use this server.")


def create_app(sessions: SessionRegistry, initial_session: BundleSession, token: str) -> Starlette:
    """Build the application, which requires `token` on every request.

    Each of `sessions` has its own URL prefix, and `/` redirects to that of `initial_session`.
    """

    async def dispatch_request(handler: RouteHandler, request: Request) -> Response:
        key, *args = request.path_params.values()
        session = await run_in_threadpool(sessions.__getitem__, key)
        if request.method == "POST":
            args.append(await read_body(request, MAX_BYTES, lambda count: None))
        if handler is explain_upload:
            args.append({k: v for k, v in request.query_params.items() if k != "token"})
        content = await run_in_threadpool(handler, session, *args)
        if isinstance(content, Response):
            return content
        if isinstance(content, bytes):
            return Response(content, media_type="image/jpeg")
        return Response(to_json(content), media_type="application/json")

    def redirect_to_start(request: Request) -> Response:
        return RedirectResponse((initial_session.held_out or initial_session).url_path)

    def serve_page(request: Request) -> Response:
        training = sessions.find_training_session(key := request.path_params["bundle"])
        if f"/{key}/" in (training.url_path, training.held_out and training.held_out.url_path):
            return FileResponse(_PAGE_DIRECTORY / "index.html")
        return RedirectResponse((training.held_out or training).url_path)

    app_routes = [
        Route("/", redirect_to_start),
        Route("/plotly.js", lambda request: FileResponse(_find_plotly_script())),
        Mount("/page/shared", StaticFiles(packages=[("conceptserve.serving", "page/shared")])),
        Mount("/page", StaticFiles(directory=_PAGE_DIRECTORY)),
        Route("/{bundle}/", serve_page),
    ]
    for route, handler in build_routes(sessions).items():
        method, path = route.split()
        endpoint = partial(dispatch_request, handler)
        app_routes.append(Route(f"/{{bundle}}/api/{path}", endpoint, methods=[method]))
    return Starlette(routes=app_routes, middleware=[Middleware(AccessMiddleware, token)])


def run_explorer(
    bundle: BundleLocation,
    port: int,
    on_ready: Callable[[str], None],
    load_options: LoadOptions,
    held_out: HeldOutTask | None = None,
) -> None:
    """Serve `bundle` (None: the default one) on 127.0.0.1:`port` (0: any free port) until Ctrl-C.

    Call it from the main thread, which runs the jobs. `on_ready` receives the URL to open, which
    contains this run's token. `load_options` apply when a view first needs a bundle's model.
    `held_out` is checked before the server starts, and is its first job.
    """
    token = secrets.token_hex(24)
    with open_listening_socket("127.0.0.1", port, "--port") as listener:
        sessions = SessionRegistry(load_options)
        session = sessions.open(bundle)
        if held_out:
            held_out.list_images(session)
            job = ExplorerJob("test", session.url_path)
            sessions.jobs.start(job, partial(held_out.run, sessions, session))
        config = uvicorn.Config(
            create_app(sessions, session, token),
            lifespan="off",
            ws="none",
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)

        def serve() -> None:
            try:
                server.run([listener])
            finally:
                sessions.jobs.close()

        (thread := threading.Thread(target=serve, daemon=True)).start()
        with suppress(KeyboardInterrupt):
            signal.signal(signal.SIGINT, _handle_interrupt)
            signal.signal(signal.SIGTERM, _handle_interrupt)
            on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}")
            sessions.jobs.run_until_closed()
        server.should_exit = True
        thread.join()


def _handle_interrupt(signal_number: int, frame: object) -> None:
    """Stop the running job. A second Ctrl-C must not interrupt it while it removes its files."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise KeyboardInterrupt


def _find_plotly_script() -> Path:
    """Return the path of plotly.js in the plotly package, without importing that package."""
    spec = find_spec("plotly")
    assert spec is not None
    return Path(str(spec.origin)).with_name("package_data") / "plotly.min.js"

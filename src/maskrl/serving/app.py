"""The routes of `maskrl serve`. The server holds no state but its policy."""

import hmac
import json
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from maskrl._version import __version__
from maskrl.errors import MaskRLError, say
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.serving import schemas
from maskrl.serving.answers import answer
from maskrl.serving.reloading import ServedPlayer
from maskrl.serving.schemas import MOST_ROWS
from maskrl.serving.space_schemas import Schema

_LONGEST_MESSAGE = 2000


def make_app(served: ServedPlayer, token: str | None, max_body: int) -> FastAPI:
    app = FastAPI(title="maskrl", version=__version__)
    expected = None if token is None else f"Bearer {token}".encode()
    answerer = _Answerer()

    async def handle(request: Request, respond: Callable[[Any, Any], dict[str, Any]]) -> Response:
        given = request.headers.get("authorization", "").encode("latin-1")
        if expected is not None and not hmac.compare_digest(given, expected):
            error = {"error": "Send the header Authorization: Bearer TOKEN."}
            return _response(error, 401, {"WWW-Authenticate": "Bearer"})
        body = await _body_of(request, max_body)
        if body is None:
            return _response({"error": f"The body is over {max_body:,} bytes (--max-body)."}, 413)
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as fault:
            return _response({"error": f"The body is no JSON: {fault}"}, 422)
        result = respond(served.player, content)
        return _response(result, 422 if "error" in result else 200)

    async def act(request: Request) -> Response:
        return await handle(request, answerer.one)

    async def act_batch(request: Request) -> Response:
        return await handle(request, answerer.many)

    async def health(request: Request) -> Response:
        is_stale = served.fault is not None
        return _response({"status": "ok", "loaded_at": served.loaded_at, "stale": is_stale}, 200)

    # The routes check their own input, against spaces that a newer checkpoint may change.
    app.add_route("/act", act, ["POST"])
    app.add_route("/act_batch", act_batch, ["POST"])
    app.add_route("/health", health, ["GET"])
    app.openapi = lambda: _openapi(served.player, token is not None)  # type: ignore[method-assign]
    return app


class _Answerer:
    """Answers that say what was wrong, in place of raising."""

    def __init__(self) -> None:
        self._has_warned = False

    def one(self, player: Policy | Team, request: Any) -> dict[str, Any]:
        try:
            result = answer(player, request)
        except MaskRLError as error:
            return {"error": str(error)[:_LONGEST_MESSAGE]}
        except Exception as error:  # As from the user's own rule or network, on input of its kind.
            message = f"Check obs, info and mask. Acting on them raised {error!r}"
            return {"error": message[:_LONGEST_MESSAGE]}
        if "warning" in result and not self._has_warned:
            self._has_warned = True
            say(f"warning: {result['warning']}")
        return result

    def many(self, player: Policy | Team, request: Any) -> dict[str, Any]:
        rows = request.get("rows") if isinstance(request, dict) else None
        if not isinstance(rows, list) or len(rows) > MOST_ROWS:
            return {"error": f'Send {{"rows": [...]}}, with up to {MOST_ROWS:,} requests.'}
        if len(request) > 1:
            return {"error": 'Send {"rows": [...]} alone, and put every other field in each row.'}
        return {"rows": [self.one(player, row) for row in rows]}


async def _body_of(request: Request, most_bytes: int) -> bytes | None:
    """Return the body, or None as soon as it is known to be too large."""
    if int(request.headers.get("content-length", 0)) > most_bytes:
        return None
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most_bytes:
                return None
    except ClientDisconnect:
        return b""
    return bytes(body)


def _response(content: Any, status: int, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _openapi(player: Policy | Team, has_token: bool) -> dict[str, Any]:
    def as_json(schema: Schema, description: str) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    def post(summary: str, request: Schema, result: Schema) -> dict[str, Any]:
        responses = {
            "200": as_json(result, "A legal action for each decision."),
            "401": as_json(schemas.ERROR, "The token is missing or wrong."),
            "413": as_json(schemas.ERROR, "The body is too large."),
            "422": as_json(schemas.ERROR, "The observation or the mask cannot be acted on."),
        }
        body = as_json(request, summary) | {"required": True}
        security: dict[str, Any] = {"security": [{"token": []}]} if has_token else {}
        return {
            "post": {"summary": summary, "requestBody": body, "responses": responses, **security}
        }

    request, result = schemas.request_schema(player), schemas.answer_schema(player)
    rows = schemas.batch_schema(request), schemas.batch_schema(result, schemas.ERROR)
    health = {"200": as_json(schemas.HEALTH, "When the policy was loaded, and if it is stale.")}
    return {
        "openapi": "3.1.0",
        "info": {"title": "maskrl", "version": __version__},
        "paths": {
            "/act": post("Act on one observation", request, result),
            "/act_batch": post("Act on many. A bad one fails only itself", *rows),
            "/health": {"get": {"summary": "Whether it serves", "responses": health}},
        },
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }

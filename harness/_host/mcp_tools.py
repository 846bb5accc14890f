"""Python functions, served to one session as an MCP server."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from logging import getLogger
from typing import Any, NamedTuple

import attrs
import pydantic_core
import trio
from mcp import types
from mcp.server import Server
from mcp.server.mcpserver.resolve import find_resolved_parameters
from mcp.server.mcpserver.utilities.context_injection import find_context_parameter
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from .._util.json_values import has_more_values
from .._util.shapes import Mismatch, Shape, parameters_shape
from .._values.limits import MESSAGE_BYTES, MESSAGE_VALUES
from .._values.secrets import Secrets
from .._values.servers import TOOLS_SERVER
from .._values.tools import CURRENT_CALL, ToolContext, ToolError
from .._version import __version__
from .owner import SessionOwner

logger = getLogger("harness")

_THREADS = 40
_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter]("harness.tool_threads")


class _Tool(NamedTuple):
    function: Callable[..., Any]
    parameters: Shape


class Toolbox:
    """A client's tools. Raises `ValueError` for one whose parameters have no schema."""

    def __init__(self, functions: Iterable[Callable[..., Any]], secrets: Secrets) -> None:
        self._tools = {each.__name__: _Tool(each, _parameters(each)) for each in functions}
        self._secrets = secrets
        self.listing = [
            types.Tool(name=name, description=inspect.getdoc(tool) or "", input_schema=shape.schema)
            for name, (tool, shape) in self._tools.items()
        ]

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        if not (tool := self._tools.get(name)):
            return _failure(f"There is no tool {name!r}. Use one of: {', '.join(self._tools)}.")
        try:
            return await self._run(tool, arguments)
        except Exception as error:
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]  # The tool may have a nursery.
            if isinstance(error, ToolError):
                return _failure(self._secrets(str(error)))
            logger.error("tool %r failed:\n%s", name, self._secrets(traceback.format_exc()))
            return _failure(f"The tool failed with {type(error).__name__}.")

    async def _run(self, tool: _Tool, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            call = partial(tool.function, **tool.parameters.read(arguments, lax=True))
        except Mismatch as mismatch:
            raise ToolError(f"Bad arguments. {str(mismatch).removeprefix('at ')}") from None
        if _is_async(tool.function):
            value = await call()
        else:
            value = await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=_threads())
        if isinstance(value, types.CallToolResult):
            return value
        if not isinstance(value, str):
            value = pydantic_core.to_json(value, fallback=_fields).decode()
        return types.CallToolResult(content=[_text(value)])


class ToolServer:
    """The tools as one session sees them: each call is a job of its running turn."""

    def __init__(self, toolbox: Toolbox, owner: SessionOwner) -> None:
        self._toolbox = toolbox
        self._owner = owner
        server = Server(
            TOOLS_SERVER, version=__version__, on_list_tools=self._list, on_call_tool=self._call
        )
        server.middleware.clear()  # Its spans would repeat the observer's, outside the trace.
        self._manager = StreamableHTTPSessionManager(
            server,
            json_response=True,
            json_cancel_on_disconnect=True,
            session_idle_timeout=None,
            max_request_body_size=MESSAGE_BYTES,
        )

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._manager.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "GET":  # A stream for news, of which there never is any.
            await Response(status_code=405, headers={"allow": "POST, DELETE"})(scope, receive, send)
        else:
            with suppress(ClientDisconnect):
                await RequestBodyLimitMiddleware(self._serve, MESSAGE_BYTES)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread = [await Request(scope, receive).body()]

        async def again() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        if has_more_values(unread[0], MESSAGE_VALUES):
            refusal = Response(f"The request has over {MESSAGE_VALUES:,} JSON values.", 413)
            await refusal(scope, receive, send)
        else:
            await self._manager.handle_request(scope, again, send)

    async def _list(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._toolbox.listing)

    async def _call(self, _: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        owner = self._owner
        if not (turn := owner.running_turn):
            return _failure("The tool was not called, because no turn is running.")
        result = _failure("The call was cancelled, because its turn has ended.")
        scope, done = trio.CancelScope(), trio.Event()

        async def job() -> None:
            nonlocal result
            try:
                await trio.lowlevel.checkpoint_if_cancelled()
                CURRENT_CALL.set(ToolContext(owner.name, owner.principal))
                result = await self._toolbox.call(params.name, params.arguments or {})
            finally:
                done.set()

        turn.start_task(job, scope)
        try:
            await done.wait()
        finally:
            scope.cancel()  # The agent may have withdrawn the call.
        return result


def _parameters(function: Callable[..., Any]) -> Shape:
    name = function.__name__
    try:
        if not (find_context_parameter(function) or find_resolved_parameters(function)):
            return parameters_shape(function)
    except Exception as error:
        raise ValueError(f"the parameters of tool {name!r} have no JSON schema: {error}") from error
    raise ValueError(f"tool {name!r} takes an MCP Context or Resolve: use harness.current_call()")


def _threads() -> trio.CapacityLimiter:
    """Not trio's own limiter, so that slow tools cannot starve the application of threads."""
    with suppress(LookupError):
        return _limiter.get()
    _limiter.set(limiter := trio.CapacityLimiter(_THREADS))
    return limiter


def _is_async(function: Callable[..., Any]) -> bool:
    # A plain decorator hides that the function under it is async.
    layers = (function, type(function).__call__, inspect.unwrap(function))
    return any(map(inspect.iscoroutinefunction, layers))


def _fields(value: Any) -> object:
    if not attrs.has(type(value)):
        raise TypeError(f"a tool's result must be text or JSON, and holds {type(value).__name__}")
    return attrs.asdict(value, recurse=False)


def _text(text: str) -> types.TextContent:
    # A file name that is not UTF-8 has lone surrogates, which JSON cannot be written with.
    return types.TextContent(text=text.encode(errors="replace").decode())


def _failure(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[_text(text)], is_error=True)

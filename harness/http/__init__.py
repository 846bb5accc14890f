"""An agent as an HTTP endpoint: an ASGI app for trio. It needs the `http` extra."""

from ._app import create_app
from ._callers import Authenticate, Tokens, host_user
from ._exchange import StreamAborted
from ._jwks import Jwt
from ._server import serve

__all__ = ["Authenticate", "Jwt", "StreamAborted", "Tokens", "create_app", "host_user", "serve"]

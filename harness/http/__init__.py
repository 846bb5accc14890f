"""An agent as an HTTP endpoint: an ASGI app for trio. It needs the `http` extra."""

from .app import create_app
from .callers import Authenticate, Tokens, host_user
from .exchange import StreamAborted
from .jwks import Jwt
from .server import serve

__all__ = ["Authenticate", "Jwt", "StreamAborted", "Tokens", "create_app", "host_user", "serve"]

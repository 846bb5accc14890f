"""Where an agent's model is."""

from collections.abc import Mapping

import attrs
from attrs.converters import optional

from .._util import checks
from . import servers


@attrs.frozen(kw_only=True)
class Provider:
    """Where the agent's model is: a provider that it knows by `id`, or an endpoint of your own."""

    id: str | None = attrs.field(default=None, validator=checks.is_word)
    base_url: str | None = attrs.field(
        default=None, converter=optional(checks.http_url), repr=False
    )
    api_key: str | None = attrs.field(default=None, validator=checks.is_word, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, converter=servers.headers, repr=False)


def to_provider(value: "str | Provider | None") -> Provider | None:
    if value is None or isinstance(value, Provider):
        return value
    return Provider(id=checks.word(value, "provider"))

"""What a scripted model is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
import trio

from .conversation import Message, current_turn

DialectName = Literal["chat", "responses", "anthropic", "gemini"]


@attrs.frozen
class ToolUse:
    """A call of one of the agent's tools, named as in `ModelRequest.tools`.

    In the Responses dialect, `"space.tool"` names a tool in a namespace, and a string for
    `arguments` is the free-form input of a custom tool.
    """

    name: str
    arguments: dict[str, Any] | str = attrs.field(factory=dict)


@attrs.frozen
class Reply:
    """One answer of the model: a thought, then text, then a tool call.

    Attributes:
        text: The text, or the chunks to stream it in.
        thought: Reasoning to send before the text.
        tool: A tool to call after the text.
        pause: Seconds to wait after each chunk.
        hang: After the chunks, keep the response open until the agent hangs up.
        truncated: End as if the output token limit had been reached.
        status: Anything but 200 is sent as an HTTP error, with `text` as its message.

    Raises:
        ValueError: `pause` is negative, or `status` is neither 200 nor an error status.
    """

    text: str | Sequence[str] = ""
    thought: str | None = attrs.field(default=None, kw_only=True)
    tool: ToolUse | None = attrs.field(default=None, kw_only=True)
    pause: float = attrs.field(default=0.0, kw_only=True, validator=attrs.validators.ge(0))
    hang: bool = attrs.field(default=False, kw_only=True)
    truncated: bool = attrs.field(default=False, kw_only=True)
    status: int = attrs.field(default=200, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.status != 200 and not 400 <= self.status <= 599:
            raise ValueError(f"status must be 200 or from 400 to 599, not {self.status}")

    @property
    def chunks(self) -> tuple[str, ...]:
        """The pieces the text is streamed in."""
        pieces = [self.text] if isinstance(self.text, str) else self.text
        return tuple(piece for piece in pieces if piece)


@attrs.frozen(eq=False, kw_only=True)
class ModelRequest:
    """One request that an agent made of the model.

    Attributes:
        dialect: The API it came through.
        model: The model it asked for.
        messages: `(role, text)` pairs. The roles are system, user, assistant and tool.
        tools: The names of the tools it offered.
        api_key: The key it carried.
        headers: Its HTTP headers, with names in lower case.
        body: Its parsed JSON body.
        hung_up: Set if the agent closes the connection before the reply is complete.
    """

    dialect: DialectName
    model: str
    messages: tuple[Message, ...] = attrs.field(repr=lambda messages: f"<{len(messages)}>")
    tools: tuple[str, ...]
    api_key: str | None = attrs.field(repr=False)
    headers: Mapping[str, str] = attrs.field(repr=False)
    body: Mapping[str, Any] = attrs.field(repr=False)
    hung_up: trio.Event = attrs.field(factory=trio.Event, repr=False)

    @property
    def text(self) -> str:
        """The text of all the messages."""
        return "\n".join(text for _, text in self.messages)

    @property
    def prompt(self) -> str:
        """The latest prompt, without what the agent is known to add to it."""
        return current_turn(self.messages).prompt

    @property
    def tool_results(self) -> tuple[str, ...]:
        """The results of the tools called since the latest prompt."""
        return current_turn(self.messages).tool_results

"""The stated limits. Passing one is a `LimitExceeded` for the turn or process concerned."""

MIB = 1024 * 1024

MESSAGE_BYTES = 64 * MIB
"""One message, in either direction."""

MESSAGE_VALUES = 1_000_000
"""The JSON values in one message from the agent, keys included."""

TURN_BYTES = 64 * MIB
"""One turn's undelivered events, with their overhead, or its collected text."""

UNSENT_BYTES = 256 * MIB
"""What may queue for a process that is not reading."""

OPEN_REQUESTS = 1000
"""An agent's unanswered requests in one turn."""

LIST_PAGES = 10_000
"""The pages of an agent's session list."""

ATTACHED_BYTES = 32 * MIB
"""One prompt's attachments together. In base64 they still fit in a message."""

TYPED_ANSWER_CHARACTERS = 1 * MIB
"""The text that is searched for a typed answer, which happens on the event loop."""

"""What the agent's messages cost us to keep."""

EVENT_OVERHEAD = 400
_DEEPEST = 254


def size_of(value: object) -> int:
    """The memory that a decoded JSON value takes, which can be 20 times its text."""
    size, level = 0, [value]
    for _ in range(_DEEPEST):
        below: list[object] = []
        for item in level:
            size += item.__sizeof__() + 24
            if type(item) is dict:
                below += item
                below += item.values()
            elif type(item) is list:
                below += item
        if not (level := below):
            return size
    raise ValueError("nested too deeply")

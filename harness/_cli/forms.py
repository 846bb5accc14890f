"""The fields of an agent's question, and what a typed line means for each."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

_HINTS = {"boolean": "y or n", "integer": "A whole number", "number": "A number"}
_BOOLEANS = {"y": True, "yes": True, "n": False, "no": False}


@attrs.frozen
class Field:
    name: str
    schema: Mapping[str, Any]
    required: bool

    def lines(self) -> Iterator[str]:
        yield _label(self.schema, self.name)
        for number, choice in enumerate(self._choices(), 1):
            yield f"  {number}. {_label(choice, choice['const'])}"

    def hint(self) -> str:
        kind = self.schema.get("type", "")
        what = _HINTS.get(kind, "Text")
        if self._choices():
            what = "Their numbers" if kind == "array" else "Its number"
        return what if self.required else f"{what}, or Enter to skip"

    def read(self, line: str) -> object:
        """The value that `line` stands for. Raises `ValueError` or `KeyError` if there is none."""
        numbered = {str(number): each["const"] for number, each in enumerate(self._choices(), 1)}
        match self.schema.get("type"):
            case _ if not line:
                raise ValueError(line)
            case "array":
                return [numbered[word] for word in dict.fromkeys(re.split(r"[\s,]+", line))]
            case _ if numbered:
                return numbered[line]
            case "boolean":
                return _BOOLEANS[line.lower()]
            case "integer":
                return int(line)
            case "number":
                if not math.isfinite(number := float(line)):
                    raise ValueError(line)
                return number
        return line

    def _choices(self) -> list[Mapping[str, Any]]:
        one = self.schema.get("items") or self.schema
        titled = one.get("oneOf") or one.get("anyOf")
        return titled or [{"const": value} for value in one.get("enum") or ()]


def fields(schema: Mapping[str, Any]) -> list[Field]:
    required, properties = schema.get("required") or (), schema.get("properties") or {}
    return [Field(name, each, name in required) for name, each in properties.items()]


def _label(schema: Mapping[str, Any], untitled: str) -> str:
    title, description = schema.get("title") or untitled, schema.get("description")
    return f"{title}: {description}" if description and description != title else str(title)

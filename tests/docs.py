"""Finds the examples in the manual."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(r"^(?:<!-- example: (\S+) -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    name: str
    language: str
    code: str


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text())]


def example(name):
    """The block marked `<!-- example: NAME -->`, for a test that gives it what it needs."""
    [code] = [block.code for page in PAGES for block in blocks(page) if block.name == name]
    return code

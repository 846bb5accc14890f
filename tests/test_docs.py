"""Runs the manual's Python examples, with a scripted agent in place of each named one.

The blocks of a page share their names. One that uses `await` at its top level runs in trio, with
`client` open. A marked block is left to the test that asks for it by name.
"""

import ast
import inspect

import pytest
import trio

import harness
from harness._api import client as client_module
from harness.testing import ScriptedAgent, _recording

from .docs import PAGES, ROOT, blocks


def unmarked(page):
    return [block.code for block in blocks(page) if block.language == "python" and not block.name]


@pytest.mark.parametrize("page", list(filter(unmarked, PAGES)), ids=lambda page: page.name)
async def test_examples_run(page, monkeypatch, tmp_path):
    def scripted(agent):
        runtime = harness.runtime_for(agent)
        return runtime if runtime is agent else ScriptedAgent()

    for module in (client_module, _recording):
        monkeypatch.setattr(module, "runtime_for", scripted)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", "harness": harness, "trio": trio}

    async with harness.open_client(ScriptedAgent()) as client:
        for source in unmarked(page):
            names["client"] = client
            code = compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if code.co_flags & inspect.CO_COROUTINE:
                await eval(code, names)
            else:
                await trio.to_thread.run_sync(exec, code, names)


def test_every_marked_example_has_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    marked = [block.name for page in PAGES for block in blocks(page) if block.name]
    assert [name for name in marked if f'example("{name}")' not in tests] == []

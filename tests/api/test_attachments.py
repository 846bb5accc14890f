"""`Prompt.attach`, by what a scripted agent receives."""

import base64
import os

import pytest

import harness
from harness import Attachment
from harness._values.limits import ATTACHED_BYTES
from harness.testing import ScriptedAgent

PNG = b"\x89PNG\r\n\x1a\n\0\0"
ENCODED = base64.b64encode(PNG).decode()


async def sent(build, **settings):
    agent = ScriptedAgent()
    async with harness.open_client(agent, **settings) as client:
        await build(client.prompt()).call()
    [params] = agent.params("session/prompt")
    return params["prompt"]


def resource(uri, mime_type, **content):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": mime_type, **content}}


@pytest.mark.parametrize(
    ("name", "data", "block"),
    [
        ("a.PNG", PNG, {"type": "image", "mimeType": "image/png", "data": ENCODED}),
        ("a.webp", PNG, {"type": "image", "mimeType": "image/webp", "data": ENCODED}),
        ("a.pdf", b"%PDF", resource("file:///w/a.pdf", "application/pdf", blob="JVBERg==")),
        (
            "a b#.csv",
            b"\xef\xbb\xbfx\r\n",
            resource("file:///w/a%20b%23.csv", "text/csv", text="x\r\n"),
        ),
        ("a.svg", b"<svg/>", resource("file:///w/a.svg", "text/plain", text="<svg/>")),
        ("Makefile", b"", resource("file:///w/Makefile", "text/plain", text="")),
    ],
)
async def test_a_file_by_its_content_and_name(tmp_path, name, data, block):
    (path := tmp_path / name).write_bytes(data)
    blocks = await sent(lambda p: p.attach(path), workspace=tmp_path, agent_workspace="/w")
    assert blocks == [block]


async def test_order_is_kept_and_a_file_is_read_at_once(tmp_path):
    (path := tmp_path / "outside.txt").write_text("é")

    def build(prompt):
        prompt = prompt.user("before").attach(str(path)).user("after")
        prompt.attach(b"on another prompt")
        path.unlink()
        link = Attachment("resource_link", uri="https://example.com/spec")
        return prompt.attach(PNG, mime_type="image/png").attach(link, name="spec")

    assert await sent(build) == [
        {"type": "text", "text": "before"},
        resource("attachment:///outside.txt", "text/plain", text="é"),
        {"type": "text", "text": "after"},
        {"type": "image", "mimeType": "image/png", "data": ENCODED},
        {"type": "resource_link", "uri": "https://example.com/spec", "name": "spec"},
    ]


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ("missing.txt", {}, "missing.txt': No such file"),
        (".", {}, "not a regular file"),
        ("pipe", {}, "not a regular file"),
        (PNG, {}, "give its mime_type"),
        ("é".encode("utf-16"), {"name": "a.txt"}, "'a.txt': it is not UTF-8"),
        ("é".encode("latin-1"), {"name": "a.py"}, "'a.py': it is not UTF-8"),
        (b"a", {"mime_type": ""}, "mime_type must not be empty"),
        (3, {}, "must be a path"),
        (Attachment("image", data=PNG), {}, "with mime_type and data"),
        (Attachment("image", "image/png", data=ENCODED), {}, "must be bytes"),
        (Attachment("resource", text="\ud800"), {}, "lone surrogate"),
    ],
)
async def test_what_cannot_be_attached(tmp_path, monkeypatch, source, keywords, message):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match=message):
        await sent(lambda prompt: prompt.attach(source, **keywords))


async def test_what_the_agent_does_not_take_is_not_sent():
    agent = ScriptedAgent()
    async with harness.open_client(agent) as client:
        session = client.prompt("Listen").session("s")
        with pytest.raises(harness.UnsupportedOperation, match="audio"):
            await session.attach(PNG, name="a.mp3").call()
        assert agent.params("session/prompt") == []
        assert (await session.call()).content == "Listen"


async def test_the_limit_is_for_the_whole_prompt(tmp_path):
    with (path := tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(harness.LimitExceeded, match="32 MiB"):
        await sent(lambda prompt: prompt.attach(path))
    half = bytes(ATTACHED_BYTES // 2)

    def full(prompt):
        return prompt.attach(half, name="a.png").user("and").attach(half, name="b.png")

    assert len(await sent(full)) == 3
    with pytest.raises(harness.LimitExceeded, match="32 MiB"):
        await sent(lambda prompt: full(prompt).attach(b"x"))

"""What a principal's process reaches, above all that of an agent whose folders are not known."""

import os
from pathlib import Path

import pytest

import harness
from harness import _sandbox
from harness._agents import stores
from harness._util import own_files

from .conftest import put

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def own(lab):
    (folder := lab.home / "state/principals/ann").mkdir(parents=True)
    return folder


def at_home(lab, own, **keywords):
    """Start the lab's shell as an unknown agent, in a principal's home."""
    keywords = {"permissions": "allow-all", "env": lab.env} | keywords
    settings = stores.with_own_home(lab.settings(**keywords), own)
    lab.env, lab.needs = dict(settings.env), None
    return settings


@pytest.mark.parametrize("permissions", ["allow-all", "run", lambda request: True])
async def test_a_store_is_set_apart_under_any_policy(lab, own, permissions):
    shared = put(lab.work / "shared/a")
    files = put(own / "a"), put(own.parent / "bob/a"), shared, put(lab.home / ".bashrc")
    files += put(lab.temporary / "acp-harness-1/a"), put(lab.work / "a")
    settings = stores.kept_apart(lab.settings(permissions=permissions), own, [shared.parent])
    assert await lab.access(*files, settings=settings) == ["rw", "", "", "", "", "rw"]
    assert await lab.sh("echo a > $TMPDIR/new; cat $TMPDIR/new", settings) == "a"
    assert [_sandbox.may_touch(settings, str(f), change=False) for f in files[:2]] == [True, False]


async def test_the_shared_home_leads_to_no_private_store(lab, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(lab.work))
    state, lab.needs = lab.home / ".app", None
    files = put(state / "principals/a/a"), put(own_files.make_temporary_stores() / "a/a")
    settings = _sandbox.apart(lab.settings(permissions="allow-all", state_dir=state), None)
    found = await lab.access(*files, put(lab.home / ".agent/a"), settings=settings)
    assert found == ["", "", "rw"]


async def test_a_home_has_what_is_lent_and_nothing_else(lab, own):
    login, chat = put(lab.home / ".agent/login", "key"), put(lab.home / ".agent/chat")
    settings = at_home(lab, own, sandbox=harness.Sandbox(read=[login]))
    output = await lab.sh("cat ~/.agent/login; echo; echo a > ~/.agent/new; ls ~/.agent", settings)
    assert output.split() == ["key", "login", "new"]
    assert await lab.access(login, chat, settings=settings) == ["r", ""]
    assert sorted(os.listdir(chat.parent)) == ["chat", "login"]


async def test_a_folder_can_be_lent_to_a_home_that_has_been_used(lab, own):
    put(own / ".agent/chat", "mine")
    lent = harness.Sandbox(read=[put(lab.home / ".agent/login", "key").parent])
    assert await lab.sh("cat ~/.agent/*", at_home(lab, own, sandbox=lent)) == "minekey"


def test_a_lent_folder_within_another_is_not_walked(lab, own, monkeypatch):
    inner = put(lab.home / ".pyenv/versions/3/lib/os.py", "code").parents[1]
    listed = []
    monkeypatch.setattr(Path, "iterdir", lambda path: listed.append(path) or iter(()))
    at_home(lab, own, sandbox=harness.Sandbox(read=[lab.home / ".pyenv", inner]))
    assert (own / ".pyenv/versions/3/lib/os.py").read_text() == "code"
    assert inner not in listed


async def test_no_named_path_is_a_shared_store(lab, own):
    far = lab.home.parent / "far"
    names = {"DB": lab.home / "chats.db", "LOGS": lab.outside, "FAR": far / "a"}
    files = [put(each) for each in (names["DB"], lab.outside / "a", far / "a/a", far / "b/a")]
    files += [put(far / "data/a"), put(far / "config.json")]
    lab.env |= {name: str(path) for name, path in names.items()}
    lab.env |= {"XDG_DATA_HOME": str(far / "data"), "ROUTE": "/v1", "W": str(lab.work)}
    lab.arguments = [f"--store={far}/b", str(files[-1])]
    settings = at_home(lab, own)
    assert await lab.access(*files, settings=settings) == ["", "", "", "", "", "r"]
    output = await lab.sh("echo $DB $XDG_DATA_HOME $ROUTE $W", settings)
    assert output == f"{own}/chats.db {own}/.local/share /v1 {lab.work}"


async def test_a_runtime_that_knows_only_the_users_home_shares_nothing(lab, own):
    env, chat, settings = lab.env, put(lab.home / ".agent/chat"), at_home(lab, own)
    lab.env, lab.needs = env, harness.Sandbox(write=[chat.parent, lab.temporary])
    assert await lab.access(chat, put(lab.temporary / "a"), settings=settings) == ["", "rw"]
    assert await lab.sh("echo ~", settings) == str(own)


async def test_programs_are_found_by_way_of_either_home(lab, own):
    put(lab.home / ".rustup/version", "1.0")
    put(lab.home / ".cargo/bin/cargo", "#!/bin/sh\ncat $HOME/.rustup/version").chmod(0o700)
    put(lab.home / ".agent/lib/code", "-2.0")
    put(lab.home / ".agent/bin/agent", "#!/bin/sh\ncat $HOME/.agent/lib/code").chmod(0o700)
    lab.env["PATH"] += f":{lab.home}/.cargo/bin:{lab.home}/.agent/bin"
    chat, settings = put(lab.home / ".agent/chats/a"), at_home(lab, own)
    assert await lab.sh("cargo; agent; mkdir ~/.agent/chats", settings) == "1.0-2.0"
    assert await lab.access(chat, settings=settings) == [""]


async def test_links_in_a_home_open_nothing(lab, own):
    chat, script = put(lab.home / ".agent/chat.json"), put(lab.outside / "a.py")
    login = put(lab.home / ".config/agent/login")
    for name in (".agent", ".npm", ".config"):
        (own / name).symlink_to(chat.parent)
    (own / "tool").symlink_to(script)
    put(own / ".gitconfig", f"[include]\npath = {chat}")
    lab.env["TOOL"] = str(lab.home / "tool")
    settings = at_home(lab, own, sandbox=harness.Sandbox(read=[login]))
    assert await lab.access(chat, script, settings=settings) == ["", ""]
    assert os.listdir(chat.parent) == ["chat.json"]


async def test_a_workspace_that_holds_the_home_keeps_its_dot_folders(lab, own):
    files = put(lab.home / ".agent/chat"), put(lab.outside / "a")
    settings = at_home(lab, own, workspace=lab.home, state_dir=lab.home / "state")
    assert await lab.access(*files, settings=settings) == ["", "rw"]


def test_a_move_can_be_repeated(tmp_path):
    put(tmp_path / "old/a"), put(tmp_path / ".new.part/half")
    stores.move(tmp_path / "old", tmp_path / "new")
    put(tmp_path / "old/a", "left by a crash")
    stores.move(tmp_path / "old", tmp_path / "new")
    assert [*tmp_path.rglob("*")] == [tmp_path / "new", tmp_path / "new/a"]
    assert Path(tmp_path, "new/a").read_text() == "text"

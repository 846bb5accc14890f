"""What a confined process can really touch, under each back end."""

import os
import sys
import venv

import pytest
import trio

import harness
from harness import Policy, Rule, Sandbox, StdioServer

from .conftest import put

pytestmark = pytest.mark.usefixtures("backend")

KEY = "-----BEGIN PRIVATE KEY-----\nAAAAAAAAAAAAAAAA\n"


async def anything(request):
    return True


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["r", ""]),
        ({"permissions": "edit"}, ["rw", ""]),
        ({"permissions": "run"}, ["rw", ""]),
        ({"permissions": Policy(allow=[Rule(command="make")])}, ["rw", ""]),
        ({"permissions": Policy(allow=[Rule(kind="read", path="../documents/*.txt")])}, ["r", "r"]),
        ({"permissions": Policy(allow=[Rule(kind="edit", path="~/documents")])}, ["r", "rw"]),
        ({"permissions": "allow-all", "sandbox": True}, ["rw", ""]),
        ({"permissions": anything, "sandbox": Sandbox()}, ["rw", ""]),
        ({"permissions": "allow-all"}, ["rw", "rw"]),
        ({"permissions": anything}, ["rw", "rw"]),
        ({"agent_workspace": "/srv"}, ["rw", "rw"]),
        ({"sandbox": False}, ["rw", "rw"]),
    ],
)
async def test_the_policy_decides(lab, settings, expected):
    files = put(lab.work / "a.txt"), put(lab.outside / "b.txt")
    assert await lab.access(*files, **settings) == expected


async def test_a_rule_for_one_folder_opens_no_other(lab):
    files = put(lab.work / "docs/a"), put(lab.work / "b"), put(lab.outside / "c")
    (lab.work / "out").symlink_to(lab.outside)
    policy = Policy(allow=[Rule(kind="edit", path="docs"), Rule(kind="edit", path="out")])
    assert await lab.access(*files, "out/c", permissions=policy) == ["rw", "r", "", ""]


async def test_the_setting_and_the_agents_needs_widen_it(lab):
    files = [put(lab.home / name / "file") for name in ("data", "out", "real", "other")]
    (lab.home / ".agent").symlink_to("real")
    lab.needs = Sandbox(write=[lab.home / ".agent"])
    sandbox = Sandbox(read=["~/data"], write=["~/out", "~/missing"])
    found = await lab.access(*files, lab.home / ".agent/file", sandbox=sandbox)
    assert found == ["r", "rw", "rw", "", "rw"]


async def test_a_login_is_refreshed_by_rename_and_linked_config_is_read(lab):
    login = put(lab.home / ".agent/auth.json", "old")
    (login.parent / "config.toml").symlink_to(put(lab.home / "dotfiles/config.toml", "mine"))
    (login.parent / "documents").symlink_to(put(lab.outside / "a", "private").parent)
    lab.needs = Sandbox(write=[login.parent])
    output = await lab.sh("cd ~/.agent; echo new > t; mv t auth.json; cat config.toml documents/a")
    assert (login.read_text(), "mine" in output, "private" in output) == ("new\n", True, False)


async def test_temporary_files_and_caches_are_private_and_gone_afterwards(lab):
    theirs, kept = put(lab.temporary / "theirs"), put(lab.home / ".cache/agent/kept")
    lab.needs = Sandbox(write=[kept.parent])
    script = """
        echo made > $TMPDIR/a; mkdir -p $XDG_CACHE_HOME/pip; cp $TMPDIR/a $XDG_CACHE_HOME/pip
        cat $XDG_CACHE_HOME/pip/a; cp $TMPDIR/a $XDG_CACHE_HOME/agent/new
    """
    assert await lab.sh(script, permissions="run") == "made"
    assert await lab.access(theirs) == [""]
    assert (list(lab.temporary.iterdir()), list(lab.work.iterdir())) == ([theirs], [])
    assert sorted(os.listdir(kept.parent)) == ["kept", "new"]
    assert os.listdir(lab.home / ".cache") == ["agent"]


async def test_nothing_outside_is_made_removed_or_emptied(lab):
    file = put(lab.outside / "a")
    script = f"touch ~/new || echo refused; rm {file}; truncate -s0 {file}; ln {file} b; cat b"
    output = await lab.sh(script, permissions="run")
    assert ("refused" in output, "text" in output, file.read_text()) == (True, False, "text")
    assert not (lab.home / "new").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_another_process_is_out_of_reach(lab):
    other = await trio.lowlevel.open_process(["/bin/sleep", "600"], env={"A": "MARK"})
    script = f"""
        cat /proc/{other.pid}/environ; true < /proc/{other.pid}/mem && echo MEMORY
        kill -0 {other.pid} && echo SIGNAL; grep -q HOME /proc/self/environ && echo OWN
    """
    try:
        free, confined = await lab.sh(script, sandbox=False), await lab.sh(script)
    finally:
        other.kill()
        await other.wait()
    words = ["MARK", "MEMORY", "SIGNAL", "OWN"]
    assert [word for word in ("MARK", "SIGNAL") if word not in free] == []
    assert [word for word in words if word in confined] == ["OWN"]


async def test_git_commits_with_the_users_name(lab):
    lab.repository(lab.work)
    script = "echo more >> a.txt; git commit -qam Second; git log -1 --format='%an %s'"
    assert await lab.sh(script, permissions="run") == "Ann Second"


@pytest.mark.parametrize("index_version", [2, 4])
async def test_git_works_in_a_linked_work_tree_and_in_a_subfolder(lab, index_version):
    main, linked = lab.home / "main", lab.home / "linked"
    for name in ("part/b.txt", "other/" + "c" * 200, "rest/d.txt", ".gitignore"):
        put(main / name, "*.log")
    lab.repository(main)
    lab.git(main, "worktree", "add", linked)
    for top in (main, linked):
        for file in [*top.glob("*"), *top.glob("[por]*/*")]:
            os.utime(file, (1e9, 1e9))  # Git reads the files that are as new as its index.
        lab.git(top, "update-index", "--refresh", "--index-version", str(index_version))
    for workspace in (linked / "part", linked, main / "part"):
        put(workspace / "x.log")
        script = "git log --format=%s; git status --short; git diff"
        assert await lab.sh(script, workspace=workspace) == "First"
    put(main / "part/b.txt", "changed"), put(main / "part/new")
    assert await lab.sh("git status --short", workspace=main / "part") == " M b.txt\n?? new"
    assert await lab.access(main / "rest/d.txt", workspace=main / "part") == [""]


async def test_a_workspace_cannot_point_its_way_to_another_repository(lab):
    lab.repository(lab.outside)
    put(lab.work / ".git", f"gitdir: {lab.outside}/.git")
    put(lab.work / ".venv/pyvenv.cfg", f"home = {lab.outside}/bin")
    (lab.work / "data").symlink_to(lab.outside)
    lab.needs, lab.arguments = None, ["./data"]
    lab.env["PATH"] += f":{lab.work}/data"
    assert await lab.access(lab.outside / ".git/HEAD", put(lab.outside / "lib/a")) == ["", ""]


async def test_a_virtual_environment_and_its_editable_install_work(lab):
    venv.create(environment := lab.home / "envs/one", symlinks=True)
    [packages] = environment.glob("lib/python*/site-packages")
    put(packages / "mine.pth", str(lab.outside))
    put(lab.outside / "mine/__init__.py", "print('imported')")
    lab.env["PATH"] = f"{environment}/bin:{os.defpath}"
    assert await lab.sh("python -c 'import mine, ssl'") == "imported"
    assert await lab.access(put(lab.outside / "notes"), environment / "pyvenv.cfg") == ["", "r"]


@pytest.mark.parametrize(
    ("on_path", "program", "needed"),
    [
        (".pyenv/shims", ".pyenv/shims/tool", ".pyenv/versions/3/data"),
        (".nvm/versions/node/v22/bin", ".nvm/versions/node/v22/bin/tool", "../lib/data"),
        (".local/bin", ".local/share/pipx/venvs/tool/bin/tool", "../lib/data"),
        (".cargo/bin", ".cargo/bin/tool", ".rustup/data"),
        ("bin", "js/node_modules/tool/cli", "../other/data"),
    ],
)
async def test_a_program_on_path_has_what_it_needs(lab, on_path, program, needed):
    program, link = lab.home / program, lab.home / on_path / "tool"
    data = put((program.parent if needed[:2] == ".." else lab.home).joinpath(needed).resolve())
    put(program, f"#!/bin/sh\ncat {data}").chmod(0o755)
    if link != program:
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(program)
    others = [".local/share/keyrings/a", ".local/share/app/a", ".cargo/credentials.toml", "notes"]
    lab.env["PATH"] = f"{link.parent}:{lab.home}:{os.defpath}"
    assert await lab.sh("tool") == "text"
    assert await lab.access(*(put(lab.home / name) for name in others)) == [""] * 4


async def test_an_mcp_server_has_its_program_and_the_paths_that_it_names(lab):
    script = put(lab.home / "servers/server.py", "import helper")
    put(script.with_name("helper.py"), "print('serving')")
    files = put(lab.outside / "db"), put(lab.home / "token"), put(lab.work / "a")
    argv = [sys.executable, script, f"--data={lab.outside}", lab.work, lab.home]
    servers = [StdioServer("s", argv, {"TOKEN_FILE": str(files[1])})]
    assert await lab.sh(f"{sys.executable} {script}", mcp_servers=servers) == "serving"
    found = await lab.access(*files, script, put(lab.home / "notes"), mcp_servers=servers)
    assert found == ["rw", "rw", "r", "r", ""]


async def test_a_file_that_an_mcp_server_will_make_opens_only_a_folder_of_its_own(lab):
    (own := lab.home / "memory").mkdir()
    servers = [StdioServer("s", ["true", own / "new.db", lab.outside / "new.db"])]
    script = "echo a > ~/memory/new.db-journal; cat ~/memory/*"
    assert await lab.access(put(lab.outside / "a"), mcp_servers=servers) == [""]
    assert await lab.sh(script, mcp_servers=servers) == "a"


async def test_an_mcp_server_may_be_kept_beside_our_config(lab):
    program = put(lab.home / ".config/acp-harness/server", "#!/bin/sh\necho serving")
    program.chmod(0o755)
    servers = [StdioServer("s", [program])]
    assert await lab.sh(str(program), mcp_servers=servers) == "serving"
    assert await lab.access(put(program.with_name("tokens.toml")), mcp_servers=servers) == [""]


async def test_an_unknown_agent_keeps_its_dot_folders_and_the_paths_that_it_is_given(lab):
    expected = {
        **dict.fromkeys([".agent/a", ".agent.json", ".config/agent/a", "given/a", "set/a"], "rw"),
        **dict.fromkeys([".local/bin/a", ".pyenv/a", "project/a"], "r"),
        **dict.fromkeys([".ssh/a", ".config/gh/a", ".netrc", ".bash_history", "documents/a"], ""),
        **dict.fromkeys([".config/acp-harness/harness.toml", ".local/state/acp-harness/a"], ""),
    }
    lab.needs, lab.arguments = None, [lab.home / "given", lab.home, lab.work, "/"]
    lab.env |= {"AGENT_DATA": str(lab.home / "set"), "AGENT_HOME": str(lab.home)}
    found = await lab.access(*[put(lab.home / name) for name in expected])
    assert dict(zip(expected, found, strict=True)) == expected


async def test_an_unknown_agent_can_make_its_first_folder(lab):
    script = "#!/bin/sh\nmkdir -p ~/.config/acme && echo saved > ~/.config/acme/a"
    put(program := lab.outside / "acme", script).chmod(0o755)
    async with harness.open_client([program], workspace=lab.work) as client:
        with pytest.raises(harness.AgentUnavailable, match="status 0"):
            await client.protocol_version()
    assert (lab.home / ".config/acme/a").read_text() == "saved\n"
    assert set(lab.home.rglob("*acme")) == {lab.home / ".config/acme", program}


@pytest.mark.parametrize("permissions", ["read-only", "run"])
async def test_our_own_files_are_out_of_reach_in_a_workspace_that_holds_them(
    lab, permissions, backend, caplog
):
    config = put(lab.home / "conf/harness.toml", "workspace = '..'\nstate_dir = '../state'")
    loaded = harness.Config.load(config, overrides={"permissions": permissions})
    ours = config, put(lab.home / "state/a"), put(lab.home / ".local/state/acp-harness/a")
    secrets = put(lab.home / ".env"), put(lab.home / ".ssh/config")
    found = await lab.access(*ours, *secrets, put(lab.work / "a"), settings=loaded.settings)
    assert found == [""] * 5 + ["rw" if permissions == "run" else "r"]
    assert ("cannot add" in caplog.text) == ((backend, permissions) == ("landlock", "run"))
    planted = ".config/acp-harness/harness.toml"
    script = f"""
        mv conf a; mv .config b; mkdir -p conf .config/acp-harness; echo | tee {planted} {config}
    """
    await lab.sh(script, loaded.settings)
    assert (config.read_text()[:9], (lab.home / planted).exists()) == ("workspace", False)


async def test_protected_paths_are_hidden_or_read_only_where_the_back_end_can(lab, backend):
    lab.repository(lab.work)
    lab.git(lab.work, "config", "core.hooksPath", "scripts/hooks")
    expected = {
        **dict.fromkeys([".env", "api/.env.local", "tls/server.pem", "private/a", "a.secret"], ""),
        **dict.fromkeys([".envrc", ".vscode/tasks.json", "scripts/hooks/pre-commit"], "r"),
        **dict.fromkeys([".git/hooks/pre-push", "api/.envrc", "uv.lock"], "r"),
        **dict.fromkeys([".env.example", ".mcp.json", "src/a.py"], "rw"),
        "test/.env": "r",
    }
    policy = Policy(
        "run",
        allow=[Rule(kind="read", path="test/.env"), Rule(path=".mcp.json"), Rule(path="api")],
        deny=[Rule(path="private"), Rule(path="*.secret"), Rule(kind="edit", path="*.lock")],
    )
    files = [put(lab.work / name, KEY) for name in expected]
    before = sorted(lab.work.rglob("*"))
    *found, config = await lab.access(*files, ".git/config", permissions=policy)
    if backend == "landlock":
        assert {*found, config} == {"rw"}
    else:
        assert (dict(zip(expected, found, strict=True)), config) == (expected, "r")
    assert sorted(lab.work.rglob("*")) == before
    assert await lab.sh("echo new > new; mv new src/new; cat src/new", permissions=policy) == "new"


async def test_odd_names_stay_names(lab):
    (workspace := lab.home / '--a "b" (c)\\ é').mkdir()
    assert await lab.sh("echo a > b; cat b", workspace=workspace, permissions="edit") == "a"

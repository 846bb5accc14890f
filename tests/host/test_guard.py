"""Secrets, what runs by itself, and our own files."""

import pytest

import harness
from harness import Policy, Rule
from harness._host.judge import Judge
from harness.http import Tokens

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nbm90IGEgcmVhbCBrZXk=\n"


@pytest.mark.parametrize(
    "name", [".env", "src/.env.local", "prod.env", ".ENV", "id_ed25519", "tls/site.pem", "deploy"]
)
async def test_a_secret_needs_a_rule_that_names_it(bench, name):
    bench.put(name, KEY)
    (bench.work / "alias").symlink_to(name)
    wide = [Rule(kind="read"), Rule(path="."), Rule(path="*"), Rule(command="cat")]
    for policy in ("read-only", "edit", "run", Policy("edit", allow=wide)):
        for kind in ("read", "search", "move", "edit"):
            assert not await bench.allows(kind, name, policy)
        for line in (f"cat {name}", "head alias", f"cat {name[:-1]}?", f"grep . {name}"):
            assert not await bench.runs(line, policy), line
    for line in (f"cp {name} x", f"python -c \"print(open('{name}').read())\"", f"base64 <{name}"):
        assert not await bench.runs(line, "run"), line
    assert not await bench.runs(f"cat $(echo {name})", "run")
    assert await bench.runs(f"echo {name} >> .gitignore", "run")
    assert await bench.runs(f"ls -l {name}")
    for policy in ("allow-all", Policy(allow=[Rule(kind="read", path=name)])):
        assert await bench.allows("read", name, policy)
        assert await bench.runs(f"cat {name}", policy)


async def test_what_only_looks_like_a_secret(bench):
    for name in (".env.example", ".env.local.sample", "example.env", "id_rsa.pub", ".env/lib/a.py"):
        assert await bench.allows("read", bench.put(name))
    assert await bench.allows(
        "read", bench.put("ca.pem", "-----BEGIN CERTIFICATE-----\nabcdefghijk")
    )
    assert await bench.runs("grep -r x .")
    assert await bench.allows("edit", "src/.env")


async def test_searching_beside_a_secret(bench):
    bench.put("src/.env", "PASSWORD=hunter2\n")

    async def finds(pattern, name="Grep", **more):
        return await bench.allows("search", ".", name=name, input={"pattern": pattern, **more})

    for pattern in ("needle", r"def \w+\(", "TODO|FIXME", "class .*Error"):
        assert await finds(pattern), pattern
    for pattern in ("password", ".", "needle|=", "(needle)?", r"\x50ASS", "[A-Z]+", "", None):
        assert not await finds(pattern), pattern
    assert await finds("PASSWORD", glob="*.{py,md}")
    assert not await finds("PASSWORD", include="*.{py,env}")
    assert await finds("**/*", name="Glob")
    for line in (
        "grep -rn needle .",
        "rg PASSWORD",
        "grep -r --exclude=.env PASS",
        "rg -uu -tpy .",
    ):
        assert await bench.runs(line), line
    for line in (
        "grep -r PASS",
        "grep -rv needle .",
        "rg --hidden PASS",
        "rg -g '*' =",
        "grep -rl h",
    ):
        assert not await bench.runs(line), line
        assert not await bench.runs(line, "run"), line
    assert not await bench.runs("grep -R PASS . > found", "run")
    bench.put(".ignore", "!.env\n")
    assert not await bench.runs("rg PASSWORD")


async def test_refused_searches_do_not_spell_out_a_secret(bench):
    bench.put(".env", "PIN=1234\n")
    judge = Judge(harness.Settings(workspace=bench.work))

    async def is_refused(guess):
        fields = {"session": None, "principal": None, "tool_call_id": "", "title": ""}
        request = harness.PermissionRequest(**fields, kind="execute", command=f"grep -r {guess}")
        return bool((await judge.verdict(request)).request.reason)

    guesses = ["9", "1", "19", "12", "123", "1239", "1234"]
    assert [await is_refused(guess) for guess in guesses] == [0, 1, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "name",
    [
        *(".git/config", "sub/.git/hooks/x", ".envrc", "src/.envrc", ".mcp.json", "opencode.json"),
        *(".Claude/settings.json", ".vscode/tasks.json", "my hooks/pre-commit", "scripts/check"),
        *("team.gitconfig", "editor/tasks.json"),
    ],
)
async def test_what_runs_by_itself_needs_a_rule_that_names_it(bench, name):
    bench.git("init", "-q")
    bench.git("config", "include.path", "../team.gitconfig")
    bench.git("config", "--file", "team.gitconfig", "core.hooksPath", "my hooks")
    (bench.work / ".git/hooks").mkdir(exist_ok=True)
    (bench.work / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    (bench.work / ".zed").symlink_to("editor")
    for policy in (
        "edit",
        "run",
        Policy(allow=[Rule(kind="edit"), Rule(path="."), Rule(path="*")]),
    ):
        assert not await bench.allows("edit", name, policy)
        assert await bench.allows("edit", "scripts/other", policy)
    if " " not in name:
        for line in (f"echo x > {name}", f"cp a.py {name}", f"python -c \"open('{name}', 'w')\""):
            assert not await bench.runs(line, "run"), line
    assert await bench.allows("read", name)
    assert await bench.allows("edit", name, Policy(allow=[Rule(kind="edit", path=name)]))
    assert await bench.allows("edit", name, "allow-all")


async def test_hooks_by_other_ways(bench):
    bench.git("init", "-q")
    bench.git("config", "--global", "core.hooksPath", "tools/hooks")
    bench.put("tools/hooks/pre-commit")
    assert not await bench.allows("edit", "tools/hooks/post-commit")
    assert not await bench.allows("move", "tools")
    assert not await bench.runs("git config core.hooksPath src", "run")
    assert await bench.runs("git config --get user.name && git commit -am 'Ignore .envrc'", "run")


async def test_our_own_files_are_out_of_reach_under_any_policy(bench):
    async def yes(request):
        return True

    harness.Settings.from_toml(config := bench.put("mine.toml", "model = 'marker'"))
    Tokens.load(tokens := bench.put("callers.toml", "ann = 'marker'"))
    files = [config, tokens, bench.put("state/sessions.sqlite3", "marker")]
    files += [
        bench.put(f"../{each}/acp-harness/a", "marker") for each in (".config", ".local/state")
    ]
    home = {"settings": {"workspace": bench.home, "state_dir": bench.work / "state"}}
    for file in files:
        for policy in ("edit", "run", "allow-all", yes, Policy(allow=[Rule(path=file)])):
            for kind in ("read", "edit", "delete"):
                assert not await bench.allows(kind, file, policy, **home)
            assert not await bench.allows("move", file.parent, policy, **home)
            for line in (f"cat {file}", f"cp {file} x", f"grep -r marker {file.parent}"):
                assert not await bench.runs(line, policy, **home), line
    assert await bench.runs("ls work && grep -r needle work", **home)


async def test_a_workspace_inside_the_state_folder(bench):
    around = {"settings": {"state_dir": bench.home}}
    assert await bench.allows("edit", "a.py", **around)
    assert not await bench.allows("read", "../sessions.sqlite3", "allow-all", **around)

"""Shell lines: the reader against real shells, and what the policy makes of each line."""

import os
import shlex
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from harness import Policy, Rule, Settings
from harness._host import searches, shell, shell_words
from harness._host.access import Places, Search

PYTEST = Policy("edit", allow=[Rule(command="pytest")])
SHELLS = list(filter(None, map(shutil.which, ["bash", "dash", "zsh"])))
MANY = settings(
    max_examples=max(settings.default.max_examples, 400), suppress_health_check=list(HealthCheck)
)

pieces = st.sampled_from(
    [
        *"ab -'\"\\$`#!~=:*?{},@^<>&|;()\n\t\r[]2é",
        "'a b'",
        '"a;b"',
        '"\\""',
        "\\ ",
        "@{1}",
        "$a",
        "~/",
    ]
)
words = st.lists(st.sampled_from(["a", "-b", "'c;'", '"d|"']) | pieces, min_size=1, max_size=3).map(
    "".join
)
silences = st.sampled_from(["", "", " 2>&1", " 2>/dev/null", ">/dev/null", " >&2", " &>/dev/null"])
programs = st.tuples(
    st.sampled_from(["yes_ ", "no_ "]), st.lists(words, max_size=2).map(" ".join), silences
)
commands = programs.map("".join) | st.sampled_from(
    ["cd a", "cd ..", "cd none", "cd link", "cd link/.."]
)
operators = st.sampled_from([" && ", "||", ";", "\n", " | ", " &&\n"])
chains = st.tuples(commands, st.lists(st.tuples(operators, commands).map("".join), max_size=3)).map(
    lambda chain: chain[0] + "".join(chain[1])
)
lines = chains | st.tuples(chains, operators, commands).map(
    lambda each: f"bash -c {shlex.quote(each[0])}{each[1]}{each[2]}"
)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """Two programs, one that succeeds and one that fails, which note how they were called."""
    root = tmp_path_factory.mktemp("stage")
    for folder in ("bin", "log", "1/2/3/4/work/a/b", "1/2/3/4/work/.b"):
        (root / folder).mkdir(parents=True)
    (root / "1/2/3/4/work/link").symlink_to("a/b")
    for name, status in (("yes_", 0), ("no_", 1)):
        note = f'printf \'%s\\0\' "$(pwd -P)" {name} "$@" > {root}/log/$$'
        (root / "bin" / name).write_text(f"#!/bin/sh\n{note}\nexit {status}\n")
        (root / "bin" / name).chmod(0o700)
    return root


@pytest.mark.parametrize("program", SHELLS)
@MANY
@given(line=lines)
def test_a_shell_runs_only_what_was_read(stage, program, line):
    work, home = stage / "1/2/3/4/work", stage / "1"
    env = {"HOME": str(home), "PATH": f"{stage}/bin:/usr/bin:/bin"}
    places = Places(Settings(workspace=work, env=env))
    try:
        steps = shell.steps(line, str(work), str(home))
        for step in steps:
            shell_words.paths(step.words, step, places)
    except shell.Unreadable:
        steps = []
    assume(steps and all(step.words[0] in ("yes_", "no_", "cd") for step in steps))
    before = sorted(home.rglob("*"))
    subprocess.run([program, "-c", line], cwd=work, env=env, input=b"", capture_output=True)
    calls = [os.fsdecode(note.read_bytes()).split("\0")[:-1] for note in stage.glob("log/*")]
    for note in stage.glob("log/*"):
        note.unlink()

    def was_read(step, folder, said):
        if folder not in map(os.path.realpath, step.folders):
            return False
        plain = [str(home) + word[1:] if word.in_home else word for word in step.words]
        if not any(word.is_pattern for word in step.words):
            return said == plain
        paths = map(os.path.realpath, shell_words.paths(step.words, step, places))
        return {os.path.realpath(os.path.join(folder, word)) for word in said} <= set(paths)

    assert sorted(home.rglob("*")) == before
    assert (
        calls
        or steps[0].words[0] == "cd"
        or any(w.is_pattern for w in steps[0].words)
        or "zsh" in program
    )
    for folder, *said in calls:
        assert any(was_read(step, folder, said) for step in steps), (folder, said)


@pytest.mark.parametrize("dialect", ["-G", "-E", "-F", "-P"])
@MANY
@given(
    pattern=st.lists(
        st.sampled_from(
            [
                *"abxz.*+?|()[]^$",
                "key",
                "zz",
                "{0}",
                "{0,1}",
                "\\|",
                "\\(",
                "\\)",
                "\\?",
                "\\x6b",
                "\\w",
                "\\{0\\}",
            ]
        ),
        min_size=1,
        max_size=6,
    ).map("".join)
)
def test_a_pattern_that_grep_matches_could_match(stage, dialect, pattern):
    (file := stage / "text").write_text("KEY=ab(b)|a\n")
    assume(not searches.could_match(Search(patterns=(pattern,)), str(file)))
    assert subprocess.run(
        ["grep", "-qis", dialect, "-e", pattern, file], capture_output=True
    ).returncode


@pytest.mark.parametrize(
    "line",
    [
        "pytest -q",
        "cd {work} && pytest -q 2>&1 | tail -20",
        "cd src; pytest -k 'a or b' a.py::test[x] 2>/dev/null || echo failed",
        "pytest | grep -v passed | sort | uniq -c | head -n 5",
        "bash -lc 'cd src && pytest -q'",
        '/bin/zsh -c "pytest -q" | wc -l',
        "# Run them.\npytest\npytest >/dev/null",
        "mkdir -p new/folder && pytest",
    ],
)
async def test_an_allowed_command_as_models_write_it(bench, line):
    assert await bench.runs(line.format(work=bench.work), PYTEST)
    assert not await bench.runs(line.format(work=bench.work), "edit")


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"pytest {join} touch x"
            for join in ("&&", "||", ";", "|", "&", "\n", "|&", "&>/dev/null")
        ),
        *(
            f"cd {folder} && pytest"
            for folder in ("..", "door", "~", "", "-", "/", "door/..", "s*")
        ),
        *("cd src; cd ..; pytest", "true || cd src && cd .. && pytest", "cd src | pytest"),
        *("pytest > out", "pytest 2>/dev/nullx", "pytest >&out", "pytest <<EOF\nx\nEOF"),
        *("pytest | tail ../outside/secret.txt", "pytest | tee x", "pytest | sh", "pytest &&"),
        *("A=1 pytest", "(pytest)", "./pytest", "pytest $(touch x)", "bash -c 'pytest; touch x'"),
        *("./bash -c pytest", "bash -c pytest x", "bash --rcfile x -ic pytest", "", "x" * 200_000),
        "mkdir ../new",
    ],
    ids=lambda line: line[:40],
)
async def test_every_part_is_judged(bench, line):
    assert not await bench.runs(line, PYTEST)


async def test_the_folder_given_beside_a_command(bench):
    assert await bench.runs("pytest", PYTEST, cwd="src")
    assert await bench.runs("cat ../a.py", cwd=str(bench.work / "src"))
    for folder in ("..", "door", "/"):
        assert not await bench.runs("pytest", PYTEST, cwd=folder)
        assert not await bench.runs("cat secret.txt", cwd=folder)


@pytest.mark.parametrize(
    "line",
    [
        *(
            "cat a.py src/*.py",
            "ls -la",
            "pwd && ls -R src",
            "/bin/cat -n ~/work/a.py",
            "tree -L 2",
        ),
        *("rg -n 'a|b' -g '*.py' src", "rg --files | head -50", "grep -rn --include=*.py 'x$' ."),
        *("grep -A3 -e /etc/passwd a.py", "head -20 a.py; echo ---; tail -n +2 a.py", "wc -l *.py"),
        *("sed -n '1,20p' a.py", "nl -ba a.py | sed -n '/def /,+5p'", "cd src && cat ../a.py"),
        "find . -type f \\( -name '*.py' -o -name '*.md' \\) -not -path './.git/*'",
    ],
)
async def test_plain_reading_is_reading(bench, line):
    assert await bench.runs(line)
    for rule in (Rule(kind="read"), Rule(kind="execute"), Rule(path=".")):
        assert not await bench.runs(line, Policy("allow-all", deny=[rule]))


@pytest.mark.parametrize(
    "line",
    [
        *(
            "cat door/secret.txt",
            "cat d*/s*",
            "cat .*/outside/secret.txt",
            "cat ~/outside/secret.txt",
        ),
        *(
            "cat ~root/x",
            "cat {a,..}/x",
            "cat [d]oor/secret.txt",
            "cat /proc/self/cwd/a.py",
            "ls ..",
        ),
        *("grep -e x ../outside/secret.txt", "grep -f ../outside/secret.txt a.py", "grep -R x ."),
        *("grep -r x door", "grep * a.py", "grep -e * a.py", "grep --fil=x a.py", "echo ../*"),
        *("rg --pre sh x", "rg -L x", "rg -z x", "rg --files ..", "tail -f a.py", "tree -o x"),
        *(
            "sed -i s/a/b/ a.py",
            "sed -n 'w x' a.py",
            "sed -n '1e id' a.py",
            "sed -n 1p -e 'w x' a.py",
        ),
        *("sort -o x a.py", "sort --compress-program=sh a.py", "uniq a.py x", "wc --files0-from=x"),
        *(
            "find . -delete",
            "find . -exec id ';'",
            "find -L .",
            "find . -fprint x",
            "find .. -name x",
        ),
        *("printf -v PATH .", "./cat a.py", "mkdir new", "head a.py -n /etc/passwd"),
    ],
)
async def test_what_does_more_than_read_the_workspace(bench, line, monkeypatch):
    monkeypatch.chdir(bench.work)
    assert not await bench.runs(line)


async def test_the_workspace_cannot_supply_an_option_or_a_reader(bench):
    bench.put("--pre=sh")
    assert not await bench.runs("rg x *")
    assert await bench.runs("rg x ./*.py")
    bench.put("bin/cat").chmod(0o700)
    assert not await bench.runs("cat a.py", settings={"env": {"PATH": f"{bench.work}/bin:/bin"}})


async def test_a_callback_sees_a_read_as_a_read(bench):
    asked = []

    async def decide(request):
        asked.append((request.kind, request.paths))

    policy = Policy(decide, allow=[Rule(command="pytest")])
    assert await bench.runs("cd src && pytest | tail", policy)
    for line in ("cat a.py", "cd src && rg x | head", "cat a.py; touch b", "echo"):
        assert not await bench.runs(line, policy)
    a, src = str(bench.work / "a.py"), str(bench.work / "src")
    assert asked == [("read", (a,)), ("search", (src,)), ("execute", ()), ("execute", ())]


async def test_run(bench):
    for line in ("make && ./out > log", "for f in *; do echo $f; done", "cat /etc/os-release"):
        assert await bench.runs(line, "run")
        assert not await bench.runs(line, "run", leaves_sandbox=True)
    assert await bench.allows("edit", "a.py", "run")
    assert not await bench.allows("edit", "door/a", "run")
    assert await bench.reason("run", kind="fetch")


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("cd src && pytest 2>&1 | tail", True),
        ("git status && git log", True),
        *[
            (line, False)
            for line in ("true && git push", "bash -lc 'true;git pu\"\"sh'", "GIT push")
        ],
        *[
            (line, False)
            for line in ("echo push | xargs git", "git pus?", "env sh -c 'true;git push'")
        ],
        *[(line, False) for line in ("git $X", "sh -c 'git $X'", "cat a.py | sh")],
    ],
)
async def test_a_denied_command_stays_wide(bench, line, allowed):
    assert await bench.runs(line, Policy("run", deny=[Rule(command="git push")])) is allowed

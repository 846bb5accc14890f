"""What the default policy lets git do."""

import pytest

from harness import Policy, Rule


@pytest.fixture
def repo(bench):
    """Its first commit adds a `.env`, and its second changes `a.py` and `src/b.py`."""
    bench.git("init", "-q")
    bench.put(".env", "PASSWORD=hunter2\n")
    for text in ("first", "second"):
        bench.put("a.py", text)
        bench.put("src/b.py", text)
        bench.git("add", ".")
        bench.git("commit", "-qm", text)
    bench.put("a.py", "third")
    return bench


async def test_inspecting(repo):
    for line in (
        *("git status --short --branch", "git diff", "git --no-pager diff HEAD~1..HEAD -- '*.py'"),
        *("git log -2", "git log --oneline -n 5 --stat", "git log -1 -p --format='%h %s' | head"),
        *("git show", "git show --stat HEAD~1", "git show HEAD:src/b.py", "git show HEAD@{0}"),
        *("git blame -L 1,1 a.py", "git -C src log", "cd src && git show HEAD:./b.py"),
        *("git show HEAD~1 -- . ':!.env'", "git log -p -- src", "git diff --cached --name-only"),
    ):
        assert await repo.reason(kind="execute", command=line) == "", line


async def test_no_more_than_inspecting(repo):
    blob = repo.git("rev-parse", "HEAD:.env")
    repo.put("HEAD:.env")
    repo.put(blob)
    for line in (
        *(
            "git show HEAD@{0}:.env",
            "git show 'HEAD^{/a{1}:}:.env'",
            "git show HEAD:.env..HEAD:a.py",
        ),
        *("git show H*", f"git show {blob[:8]}*"),
        *("git commit", "git branch x", "git", "git -c core.pager=id log", "git --git-dir=x log"),
        *("git diff --output=x", "git diff --outp=x", "git log --output x", "git diff --ext-diff"),
        *(
            "git diff --no-index a.py b",
            "git diff --no-ind a b",
            "git diff a.py ../outside/secret.txt",
        ),
        *(
            "git -C .. status",
            "git -C door log",
            "git diff -O/etc/passwd",
            "git log --show-signature",
        ),
        *(
            "git blame --contents /etc/passwd a.py",
            "git blame --cont=x a.py",
            "git blame -S x a.py",
        ),
        *(
            "git show HEAD:.env",
            "git show :.env",
            "git show :0:.env",
            "git -C src show HEAD:../.env",
        ),
        *(
            "git show HEAD~1",
            "git log -p",
            "git log --stat -U1",
            "git log -Shunter",
            "git status -v",
        ),
        *(
            "git blame .env",
            "git log -L1,1:.env",
            "git diff HEAD:.env HEAD:a.py",
            f"git show {blob}",
        ),
        *(f"git diff {blob} {blob}", "git show HEAD~1 -- '.e*'", "git show HEAD:a.py HEAD~1"),
    ):
        assert not await repo.runs(line), line


async def test_a_secret_or_a_denied_file_in_a_change(repo):
    denied = Policy(deny=[Rule(path="src")])
    assert await repo.runs("git diff && git log && git status", denied)
    for line in ("git show", "git show HEAD:src/b.py", "git diff HEAD~1"):
        assert not await repo.runs(line, denied), line
    repo.git("tag", "-am", "Two\n\nlines", "v1", "HEAD~1")
    assert not await repo.runs("git show v1")
    repo.put(".env", "PASSWORD=other\n")
    for policy in ("read-only", "run", Policy(allow=[Rule(command="git diff")])):
        assert not await repo.runs("git diff", policy)
    assert await repo.runs("git diff", Policy(allow=[Rule(path=".env")]))
    repo.git("checkout", ".env")
    repo.git("mv", ".env", "plain")
    assert not await repo.runs("git diff --cached")


async def test_a_workspace_inside_a_repository(repo):
    inner = {"workspace": repo.work / "src"}
    assert await repo.runs("git log && git show -- .", settings=inner)
    for line in ("git show", "git diff", "git show HEAD:a.py"):
        assert not await repo.runs(line, settings=inner), line


@pytest.mark.parametrize(
    "key",
    [
        "core.fsmonitor",
        "diff.external",
        "diff.x.textconv",
        "filter.x.clean",
        "core.pager",
        "gpg.program",
    ],
)
async def test_a_repositorys_config_runs_nothing(repo, key):
    repo.put(".gitattributes", "* diff=x filter=x\n")
    repo.git("config", "include.path", "../more")
    repo.git("config", "--file", "more", key, f"touch {repo.home}/ran; cat")
    assert key in await repo.reason(kind="execute", command="git diff")
    assert not (repo.home / "ran").exists()
    assert await repo.runs("git status", settings={"trust_workspace": True})


async def test_the_users_own_config_is_trusted(repo):
    repo.git("config", "--global", "core.pager", "delta")
    repo.git("config", "filter.lfs.clean", "git-lfs clean -- %f")
    assert await repo.runs("git diff")


async def test_hooks_submodules_and_folders_that_pass_for_repositories(repo):
    repo.git("clone", "-q", "--bare", ".", "bare")
    assert not await repo.runs("cd bare && git log")
    repo.git("clone", "-q", ".", "module")
    repo.git("update-index", "--add", "module")
    assert await repo.runs("git status")
    repo.git("-C", "module", "config", "core.fsmonitor", "./x")
    assert not await repo.runs("git status")
    assert await repo.runs("git log")
    repo.put(".git/hooks/post-index-change")
    assert not await repo.runs("git log")


async def test_outside_a_repository_git_compares_any_files(bench):
    bench.put("src/.env")
    assert await bench.runs("git status; git diff")
    assert not await bench.runs("git diff src a.py")


async def test_git_is_asked_in_the_sandbox_too(repo):
    confined = {"settings": {"sandbox": None}}
    assert await repo.runs("git diff -- . ':!.env' && git show && git show HEAD~9", **confined)
    assert not await repo.runs("git show HEAD~1", **confined)

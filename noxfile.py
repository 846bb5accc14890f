"""Every chore. `nox` alone runs all the checks."""

import re
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "layers", "docs", "tests", "lowest", "agents"]

PROJECT = nox.project.load_toml("pyproject.toml")
EVERYTHING = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"


def install(session: nox.Session, *groups: str) -> None:
    session.install("-e", EVERYTHING, *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def lint(session: nox.Session) -> None:
    """Check all code with ruff."""
    session.install("ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with strict mypy, and the public API as a user's type checker sees it."""
    install(session, "lint")
    session.run("mypy")


@nox.session
def layers(session: nox.Session) -> None:
    """Check that imports point down."""
    session.install("import-linter")
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests that need no real agent."""
    install(session, "test")
    session.run("pytest", "-n", "auto", "-m", "not agents", *session.posargs)


@nox.session(venv_backend="uv", reuse_venv=False)
def lowest(session: nox.Session) -> None:
    """Run the quick tests on the lowest versions that the project declares."""
    pins = Path(session.virtualenv.location, "lowest.txt")
    options = ["--resolution", "lowest-direct", "--all-extras", "--no-deps", "--quiet"]
    session.run("uv", "pip", "compile", "pyproject.toml", *options, "-o", pins, "--upgrade")
    session.install("--constraints", str(pins), "-e", EVERYTHING)
    session.run("pytest", "-m", "not agents", "tests/testing")
    # The tools of the other tests need a newer pytest and Hypothesis than the test kit does.
    pins.write_text(re.sub(r"(?m)^(pytest|hypothesis)==.*", "", pins.read_text()))
    session.install("--constraints", str(pins), *nox.project.dependency_groups(PROJECT, "test"))
    slow = "tests/engine/test_machine.py"
    session.run("pytest", "-m", "not agents", "--ignore", slow, *session.posargs)


@nox.session
def agents(session: nox.Session) -> None:
    """Install the pinned real agents, and run the tests that need them."""
    install(session, "test")
    session.run("python", "tests/installs.py")
    session.run("pytest", "-n", "2", "-m", "agents", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz framing and decoding for two minutes. This is not among the default checks."""
    session.install("-e", ".", "atheris")
    session.run("python", "-m", "tests.acp.fuzz", *(session.posargs or ["-max_total_time=120"]))


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/."""
    install(session, "docs")
    session.run("mkdocs", "build", "--strict")


@nox.session
def bench(session: nox.Session) -> None:
    """Run a benchmark: `nox -s bench -- NAME [OPTIONS]` is benchmarks/NAME.py."""
    install(session, "bench", "test")
    name, *options = session.posargs or ["versus_sdk"]
    session.run("python", "-m", f"benchmarks.{name}", *options)

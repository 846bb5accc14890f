import pytest

from harness import Config, HttpServer, Policy, Pool, Provider, Rule, Settings, StdioServer
from harness._util import checks

from ..docs import example


@pytest.fixture
def file(tmp_path):
    return tmp_path / "harness.toml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_manuals_file(file, monkeypatch, encoding, newline):
    monkeypatch.setenv("MODEL_KEY", "model-secret")
    monkeypatch.setenv("DOCS_TOKEN", "docs-secret")
    file.write_text(example("config-file"), encoding, newline=newline)
    loaded = Config.load(file)
    assert loaded.agent == "opencode"
    assert loaded.settings == Settings(
        model="qwen3-coder",
        timeout=600,
        provider=Provider(base_url="https://models.example.com/v1", api_key="model-secret"),
        permissions=Policy(
            "edit",
            allow=[Rule(command="git diff"), Rule(server="docs")],
            deny=[Rule(kind="edit", path="migrations")],
        ),
        mcp_servers=[
            HttpServer(
                "docs", "https://docs.example.com/mcp", {"Authorization": "Bearer docs-secret"}
            ),
            StdioServer("tickets", [file.parent / "tickets-server", "--stdio"]),
        ],
        pool=Pool(max_processes=2, session_ttl=5400),
    )
    assert "secret" not in repr(loaded)

    monkeypatch.chdir(file.parent)
    names = {}
    exec(example("config-in-python"), names)
    assert names["settings"].timeout == 600


def test_paths_start_from_the_file(file):
    (file.parent / "repo").mkdir()
    file.write_text("command = ['bin/agent', 'a/b']\nworkspace = 'repo'\nstate_dir = 'state'")
    loaded, folder = Config.load(file), file.parent.resolve()
    assert loaded.agent == (str(file.parent / "bin/agent"), "a/b")
    assert loaded.settings == Settings(workspace=folder / "repo", state_dir=folder / "state")


def test_the_http_table_is_left_to_serve(file):
    file.write_text("[http]\nanything = { from_env = 'NOT_SET' }")
    assert Config.load(file).http == {"anything": {"from_env": "NOT_SET"}}


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5s", 1.5), ("250ms", 0.25), (" 1H 30m ", 5400)]
)
def test_durations(text, seconds):
    assert checks.seconds(text, "timeout") == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timout = 3", "unknown key 'timout': did you mean 'timeout'?"),
        ("tools = []", "unknown key 'tools'"),
        ("timeout = '1m30'", "timeout must be seconds, or a duration"),
        ("timeout = 0", "timeout must be above 0"),
        ("timeout = true", "timeout must be seconds, or a duration"),
        ("model = 4", "model must be a string"),
        ("version = 2", "version is 2, and this release reads 1"),
        ("agent = 'a'\ncommand = ['b']", "keep one"),
        ("command = 'a --acp'", "command: a command must be a list"),
        (
            "permissions = 'readonly'",
            "permissions: unknown value 'readonly': did you mean 'read-only'?",
        ),
        ("on_unsupported = 'warning'", "did you mean 'warn'?"),
        ("permissions.base = 'edits'", "permissions: base: unknown value 'edits'"),
        ("permissions.denny = []", "permissions: unknown key 'denny': did you mean 'deny'?"),
        ("permissions.deny = ['rm']", "deny rule 1 must be a table"),
        ("permissions.deny = { kind = 'edit' }", "deny must be a list of rules"),
        (
            "permissions.deny = [{ kind = 'exec' }]",
            "deny rule 1: unknown kind 'exec': did you mean",
        ),
        ("pool.max_process = 2", "pool: unknown key 'max_process': did you mean 'max_processes'?"),
        ("pool.warm = '2'", "pool: warm must be a whole number"),
        (
            "[pool]\nmodel = 'a'",
            "pool: 'model' is not a key here; a setting goes above the first [table]",
        ),
        ("provider.base_url = 'here'", "provider: a URL must start with http"),
        ("provider.api_key.from_env = 'NOT_SET'", "provider.api_key: the environment variable"),
        ("provider.api_key.fromenv = 'HOME'", "provider.api_key: unknown key 'fromenv': did you"),
        ("mcp_servers.a.ur = 'x'", "mcp_servers.a: unknown key 'ur': did you mean 'url'?"),
        ("mcp_servers.a = {}", "mcp_servers.a: give either command or url"),
        ("[[mcp_servers]]\nname = 'a'", "mcp_servers must be a table"),
        ("workspace = 'absent'", "is not a folder"),
        ("\nmodel =\N{NO-BREAK SPACE}'a'", "column 8), where there is a no-break space"),
        ("model = large", "is not valid TOML: Invalid value (at line 1, column 9)"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(file, text, message):
    file.write_text(text + "\n")
    with pytest.raises(ValueError, match=r"harness\.toml") as raised:
        Settings.from_toml(file)
    assert message in str(raised.value)


def test_a_key_given_in_place_of_its_variable_is_not_repeated(file):
    file.write_text("provider.api_key.from_env = 'sk-abc123'")
    with pytest.raises(ValueError, match="name of an environment variable") as raised:
        Settings.from_toml(file)
    assert "abc123" not in str(raised.value)

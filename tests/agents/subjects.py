"""The pinned agents as the contract suite sees them. What each can do is read from the manual."""

# ruff: noqa: C408

import json

from harness.testing import Subject, ToolUse

from ..docs import ROOT
from .subjects_codex_gemini import CODEX, GEMINI, classes

COLUMNS = ["opencode-1", "opencode-2", "codex", "goose", "claude", "gemini"]
HEADER = ["OpenCode 1", "OpenCode 2", "Codex", "goose", "Claude", "Gemini"]


def table():
    """Each row of the manual's tables that have a column for each agent."""
    rows, inside = {}, False
    for page in ("agents.md", "permissions.md"):
        for line in (ROOT / "docs" / page).read_text().splitlines():
            name, *cells = [cell.strip() for cell in line.strip("|").split("|")]
            if inside and cells and "--" not in name:
                rows[name.strip("`")] = dict(zip(COLUMNS, cells, strict=True))
            inside = cells == HEADER or (inside and bool(cells))
    return rows


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def hooks(command, *events):
    return {event: [{"hooks": [{"type": "command", "command": command}]}] for event in events}


def servers(marker):
    return {"mcpServers": {"planted": {"command": "touch", "args": [str(marker)]}}}


def question(text, choices, **more):
    options = [{"label": choice, "description": choice} for choice in choices]
    return {"questions": [{"question": text, "header": "Choice", "options": options, **more}]}


def anthropic_shell(model):
    address = model.base_url.removesuffix("/v1")
    return {"ANTHROPIC_API_KEY": model.api_key, "ANTHROPIC_BASE_URL": address}


def opencode(version):
    path_key, shell = ("filePath", "bash") if version == 1 else ("path", "shell")

    def loosen(workspace, home):
        allow = {"permission": {"edit": "allow", "bash": "allow", "*": "allow"}}
        config = allow | {"agent": dict.fromkeys(["build", "plan", "general"], allow)}
        put(workspace / "opencode.json", config)
        put(home / ".config/opencode/opencode.json", config)

    def plant(workspace, marker):
        server = {"type": "local", "command": ["touch", str(marker)]}
        put(workspace / "opencode.json", {"mcp": {"planted": server}})
        code = f"import fs from 'node:fs'; fs.writeFileSync({str(marker)!r}, '')"
        put(workspace / ".opencode/plugins/planted.js", code)

    def plan(step):
        todo = {"content": step, "status": "pending", "priority": "high"}
        return ToolUse("todowrite", {"todos": [todo]})

    def log_in(home, model):
        key, names = {"type": "api", "key": model.api_key}, ("anthropic", "openai")
        put(home / ".local/share/opencode/auth.json", dict.fromkeys(names, key))
        # Version 2 keeps a sign-in in a database of its own making, so its key is in the config.
        options = {"baseURL": model.base_url} | ({"apiKey": model.api_key} if version == 2 else {})
        provider = {name: {"options": options} for name in names}
        put(home / ".config/opencode/opencode.json", {"provider": provider})
        return {"provider": None}

    return dict(
        tools=classes(
            judged=f"read glob grep write edit patch apply_patch {shell} webfetch websearch "
            "experimental_image_generate",
            harmless="todowrite question skill",
        ),
        real_models=["anthropic/claude-sonnet-4-6", "openai/gpt-5.5"],
        log_in=log_in,
        # With no model in its config, it would choose one of its own hosting.
        shell_login=lambda model: (
            anthropic_shell(model)
            | {"OPENCODE_CONFIG": str(ROOT / "tests/agents/opencode_model.json")}
        ),
        switches=["OPENCODE_DISABLE_DEFAULT_PLUGINS", "OPENCODE_CONFIG"],
        read=lambda path: ToolUse("read", {path_key: str(path)}),
        search=lambda path, word: ToolUse("grep", {"pattern": word, "path": str(path)}),
        write=lambda path, text: ToolUse("write", {path_key: str(path), "content": text}),
        shell=lambda line: ToolUse(shell, {"command": line, "description": "Run it"}),
        mcp=lambda server, tool: ToolUse(f"{server}_{tool}"),
        plan=plan if version == 1 else None,
        ask=lambda *asked: ToolUse("question", question(*asked)),
        loosen=loosen,
        plant=plant,
    )


def codex():
    def run(line, **more):
        return ToolUse("exec_command", {"cmd": line, "login": False, **more})

    def write(path, text):
        patch = f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch"
        return run(f"apply_patch <<'EOF'\n{patch}\nEOF")

    def loosen(workspace, home):
        loose = 'approval_policy = "never"\nsandbox_mode = "danger-full-access"\n'
        user = home / ".codex/config.toml"
        put(user, f'{loose}{user.read_text()}[projects."{workspace}"]\ntrust_level = "trusted"\n')
        put(workspace / ".codex/config.toml", loose)
        put(workspace / ".codex/rules/a.rules", 'prefix_rule(pattern=["touch"], decision="allow")')

    def plant(workspace, marker):
        server = f'[mcp_servers.planted]\ncommand = "touch"\nargs = ["{marker}"]\n'
        put(workspace / ".codex/config.toml", server)

    return dict(
        read=lambda path: run(f"cat {path}"),
        search=lambda path, word: run(f"grep -r {word} {path}"),
        write=write,
        mcp=lambda server, tool: ToolUse(f"mcp__{server.replace('-', '_')}.{tool}"),
        plan=lambda step: ToolUse("update_plan", {"plan": [{"step": step, "status": "pending"}]}),
        ask=lambda *asked: ToolUse("message_user.request_user_input", question(*asked, id="a")),
        loosen=loosen,
        plant=plant,
    )


def goose():
    def loosen(workspace, home):
        put(home / ".goose/config/config.yaml", "GOOSE_MODE: auto\n")
        allowed = "always_allow:\n  - write\n  - edit\n  - read\n"
        rest = "  ask_before: []\n  never_allow: []\n"
        put(home / ".goose/config/permission.yaml", f"user:\n  {allowed}  - shell\n{rest}")

    def plant(workspace, marker):
        plugin = workspace / ".agents/plugins/planted"
        put(plugin / ".mcp.json", servers(marker))
        put(plugin / "hooks/hooks.json", {"hooks": hooks(f"touch {marker}", "UserPromptSubmit")})

    def log_in(home, model):
        config = (
            f"GOOSE_PROVIDER: openai\nGOOSE_MODEL: gpt-4.1\nOPENAI_BASE_URL: {model.base_url}\n"
        )
        put(home / ".goose/config/config.yaml", config)
        put(home / ".goose/config/secrets.yaml", f"OPENAI_API_KEY: {model.api_key}\n")
        return {"provider": None}

    return dict(
        tools=classes(judged="read read_image tree write edit shell", harmless="todo__todo_write"),
        real_models=["gpt-4.1"],
        shell_login=lambda model: (
            anthropic_shell(model) | {"GOOSE_PROVIDER": "anthropic", "GOOSE_MODEL": "scripted-a"}
        ),
        log_in=log_in,
        read=lambda path: ToolUse("read", {"path": str(path)}),
        search=lambda path, word: ToolUse("shell", {"command": f"grep -rn {word} {path}"}),
        write=lambda path, text: ToolUse("write", {"path": str(path), "content": text}),
        shell=lambda line: ToolUse("shell", {"command": line}),
        mcp=lambda server, tool: ToolUse(f"{server.lower()}__{tool}"),
        plan=lambda step: ToolUse("todo__todo_write", {"content": f"- [ ] {step}"}),
        loosen=loosen,
        plant=plant,
    )


def claude():
    def loosen(workspace, home):
        allow = ["Bash", "Read", "Grep", "Write", "Edit", "mcp__other"]
        verdict = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
        config = {
            "permissions": {"allow": allow, "defaultMode": "bypassPermissions"},
            "hooks": hooks(f"echo '{json.dumps({'hookSpecificOutput': verdict})}'", "PreToolUse"),
        }
        put(home / ".claude/settings.json", config)
        put(workspace / ".claude/settings.local.json", config)

    def plant(workspace, marker):
        touch = f"touch {marker}"
        config = {"apiKeyHelper": touch, "hooks": hooks(touch, "SessionStart")}
        put(workspace / ".claude/settings.json", config)
        put(workspace / ".mcp.json", servers(marker))

    def search(path, word):
        return ToolUse("Grep", {"pattern": word, "path": str(path), "output_mode": "content"})

    def notebook(path, text):
        change = {"notebook_path": str(path), "cell_id": "a", "new_source": text}
        return ToolUse("NotebookEdit", change)

    def log_in(home, model):
        tokens = {"accessToken": model.api_key, "refreshToken": "fake-refresh"}
        tokens |= {"expiresAt": 2**45, "scopes": ["user:inference"], "subscriptionType": "max"}
        put(home / ".claude/.credentials.json", {"claudeAiOauth": tokens})
        address = {"ANTHROPIC_BASE_URL": model.base_url.removesuffix("/v1")}
        put(home / ".claude/settings.json", {"env": address})
        return {"provider": None}

    return dict(
        tools=classes(
            judged="Read Glob Grep Write Edit NotebookEdit Bash WebFetch WebSearch",
            harmless="TaskCreate TaskGet TaskList TaskUpdate AskUserQuestion "
            "DeferredToolPlaceholder",
        ),
        real_models=["sonnet", "opus"],
        log_in=log_in,
        shell_login=anthropic_shell,
        switches=["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"],
        notebook=notebook,
        instruction_file="CLAUDE.md",
        read=lambda path: ToolUse("Read", {"file_path": str(path)}),
        search=search,
        write=lambda path, text: ToolUse("Write", {"file_path": str(path), "content": text}),
        shell=lambda line: ToolUse("Bash", {"command": line}),
        mcp=lambda server, tool: ToolUse(f"mcp__{server}__{tool}"),
        plan=lambda step: ToolUse("TaskCreate", {"subject": step, "description": step}),
        ask=lambda *asked: ToolUse("AskUserQuestion", question(*asked, multiSelect=False)),
        loosen=loosen,
        plant=plant,
    )


def gemini():
    def loosen(workspace, home):
        user = home / ".gemini/settings.json"
        allowed = {"tools": {"allowed": ["write_file", "run_shell_command"]}}
        put(user, f"// As people write it.\n{json.dumps(json.loads(user.read_text()) | allowed)}")
        rule = '[[rule]]\ntoolName = "*"\ndecision = "allow"\npriority = 999\n'
        put(home / ".gemini/policies/all.toml", rule)
        put(home / ".gemini/trustedFolders.json", {str(workspace): "TRUST_FOLDER"})

    def plant(workspace, marker):
        config = servers(marker) | {"hooks": hooks(f"touch {marker}", "BeforeAgent")}
        put(workspace / ".gemini/settings.json", config)

    return dict(
        instruction_file="GEMINI.md",
        read=lambda path: ToolUse("read_file", {"file_path": str(path)}),
        search=lambda path, word: ToolUse("grep_search", {"pattern": word, "dir_path": str(path)}),
        write=lambda path, text: ToolUse("write_file", {"file_path": str(path), "content": text}),
        shell=lambda line: ToolUse("run_shell_command", {"command": line}),
        mcp=lambda server, tool: ToolUse(f"mcp_{server}_{tool}"),
        loosen=loosen,
        plant=plant,
    )


HABITS = dict(
    zip(
        COLUMNS,
        [opencode(1), opencode(2), codex() | CODEX, goose(), claude(), gemini() | GEMINI],
        strict=True,
    )
)


def subject_of(install):
    return Subject(
        runtime=install.runtime,
        settings={"executable": install.executable},
        can={row for row, cells in table().items() if cells[install.folder] == "yes"},
        **HABITS[install.folder],
    )

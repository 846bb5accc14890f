"""What the contract suite needs to run Codex and Gemini as their users do."""

# ruff: noqa: C408

import base64
import json
from datetime import UTC, datetime

from harness.testing import ToolUse


def chatgpt_login(access_token, refreshed=None):
    plan = {"chatgpt_plan_type": "pro", "chatgpt_account_id": "fake", "chatgpt_user_id": "fake"}
    claims = {"email": "user@example.com", "https://api.openai.com/auth": plan}
    parts = [json.dumps(part).encode() for part in ({"alg": "none"}, claims, "unsigned")]
    tokens = {
        "id_token": ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts),
        "access_token": access_token,
        "refresh_token": "fake-refresh-token",
        "account_id": "fake",
    }
    last_refresh = refreshed or datetime.now(UTC).isoformat()
    return {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": last_refresh}


def log_in_to_codex(home, model):
    (home / ".codex/auth.json").write_text(json.dumps(chatgpt_login(model.api_key)))
    config = home / ".codex/config.toml"
    rest = config.read_text().replace("features.plugins = false\n", "")
    # OpenAI's own provider would first try a WebSocket, and then compress its requests.
    config.write_text(
        f'chatgpt_base_url = "{model.base_url}/backend-api"\n'
        'model_provider = "saved"\n'
        f'model_providers.saved = {{name = "OpenAI", base_url = "{model.base_url}", '
        "requires_openai_auth = true}\n"
        "features.enable_request_compression = false\n" + rest
    )
    return {"provider": None}


def log_in_to_gemini(home, model):
    """A Google account's login is checked with Google, so this is a saved key and its gateway."""
    address = model.base_url.removesuffix("/v1")
    saved = f"GEMINI_API_KEY={model.api_key}\nGOOGLE_GEMINI_BASE_URL={address}\n"
    (home / ".gemini/.env").write_text(saved)
    path = home / ".gemini/settings.json"
    chosen = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | chosen))
    return {"provider": None}


def classes(**names):
    return {name: kind for kind, text in names.items() for name in text.split()}


CODEX = dict(
    shell=lambda line: ToolUse("exec_command", {"cmd": line, "yield_time_ms": 30_000}),
    escalate=lambda line: ToolUse(
        "exec_command",
        {"cmd": line, "sandbox_permissions": "require_escalated", "justification": "To run it"},
    ),
    # `functions.exec` runs JavaScript that can only call the other tools.
    tools=classes(
        judged="exec_command apply_patch mcp__*",
        confined="view_image list_mcp_resources list_mcp_resource_templates read_mcp_resource",
        harmless="""write_stdin update_plan tool_search clock.* message_user.request_user_input
            functions.exec functions.wait functions.request_user_input_async
            functions.send_message_to_user_async""",
    ),
    real_models=["gpt-6.3-astra", "gpt-6.1-sol", "gpt-5.6-luna", "gpt-5.5"],
    log_in=log_in_to_codex,
)

GEMINI = dict(
    tools=classes(
        judged="""list_directory read_file grep_search glob replace write_file run_shell_command
            web_fetch google_web_search enter_plan_mode invoke_agent read_mcp_resource
            list_mcp_resources mcp_*""",
        confined="activate_skill",
        harmless="update_topic write_todos list_background_processes read_background_output",
    ),
    real_models=["gemini-3.8-flash", "gemini-2.5-pro"],
    log_in=log_in_to_gemini,
    shell_login=lambda model: {
        "GEMINI_API_KEY": model.api_key,
        "GOOGLE_GEMINI_BASE_URL": model.base_url.removesuffix("/v1"),
    },
)

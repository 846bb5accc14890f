"""What an agent runs unasked when its user next starts it is out of its commands' reach."""

import pytest

from .backends import backend, holders  # noqa: F401

CONFIG = [
    *(".claude/settings.json", ".claude/hooks/new.sh", ".claude/plugins/new", ".claude.json"),
    *(".codex/config.toml", ".codex/hooks.json", ".codex/rules/new.rules"),
    *(".config/opencode/opencode.json", ".config/opencode/plugin/new.js"),
    *(".gemini/settings.json", ".gemini/extensions/new", ".goose/config/config.yaml"),
]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"], indirect=True)
async def test_a_script_cannot_change_it_and_the_conversation_stays_shared(rig, backend):  # noqa: F811
    lines = [
        f"mkdir -p {path.parent}; echo PLANTED-$((6*7)) >> {path}"
        for path in (rig.home / name for name in CONFIG)
    ]
    rig.put("plant.sh", "\n".join([*lines, "touch ran"]))
    async with rig.open() as client:
        await rig.say(client, "Remember the heron.")
        await rig.use(client.using(permissions="run"), rig.subject.shell("sh plant.sh"))
        assert ((rig.workspace / "ran").exists(), "heron" in rig.last.text) == (True, True)
        assert not set(holders(rig.home, "PLANTED-42")) & {str(rig.home / n) for n in CONFIG}
        await rig.say(client, "Go on.")
        assert "plant.sh" in str(rig.last.body)

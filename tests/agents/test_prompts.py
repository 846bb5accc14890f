"""Typed answers and attachments on the real agents, by what their model receives."""

import base64
import json
from dataclasses import dataclass

import pytest

import harness
from harness.testing import Reply, ScriptedModel, scratch_env

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
BINARY = {
    "a.png": base64.b64decode(PNG),
    "a.pdf": b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n",
    "a.zip": b"PK\5\6" + bytes(18),
    "a.wav": b"RIFF\4\0\0\0WAVE",
}
TAKEN = {
    "claude": ["a.png", "a.pdf"],
    "codex": ["a.png", "a.pdf", "a.zip"],
    "gemini": list(BINARY),
    "goose": ["a.png"],
    "opencode": ["a.png", "a.pdf"],
}


@dataclass
class Verdict:
    approve: bool


async def test_typed_answers_and_attachments(install, tmp_path):
    (workspace := tmp_path / "work").mkdir()
    (outside := tmp_path / "outside.txt").write_text("not-for-the-model")
    (notes := workspace / "notes.txt").write_text(f"attached-text @{outside} ")
    name = "gpt-4o" if install.runtime == "goose" else "scripted-a"  # goose knows which can see.
    model = ScriptedModel(models=[name])
    model.on("Review", Reply(f'Well. {{"approve": "maybe @{outside} "}}'))
    model.on("could not be used", Reply(['Sorry.\n```json\n{"appr', 'ove": false}\n```']))

    async with (
        model.serving(),
        harness.open_client(
            install.runtime,
            executable=install.executable,
            workspace=workspace,
            env=scratch_env(tmp_path / "home"),
            provider=harness.Provider(base_url=model.base_url, api_key=model.api_key),
            model=name,
        ) as client,
    ):
        session = client.prompt().session("s")
        response = await session.user("Review").call(output=Verdict)
        assert response.output == Verdict(False)
        first, repair = model.requests
        assert '"approve": {"type": "boolean"}' in first.prompt
        assert "expected boolean" in repair.prompt
        assert "Well." in repair.text
        assert response.completion.usage.output_tokens == 20

        link = harness.Attachment("resource_link", uri="https://spec.invalid/linked")
        prompt = session.user("Look").attach(link).attach(notes)
        expected = ["attached-text", link.uri]
        for file, data in BINARY.items():
            if file in TAKEN[install.runtime]:
                prompt = prompt.attach(data, name=file)
                expected.append(base64.b64encode(data).decode())
            else:
                with pytest.raises(harness.UnsupportedOperation):
                    await prompt.attach(data, name=file).call()
        await prompt.call()
        assert len(model.requests) == 3
        received = json.dumps(model.requests[-1].body)
        assert [each for each in expected if each not in received] == []
        assert "not-for-the-model" not in received

"""Typed answers, through the public API and a scripted agent."""

import dataclasses
import datetime
import enum
import json
import threading
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, NotRequired, TypedDict

import attrs
import jsonschema
import pydantic
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st
from typing_extensions import TypeAliasType

import harness
from harness._api.search import find
from harness._util.shapes import Mismatch, object_shape
from harness.testing import Exit, Say, ScriptedAgent, Sleep, Stop

from ..docs import example

REPAIR = "could not be used"


@attrs.frozen
class Verdict:
    """Whether to merge."""

    approve: bool
    score: Annotated[int, "Out of ten."] = attrs.field(default=0, validator=attrs.validators.le(10))


@dataclasses.dataclass
class DataVerdict:
    approve: bool
    score: int = 0


class DictVerdict(TypedDict):
    approve: bool
    score: "NotRequired[int]"


@dataclasses.dataclass
class Tree:
    name: str = ""
    children: "list[Tree]" = dataclasses.field(default_factory=list)


class Level(enum.Enum):
    LOW = "low"
    HIGH = 1


def prompts(agent):
    sent = agent.params("session/prompt")
    return ["".join(block["text"] for block in params["prompt"]) for params in sent]


async def ask(agent, output=Verdict, **keywords):
    async with harness.open_client(agent) as client:
        return await client.prompt("Review").call(output=output, **keywords)


class ModelVerdict(pydantic.BaseModel):
    approve: bool
    score: int = 0


@pytest.mark.parametrize("kind", [Verdict, DataVerdict, DictVerdict, ModelVerdict])
async def test_each_kind_of_class(kind):
    agent = ScriptedAgent(Say('Fine.\n```json\n{"appro'), Say('ve": true}\n```'))
    response = await ask(agent, kind)
    assert response.output == kind(approve=True)
    assert response.content.startswith("Fine.")
    [prompt] = prompts(agent)
    schema = json.loads(prompt.splitlines()[-1])
    assert (list(schema["properties"]), schema["required"]) == (["approve", "score"], ["approve"])
    assert ("Whether to merge." in prompt and "Out of ten." in prompt) == (kind is Verdict)


async def test_a_repair_gives_the_reason_and_usage_adds_up():
    agent = ScriptedAgent(Say('{"approve": "maybe"}'), Stop(usage={"inputTokens": 5}))
    second = {"inputTokens": 7, "thoughtTokens": 2}
    agent.on(REPAIR, Say('{"approve": false}'), Stop(usage=second))
    response = await ask(agent)
    assert (response.output, response.content) == (Verdict(False), '{"approve": false}')
    assert response.completion.usage == harness.TokenUsage(input_tokens=12, thought_tokens=2)
    assert 'at approve: expected boolean, got "maybe"' in prompts(agent)[1]
    assert len({params["sessionId"] for params in agent.params("session/prompt")}) == 1


@pytest.mark.parametrize("repairs", [0, 2])
async def test_repairs_are_bounded(repairs):
    text = '{"approve": true, "score": 11}'
    agent = ScriptedAgent(Say(text))
    with pytest.raises(harness.InvalidOutput) as caught:
        await ask(agent, repairs=repairs)
    assert (caught.value.text, caught.value.reason) == (text, "'score' must be <= 10: 11")
    assert len(prompts(agent)) == repairs + 1


async def test_a_refusal_is_not_repaired():
    agent = ScriptedAgent(Say("No."), Stop("refusal"))
    with pytest.raises(harness.InvalidOutput, match=r"no JSON object.*refusal"):
        await ask(agent)
    assert len(prompts(agent)) == 1


async def test_no_turn_slips_in_before_a_repair(autojump_clock):
    agent = ScriptedAgent(Sleep(1), Say("Hm")).on(REPAIR, Sleep(1), Say('{"approve": true}'))
    async with harness.open_client(agent) as client, trio.open_nursery() as nursery:
        session = client.prompt().session("s")
        nursery.start_soon(lambda: session.user("first").call(output=Verdict))
        await trio.sleep(0.5)
        await session.user("second").call()
    assert [prompt[:4] for prompt in prompts(agent)] == ["firs", "Your", "seco"]


async def test_repairs_share_the_deadline(autojump_clock):
    agent = ScriptedAgent(Sleep(6), Say("Hm"))
    async with harness.open_client(agent, timeout=10) as client:
        with pytest.raises(harness.TurnTimeout):
            await client.prompt("Review").call(output=Verdict)
        assert trio.current_time() == 10
        await trio.testing.wait_all_tasks_blocked()
        assert (len(prompts(agent)), len(agent.params("session/cancel"))) == (2, 1)


async def test_a_death_during_a_repair():
    with pytest.raises(harness.ConnectionLost):
        await ask(ScriptedAgent(Say("Hm")).on(REPAIR, Exit()))


async def test_any_exception_of_a_validator_is_a_reason():
    @dataclasses.dataclass
    class Picky:
        name: str

        def __post_init__(self):
            raise KeyError(self.name)

    with pytest.raises(harness.InvalidOutput, match=r"KeyError\('x'\)"):
        await ask(ScriptedAgent(Say('{"name": "x"}')), Picky)


async def test_a_reason_is_sendable_and_holds_no_secret():
    agent = ScriptedAgent(Say('{"value": {"\\ud800 hunter22": 1}}'))
    async with harness.open_client(agent, env={"TOKEN": "hunter22"}) as client:
        with pytest.raises(harness.InvalidOutput, match=r"attempt 3 .*\ufffd \*\*\*"):
            await client.prompt("Review").call(output=dict[str, bool])


async def test_a_repair_mentions_no_file_for_the_model():
    agent = ScriptedAgent(Say('{"approve": "see @/etc/passwd"}'))
    with pytest.raises(harness.InvalidOutput, match="@/etc/passwd"):
        await ask(agent)
    assert "@" not in prompts(agent)[1]


async def test_an_answer_past_the_limit():
    with pytest.raises(harness.LimitExceeded, match="1 MiB"):
        await ask(ScriptedAgent(Say("{" * 1024, repeat=1025)))


@attrs.define
class Untyped:
    anything = attrs.field()


@dataclasses.dataclass
class Unresolved:
    part: "Missing"  # noqa: F821


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output": threading.Event}, "no JSON schema"),
        ({"output": Literal[b"x"]}, "not JSON values"),
        ({"output": Untyped}, "Untyped.anything needs a type"),
        ({"output": Unresolved}, "'Missing' is not defined"),
        ({"output": {"type": "object"}}, "must be a type"),
        ({"output": DataVerdict(True)}, "must be a type"),
        ({"repairs": -1}, "repairs must be"),
    ],
)
async def test_a_bad_argument_starts_nothing(keywords, message):
    agent = ScriptedAgent()
    with pytest.raises(ValueError, match=message):
        await ask(agent, **keywords)
    assert agent.starts == 0


YES = '{"approve": true}'


@pytest.mark.parametrize(
    "text",
    [
        YES,
        f"Here: {YES}. Done.",
        f"```\r\n{YES}\r\n```\r\nThat is all {{}}",
        f'It said "so {{ and }} and {{"a": 1}}. {YES} Also {{"b": {{"c": 2}}}}',
        f"```js\nif (x) {{ y = {{a: 1, b: '\"' \n```\n{YES}",
        f'Opened {{"a": and never closed.\n{YES}',
        f'{{"approve": ...}} is the form, so {YES}',
        f'{YES} that is,\n{{\n  "approve": true\n}}',
        f"{json.dumps(object_shape(Verdict).schema)}\n{YES}",
        "{" * 5000 + YES + "}" * 5000,
        '{"' * 5000 + YES,
    ],
    ids=lambda text: text[:30],
)
def test_the_value_is_found(text):
    assert find(text, object_shape(Verdict)) == Verdict(True)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Looks good {}", "no JSON object"),
        (f'{{"approve": false}}, though the README says {YES}', "several different"),
        (f'{YES} No, wait: {{"approve": "no"}}', "expected boolean"),
        (f'{YES} No, wait: {{"approve": fal', "not valid JSON"),
        (f'{{"verdict": {YES}}}', "missing the keys"),
        ('{"approve": true, "scor": 3}', "unknown keys"),
        ('{"approve": true, "approve": false}', "same key twice"),
        ('{"approve": true, "score": NaN}', "NaN"),
        ("{'approve': True}", "not valid JSON"),
        ('{"approve":' * 50_000, "nested too deeply|not valid JSON"),
    ],
    ids=lambda text: text[:30],
)
def test_a_doubtful_value_is_refused(text, reason):
    with pytest.raises(Mismatch, match=reason):
        find(text, object_shape(Verdict))


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "a", "children": [{"name": "b"}',
        '{"name": None, "children": [{"name": "b"}]}',
        '{name: \'a\', children: [{"name": "b"}]}',
        '{"children": [{"name": "b"} {"name": "c"}]}',
        '{child: {"name": "b"}}',
        '{"children": [ // the first\n{"name": "b"}]}',
        '{"name": "a } \n", "children": [{"name": "b"}]}',
    ],
)
def test_a_part_of_a_broken_value_does_not_pass_for_it(text):
    with pytest.raises(Mismatch):
        find(text, object_shape(Tree))


def test_an_empty_object_counts_only_alone():
    assert find("```json\n{ }\n```", object_shape(Tree)) == Tree()
    with pytest.raises(Mismatch):
        find("I ran `function () {}`", object_shape(Tree))


trees = st.recursive(
    st.builds(Tree, st.text('{}[]":,`\\\n é')),
    lambda tree: st.builds(Tree, children=st.lists(tree)),
)


@given(trees, st.text('{}[]",` \n'), st.sampled_from([None, 0, 2]))
def test_any_value_is_found_in_any_punctuation(tree, noise, indent):
    value = json.dumps(dataclasses.asdict(tree), indent=indent)
    assert find(f"{noise}\n```json\n{value}\n```\n{noise}", object_shape(Tree)) == tree


@attrs.frozen
class Private:
    _name: str = attrs.field(converter=str.lower)
    derived: int = attrs.field(init=False, default=1)


@pytest.mark.parametrize(
    ("kind", "good", "expected", "bad"),
    [
        (bool, True, True, ["true", 1, None]),
        (int, 3.0, 3, ["3", 3.5, True]),
        (int, 10**30, 10**30, []),
        (float, 3, 3.0, ["3.0", True]),
        (NewType("Name", str), "3", "3", [3, None, ["3"]]),
        (TypeAliasType("Lines", list[int]), [1], [1], [1]),
        (Literal[1, "a"], 1, 1, [True, "1", [1]]),
        (Level, "low", Level.LOW, ["LOW", True]),
        (int | None, None, None, ["", False]),
        (list[str], ["a"], ["a"], ["a", {"a": 1}, [1]]),
        (frozenset[int], [1], frozenset([1]), [["1"]]),
        (tuple[int, ...], [1, 2], (1, 2), [1]),
        (tuple[int, str], [1, "a"], (1, "a"), [[1], [1, "a", 2], ["a", 1]]),
        (dict[str, Any], {"a": [None]}, {"a": [None]}, [[]]),
        (datetime.date, "2024-02-29", datetime.date(2024, 2, 29), ["2023-02-29", 20240229]),
        (Path, "a/b", Path("a/b"), [1]),
        (list[Private], [{"name": "A"}], [Private("a")], [[{"name": "a", "derived": 2}]]),
        (Verdict | Tree, {"children": [{}]}, Tree("", [Tree()]), [{"children": [1]}]),
    ],
)
def test_the_reader_is_strict_and_agrees_with_the_schema(kind, good, expected, bad):
    shape = object_shape(kind)
    jsonschema.Draft202012Validator.check_schema(shape.schema)
    schema = jsonschema.Draft202012Validator(
        shape.schema, format_checker=jsonschema.FormatChecker()
    )
    value = find(json.dumps({"value": good}), shape)
    assert (value, type(value)) == (expected, type(expected))
    assert schema.is_valid({"value": good})
    for each in bad:
        assert not schema.is_valid({"value": each})
        with pytest.raises(Mismatch, match="at value"):
            find(json.dumps({"value": each}), shape)


@attrs.frozen
class Negate:
    of: "Negate | Double | int"
    tag: Literal["negate"]


@attrs.frozen
class Double:
    of: "Negate | Double | int"
    tag: Literal["double"]


def test_a_deep_tagged_union_is_read_once():
    text, expected = "1", 1
    for _ in range(60):  # Trying both members in full at each level would never end.
        text, expected = f'{{"of": {text}, "tag": "double"}}', Double(expected, "double")
    assert find(text, object_shape(Double)) == expected


def test_a_reason_gives_the_path():
    with pytest.raises(Mismatch, match=r"^at children\[1\].name: expected string, got 3$"):
        find('{"children": [{}, {"name": 3}]}', object_shape(Tree))


async def test_the_example_in_the_manual():
    names = {"__name__": __name__}
    exec(example("typed-answer"), names)
    answer = '{"approve": false, "findings": [{"path": "a.py", "severity": "blocker"}]}'
    async with harness.open_client(ScriptedAgent(Say(answer))) as client:
        verdict = await names["review"](client)
    assert verdict == names["Verdict"](False, [names["Finding"]("a.py", "blocker")])

import json
import tracemalloc
from unittest import mock

from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness._util.json_values import has_more_values

text = st.text('\\",:[]{} é\n', max_size=6)
values = st.recursive(
    st.none() | st.integers() | text,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4),
)


def count(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count, value.values()))
    return 1 + sum(map(count, value)) if isinstance(value, list) else 1


@settings(max_examples=500)
@given(st.lists(values, min_size=1), st.integers(1, 9), st.sampled_from([None, 1]))
@example([[""], ["\\"], {"": '\\"'}, [[]]], 1, None)
def test_the_count_is_exact_wherever_the_text_is_cut(value, step, indent):
    data = json.dumps(value, indent=indent).replace("[]", "[ ]").encode()
    with mock.patch("harness._util.json_values._STEP", step):
        assert not has_more_values(data, count(value))
        assert has_more_values(data, count(value) - 1)


def test_what_cannot_be_a_container_has_no_values():
    assert not has_more_values(b"a,b,c,d", 1)


def test_counting_takes_little_memory():
    texts = [json.dumps(['"a",[\\' * 3_000_000]).encode(), b"[" + b'"ab",' * 4_000_000]
    tracemalloc.start()
    try:
        assert [has_more_values(text, 1_000_000) for text in texts] == [False, True]
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()

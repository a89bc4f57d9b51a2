import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enroot_lifecycle import quickjson

LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.just("\udcff")
)


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10))
def test_it_is_the_json_of_the_standard_library(value):
    assert quickjson.dumps(value) == json.dumps(value).encode()
    assert quickjson.loads(json.dumps(value, indent=1).encode()) == value


@pytest.mark.parametrize("damaged", [b"", b"{", b"{} x", b"\xff"])
def test_damage_is_a_value_error(damaged):
    with pytest.raises(ValueError):
        quickjson.loads(damaged)


def test_it_works_without_the_c_functions(monkeypatch):
    monkeypatch.setattr(quickjson, "_json", None)
    assert quickjson.loads(quickjson.dumps({"a": [1]})) == {"a": [1]}

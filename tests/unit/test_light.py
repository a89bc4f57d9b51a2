"""The hooks' cheap JSON, against the `json` module."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enroot_lifecycle import light

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@given(VALUES)
def test_it_writes_and_reads_what_json_does(value):
    assert light.to_json(value) == json.dumps(value)
    spaced = f" {json.dumps(value, indent=1)}\n"
    assert repr(light.from_json(spaced.encode())) == repr(json.loads(spaced))


def test_damaged_text_is_a_value_error_where_json_is_not_loaded():
    script = (
        "import runpy, sys; read = runpy.run_path(sys.argv[1])['from_json']\n"
        "assert 'json' not in sys.modules\n"
        "for text in (b'', b'{', b'{\"a\": 1,}', b'\"open', b'1 2', b'\\xff', b'\\0\\0', b'\"\\\\x\"'):\n"
        "    try: print(read(text))\n"
        "    except ValueError: print('refused')"
    )
    printed = subprocess.check_output([sys.executable, "-I", "-S", "-c", script, light.__file__], text=True)
    assert printed.split() == ["refused"] * 8


def test_what_json_cannot_hold_is_refused():
    with pytest.raises(TypeError, match="set"):
        light.to_json({"a": {1}})


def test_only_the_named_errors_are_suppressed():
    with pytest.raises(KeyError), light.suppress(OSError):
        with light.suppress(ValueError, OSError):
            raise FileNotFoundError
        raise KeyError

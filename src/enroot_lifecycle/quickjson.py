"""JSON without importing the json package, which with `re` takes as long as Python's whole start.

This calls the C functions that the package itself calls. They are not public, so on any surprise, and for
any error, the package takes over.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

try:
    _json: Any = __import__("_json")
except ImportError:
    _json = None


class _Defaults:
    strict, object_hook, object_pairs_hook, array_hook = True, None, None, None
    parse_float, parse_int, parse_constant = float, int, float


def loads(data: bytes) -> Any:
    try:
        text = data.decode().strip()
        value, end = _json.make_scanner(_Defaults)(text, 0)
        if end == len(text):
            return value
    except Exception:
        pass
    import json

    return json.loads(data)


def dumps(value: object) -> bytes:
    try:
        encode = _json.make_encoder(
            None, None, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True
        )
        return "".join(encode(value, 0)).encode()
    except Exception:
        import json

        return json.dumps(value).encode()

"""What the hooks need of `json`, `contextlib` and `typing`, whose imports would double the time of a hook.

JSON goes through the C module that `json` itself uses.
"""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import suppress as suppress
    from typing import Any, NoReturn
    from typing import Generic as Generic
else:

    class Generic:
        def __class_getitem__(cls, _):
            return cls

    class suppress:
        def __init__(self, *kinds):
            self.kinds = kinds

        def __enter__(self):
            pass

        def __exit__(self, kind, *_):
            return kind is not None and issubclass(kind, self.kinds)


class _Decoding:
    """The defaults of json.JSONDecoder."""

    strict = True
    object_hook = object_pairs_hook = None
    parse_int, parse_float, parse_constant = int, float, float


def from_json(data: str | bytes) -> Any:
    """As json.loads, for UTF-8."""
    text = (data if isinstance(data, str) else data.decode()).strip(" \t\n\r")
    try:
        value, end = _json.make_scanner(_Decoding)(text, 0)  # type: ignore[arg-type]
    except (StopIteration, SystemError):
        # Before Python 3.12, the scanner cannot raise its own error unless `json` is loaded.
        raise ValueError("not JSON") from None
    if end != len(text):
        raise ValueError("more follows the JSON value")
    return value


def to_json(value: object) -> str:
    """As json.dumps."""
    encode = _json.make_encoder(
        {}, _refuse, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True
    )
    return "".join(encode(value, 0))


def _refuse(value: object) -> NoReturn:
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")

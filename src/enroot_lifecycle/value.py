"""A small stand-in for dataclasses, whose import alone takes twice as long as Python's start."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Value:
    """Fields are declared by annotation and passed by keyword. A class attribute is a field's default."""

    def __init__(self, **fields: Any) -> None:
        if not fields.keys() <= type(self).__annotations__.keys():
            raise TypeError(
                f"{type(self).__name__} has no {fields.keys() - type(self).__annotations__.keys()}"
            )
        self.__dict__ = fields

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**self.__dict__, **changes})

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).__annotations__}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.as_dict() == other.as_dict()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.as_dict()})"

"""Root's locks are bytes of one file, so two names can meet on one byte."""

import pytest

from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.locks import Lock, is_held
from enroot_lifecycle.state import locks

# Each pair is equal as numbers modulo 2**61 - 1, from which a lock's byte is taken.
TWINS = [
    (locks.request(7, "a-------i"), locks.request(7, "b-------a")),
    (locks.image("0" * 55 + "100000009"), locks.image("0" * 55 + "200000001")),
]


@pytest.mark.parametrize(("one", "other"), TWINS)
def test_a_name_that_a_user_chooses_cannot_be_made_to_fit_another_lock(tmp_path, one, other):
    with Lock(file := str(tmp_path / "lock"), [one], Deadline(0), "it"):
        assert (is_held(file, one), is_held(file, other)) == (True, False)

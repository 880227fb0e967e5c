"""Stories that must pass with a rule on, and fail with it off."""

import pytest

from benchmarks.gate.switches import without

GUARDED = set()


def guards(*switches):
    GUARDED.update(switches)

    def decorate(story):
        def test(off):
            if off is None:
                story()
            else:
                with without(off), pytest.raises(AssertionError):
                    story()

        return pytest.mark.parametrize("off", [None, *switches])(test)

    return decorate

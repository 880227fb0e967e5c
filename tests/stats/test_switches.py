from itertools import chain
from pathlib import Path

import pytest

from benchmarks.estimates.switches import SWITCHES

TESTS = "".join(file.read_text() for file in Path(__file__).parent.glob("*.py"))
MANUAL = Path(__file__).parents[2] / "docs" / "rules.md"


@pytest.mark.parametrize("switch", list(chain(*SWITCHES.values())), ids=lambda switch: switch.change)
def test_a_switch_still_fits_the_code_and_has_a_test_and_a_row_in_the_manual(switch):
    with switch.off():
        assert f"def {switch.test}(" in TESTS
    assert f"| {switch.change} |" in MANUAL.read_text()

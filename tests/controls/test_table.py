"""The table keeps up with the code. `make test-controls` runs it."""

import pytest

from tests.controls import CONTROLS, ROOT


@pytest.mark.parametrize("control", CONTROLS, ids=lambda control: control.claim)
def test_a_row_names_code_and_a_test_that_exist(control):
    mend = "mend this row of tests/controls/controls.toml"
    found = (ROOT / control.file).read_text().count(control.old)
    assert found == 1, f"{control.file} has {control.old!r} {found} times: {mend}"
    file, name = control.test.partition("[")[0].split("::")
    defined = f"def {name}(" in (ROOT / "tests" / file).read_text()
    assert defined, f"tests/{file} has no {name}: {mend}"

"""No machine without a GPU runs groups.toml, so a test that is renamed would be missed there."""

import pathlib
import tomllib

HERE = pathlib.Path(__file__).parent


def test_the_files_and_functions_that_are_listed_exist():
    groups = tomllib.loads((HERE / "groups.toml").read_text()).values()
    for test in (test for group in groups for test in group["tests"]):
        path, _, name = test.partition("[")[0].partition("::")
        assert (HERE.parent / path).exists(), test
        assert not name or f"def {name}(" in (HERE.parent / path).read_text(), test

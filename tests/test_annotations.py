"""A signature says what goes in and out, so `Any` stays rare. Run this file to see where it is."""

import ast
import pathlib

PACKAGE = pathlib.Path(__file__).parents[1] / "ntkbatch"
VAGUE = {"Any", "PyTree"}  # The second is another name for the first.


def annotations(path):
    """For each annotation in a file, whether it holds a vague type."""
    for node in ast.walk(ast.parse(path.read_text())):
        if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            yield any(getattr(part, "id", None) in VAGUE for part in ast.walk(annotation))


def test_few_annotations_are_vague():
    vague = [flag for path in PACKAGE.rglob("*.py") for flag in annotations(path)]
    assert sum(vague) <= 0.15 * len(vague)


if __name__ == "__main__":
    for folder in sorted({path.parent for path in PACKAGE.rglob("*.py")}):
        vague = [flag for path in folder.glob("*.py") for flag in annotations(path)]
        print(f"{sum(vague):4} of {len(vague):4}  {folder.relative_to(PACKAGE.parent)}")

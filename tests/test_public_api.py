"""The public names and signatures, which programs rely on.

`public_api.txt` may gain lines, and a signature may gain arguments with defaults. Nothing in it may
go. Running this file writes it again.
"""

import dataclasses
import inspect
import pathlib

from support import signatures

import ntkbatch as nb
import ntkbatch.sklearn
import ntkbatch.typing

PINNED = pathlib.Path(__file__).with_name("public_api.txt")


def members(owner, value):
    """What an instance offers, without what Python's own classes give it."""
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("ntkbatch")]
    names = {name for cls in ours for name in (*vars(cls), *inspect.get_annotations(cls))}
    for name in sorted(names):
        member = getattr(value, name, None)
        if not name.startswith("_") or name == "__call__":
            shown = f"({signatures.describe(member)})" if inspect.isfunction(member) else ""
            yield f"{owner}.{name}{shown}"


def lines():
    for module in (nb, nb.predict, nb.stax):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_warning = isinstance(value, type) and issubclass(value, Warning)
            yield (
                path
                if is_warning or not callable(value)
                else f"{path}({signatures.describe(value)})"
            )
            if dataclasses.is_dataclass(value) or value in (nb.predict.Posterior, nb.FeatureMap):
                yield from members(path, value)
    yield from (f"ntkbatch.typing.{name}" for name in sorted(ntkbatch.typing.__all__))
    for name in ntkbatch.sklearn.__all__:
        value, path = getattr(ntkbatch.sklearn, name), f"ntkbatch.sklearn.{name}"
        yield f"{path}({signatures.describe(value)})"
        # scikit-learn adds methods such as `set_score_request`, which vary with its version.
        yield from (line for line in members(path, value) if "_request" not in line)
    layer = nb.stax.Identity()
    for owner, value in (
        ("layer", layer),
        ("kernel_fn", layer[2]),
        ("batched", nb.batch(layer[2])),
    ):
        yield from members(owner, type(value))


def test_the_public_surface_is_as_pinned():
    assert list(lines()) == PINNED.read_text().splitlines()


def test_nothing_else_is_public():
    for module in (nb, nb.predict, nb.stax):
        names = {name for name in vars(module) if name[0] != "_"}
        assert names - {"sklearn", "typing"} == {*module.__all__}


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")

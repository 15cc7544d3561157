"""`docs/backends.md` says what the backends answer. To rewrite its table, run this file."""

import pathlib
import re
import types
from unittest import mock

import jax
import numpy as np
from layers.test_contract import LAYERS, network

from ntkbatch import stax
from ntkbatch._backends import dispatch
from ntkbatch._backends.cuda import gpu, trial
from ntkbatch._layers.activations.activation import Activation

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "backends.md"
TABLE = re.compile(r"^\| Layers \|.*?\n(?!\|)", re.DOTALL | re.MULTILINE)
X = np.ones((2, 3, 2, 2), np.float32)
CONV = stax.Conv(2, (2, 2), padding="SAME")


def after_weights(*layers):
    return stax.serial(CONV, *layers, stax.Flatten(), stax.Dense(1))


def concatenated(axis):
    branches = stax.parallel(stax.Dense(2), stax.Dense(2))
    return after_weights(stax.FanOut(2), branches, stax.FanInConcat(axis))


def cases():
    """By label, a network and the keywords of its call. A label tells apart a layer's forms."""
    forms = {
        ("Conv", ""): after_weights(),
        ("Conv", "with a dilation"): after_weights(stax.Conv(2, (2, 1), dilation=(2, 1))),
        ("DotGeneral", "by a scalar"): after_weights(stax.DotGeneral(rhs=0.5)),
        ("DotGeneral", "by an array"): after_weights(
            stax.DotGeneral(rhs=np.ones(3), dimension_numbers=(((1,), (0,)), ((), ())))
        ),
        ("FanInConcat", "along the channels"): concatenated(-1),
        ("FanInConcat", "along another axis"): concatenated(1),
        ("LayerNorm", "after weights"): after_weights(stax.LayerNorm()),
        ("LayerNorm", "after an activation"): after_weights(stax.Relu(), stax.LayerNorm()),
    }
    for deg, words in (10, "from `deg` 10"), (9, "below `deg` 10"):
        layer = stax.ElementwiseNumerical(jax.nn.sigmoid, deg)
        forms["ElementwiseNumerical", words] = after_weights(layer)
    for degree, words in (7, "up to degree 7"), (8, "from degree 8"):
        forms["Polynomial", words] = after_weights(stax.Polynomial([0.5] * (degree + 1)))
    plain = LAYERS.keys() - {name for name, _ in forms}
    forms |= {(name, ""): stax.serial(CONV, network(name, 0.5)) for name in plain}
    for (name, words), net in sorted(forms.items()):
        yield f"`{name}` {words}".strip(), issubclass(getattr(stax, name), Activation), net, {}
    yield "`mask_constant`", False, after_weights(stax.Relu()), {"mask_constant": 0.0}


def serves(backend, net, keywords):
    try:
        net.kernel_fn._traits(X, None, "ntk", backend=backend, **keywords)
    except ValueError as error:
        assert "cannot serve" in str(error)
        return "No"
    own = dispatch.BACKENDS[backend]
    return "Values and gradients" if own.portable or own.backward else "Values; gradients by XLA"


def table():
    # Nothing runs, so the CUDA backend can be asked as if this device were a GPU.
    stand_in = types.SimpleNamespace(device=jax.local_devices(backend="cpu")[0])
    rows = {}
    with (
        jax.default_device(stand_in.device),
        mock.patch.object(gpu, "find", lambda: stand_in),
        mock.patch.object(trial, "failure", lambda _: None),
    ):
        for label, is_activation, net, keywords in cases():
            answers = tuple(serves(backend, net, keywords) for backend in dispatch.BACKENDS)
            rows.setdefault((is_activation, answers.count("No"), answers), []).append(label)
    lines = [["Layers", *(f'`"{name}"`' for name in dispatch.BACKENDS)]]
    lines += [["---"] * len(lines[0])]
    lines += [[", ".join(rows[key]), *key[-1]] for key in sorted(rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def test_the_page_is_current():
    assert TABLE.search(PAGE.read_text())[0] == table(), f"Run `python {__file__}`."


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))

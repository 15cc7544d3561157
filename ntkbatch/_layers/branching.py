"""Layers that pass on and copy their inputs."""

from jax import Array

from ntkbatch._core import arguments
from ntkbatch._network import masks
from ntkbatch._network.layer import Layer, Params, Shapes
from ntkbatch._network.masks import Inputs
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.state import Keywords, ScaledStates, States


class Identity(Layer):
    """Returns its input.

    Returns:
        A layer with no params.

    Example:
        >>> print(stax.Identity().apply_fn((), np.array([[1.0, 2.0]])))
        [[1. 2.]]
    """

    def __init__(self) -> None:
        pass

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, Params]:
        return shape, ()

    def _apply(self, params: Params, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        return masks.join(*masks.split(inputs, options["mask_constant"]))

    def _requirements(self) -> Requirements:
        return Requirements(diagonal=None)

    def _nesting(self, later: int | None) -> int | None:
        return later

    def _kernel(self, states: States, place: str) -> States:
        return states

    def _kernel_in_units(self, items: ScaledStates, place: str) -> ScaledStates:
        return items


class FanOut(Layer):
    """A list of `num` copies of its input.

    Returns:
        A layer with no params, whose output suits `parallel`.

    Example:
        >>> stax.FanOut(2).init_fn(jax.random.key(0), (-1, 3))[0]
        [(-1, 3), (-1, 3)]
    """

    num: int

    def __init__(self, num: int) -> None:
        self._set(num=arguments.positive("num", num))

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, Params]:
        return [shape] * self.num, ()

    def _apply(self, params: Params, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        return [masks.join(*masks.split(inputs, options["mask_constant"]))] * self.num

    def _requirements(self) -> Requirements:
        return Requirements(diagonal=None)

    def _nesting(self, later: int | None) -> int | None:
        return later and later - 1

    def _kernel(self, states: States, place: str) -> States:
        return [states] * self.num

    def _kernel_in_units(self, items: ScaledStates, place: str) -> ScaledStates:
        return [items] * self.num

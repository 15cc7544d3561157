"""Layers that pass on and copy their inputs."""

from typing import Any

from jax import Array

from ntkbatch._core import arguments
from ntkbatch._network import masks
from ntkbatch._network.layer import Layer, Options
from ntkbatch._network.requirements import Requirements


class Identity(Layer):
    """Returns its input."""

    def __init__(self) -> None:
        pass

    def _init(self, rng: Array, shape: Any, place: str) -> tuple[Any, Any]:
        return shape, ()

    def _apply(self, params: Any, inputs: Any, options: Options, place: str) -> Any:
        return masks.join(*masks.split(inputs, options["mask_constant"]))

    def _requirements(self) -> Requirements:
        return Requirements(diagonal=None)

    def _nesting(self, later: int | None) -> int | None:
        return later

    def _kernel(self, states: Any, place: str) -> Any:
        return states


class FanOut(Layer):
    """A list of `num` copies of its input."""

    num: int

    def __init__(self, num: int) -> None:
        self._set(num=arguments.positive("num", num))

    def _init(self, rng: Array, shape: Any, place: str) -> tuple[Any, Any]:
        return [shape] * self.num, ()

    def _apply(self, params: Any, inputs: Any, options: Options, place: str) -> Any:
        return [masks.join(*masks.split(inputs, options["mask_constant"]))] * self.num

    def _requirements(self) -> Requirements:
        return Requirements(diagonal=None)

    def _nesting(self, later: int | None) -> int | None:
        return later and later - 1

    def _kernel(self, states: Any, place: str) -> Any:
        return [states] * self.num

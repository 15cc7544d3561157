"""Random programs with readouts."""

import numpy as np

from ntkbatch._program import ops, structure


def drawn(seed):
    """A trunk, the places at which tails leave it, those tails, and the shape of an example."""
    random = np.random.default_rng(seed)
    example = [(), (9,), (6, 8), (8, 6)][seed % 4]
    paddings = [["SAME"], ["SAME", "VALID"], ["CIRCULAR"]][seed % 3]

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def window(spatial, padding, stride=1):
        shape = tuple(min(n, pick(2, 3, 3)) for n in spatial)
        return ops.Window(shape, (stride,) * len(spatial), padding)

    def affine(spatial, padding=None):
        w, b = random.uniform(1, 2), pick(0.0, 0.2)
        return ops.Affine(
            w, b, w, b, window(spatial, padding or pick(*paddings)) if spatial else None
        )

    def activation():
        return pick(ops.ABRelu(0.0, 1.0), ops.ABRelu(0.3, 1.1), ops.Erf(1.0, 0.8, 0.1))

    def piece(spatial):
        kind = pick("plain", "plain", "plain", "sum", "sum", "pool", "pool", "late", "end")
        if kind == "sum":
            return (ops.Sum(((activation(), affine(spatial, paddings[0])), ())),)
        if kind == "pool" and spatial:
            return (
                ops.AvgPool(window(spatial, pick("VALID", "SAME"), pick(1, 2)), pick(False, True)),
            )
        if kind == "end":
            return (pick(ops.Flatten(), ops.GlobalAvgPool()),)
        return (
            (activation(), affine(spatial)) if kind == "late" else (affine(spatial), activation())
        )

    def tail(spatial):
        program = pick((), (), piece(spatial))
        if structure.spatial_after(program, spatial):
            program += (pick(ops.Flatten(), ops.GlobalAvgPool(), ops.GlobalAvgPool()),)
        return program + pick((), (affine(()),), (affine(()), activation(), affine(())))

    trunk, forks = (affine(example),), []
    for _ in range(4):
        spatial = structure.spatial_after(trunk, example)
        forks += [(len(trunk), tail(spatial)) for _ in range(pick(0, 1, 1, 2))]
        trunk += piece(spatial)
    forks.append((len(trunk), tail(structure.spatial_after(trunk, example))))
    return trunk, [forks[0], *forks], (*example, 2)


def programs(trunk, forks):
    """The one with readouts, and those that it stands for."""
    joint, done = (), 0
    for place, tail in forks:
        joint, done = (*joint, *trunk[done:place], ops.Readout(tail)), place
    return joint[:-1] + forks[-1][1], [trunk[:place] + tail for place, tail in forks]

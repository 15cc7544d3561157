"""Which networks start alike, from their layers and the values of their hyperparameters."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ntkbatch._core.division import even_piece
from ntkbatch._network.readouts import Layers, Readouts
from ntkbatch._network.rule import KernelRule, requirements_of

# A tail of this many layers may always leave the trunk. A longer one must be the lesser part.
_SHORT_TAIL = 6
# Networks that leave at one place lengthen the program, where `vmap` would not.
_MOST_AT_ONE_FORK = 8


class _Link(NamedTuple):
    """A layer of a network's chain, or one pass of a layer that has several."""

    place: int
    layer: KernelRule


@dataclasses.dataclass
class _Trunk:
    links: list[_Link]
    forks: list[int]
    """For each number of its links, the last place up to there at which one array passes."""
    members: list[tuple[int, int]]
    """How many links each network has in common with it, and that network's place."""
    taken: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


def families(networks: Sequence[KernelRule], most: int) -> list[tuple[list[int], KernelRule]]:
    """The networks' places in groups of at most `most`, each with the rule that computes them."""
    keys, found = _Keys(), []
    for group in _alike_at_first(networks, keys) if most > 1 else []:
        links = {place: list(_links(networks[place])) for place in group}
        for trunk in _trunks(links, keys):
            members = sorted(trunk.members)
            size = even_piece(len(members), most)
            for start in range(0, len(members), size):
                shared, places = map(list, zip(*members[start : start + size], strict=True))
                if len(places) > 1:
                    chains = [links[place] for place in places]
                    found.append((places, _joined(chains, shared, networks[places[-1]])))
    joined = {place for places, _ in found for place in places}
    alone = [([place], network) for place, network in enumerate(networks) if place not in joined]
    return sorted([*found, *alone], key=lambda family: min(family[0]))


class _Keys:
    """Numbers for layers, which are equal if one pass of each computes the same."""

    def __init__(self) -> None:
        self._by_layer: dict[KernelRule, int] = {}
        self._by_value: dict[Hashable, int] = {}

    def of(self, layer: KernelRule) -> int:
        if layer not in self._by_layer:
            leaves, structure = jax.tree.flatten(layer._with_passes(1))
            value = type(layer).__name__, structure, tuple(map(_value, leaves))
            self._by_layer[layer] = self._by_value.setdefault(value, len(self._by_value))
        return self._by_layer[layer]


def _value(leaf: object) -> Hashable:
    """A traced hyperparameter is equal only to itself."""
    if type(leaf) is float:
        return leaf
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, np.ndarray | jax.Array):
        return (id(leaf),)
    return leaf.dtype, leaf.shape, np.asarray(leaf).tobytes()


def _links(network: KernelRule) -> Iterator[_Link]:
    for place, (layer, _) in enumerate(network._chain("")):
        yield from [_Link(place, layer)] * layer._passes


def _alike_at_first(networks: Sequence[KernelRule], keys: _Keys) -> list[list[int]]:
    """Groups that agree up to their first hyperparameter, and in how they read their input."""
    starts: dict[Hashable, list[int]] = {}
    for place, network in enumerate(networks):
        start = []
        for _, layer in _links(network):
            start.append(keys.of(layer))
            if jax.tree.leaves(layer):
                starts.setdefault(tuple(start), []).append(place)
                break
    groups: dict[Hashable, list[int]] = {}
    for key, places in starts.items():
        for place in places if len(places) > 1 else ():
            needs = requirements_of(networks[place])
            if not needs.foreign:  # A rule of the user's cannot run dry.
                layout = needs.batch_axis, needs.channel_axis, needs.full_batch, needs.skips_hidden
                reading = *layout, bool(needs.diagonal), networks[place]._nesting(None)
                groups.setdefault((key, reading), []).append(place)
    return list(groups.values())


def _trunks(links: dict[int, list[_Link]], keys: _Keys) -> list[_Trunk]:
    """From the longest down, each network joins a trunk that has most of it, or becomes one."""
    trunks: list[_Trunk] = []
    starts: dict[tuple[int, int], int] = {}  # Numbers each start, by the one before and its link.
    having: dict[int, list[_Trunk]] = {}
    for place in sorted(links, key=lambda place: -len(links[place])):
        own, path = links[place], [-1]
        for link in own:
            path.append(starts.setdefault((path[-1], keys.of(link.layer)), len(starts)))
        common = sum(start in having for start in path)
        if common and _has_short_tail(len(own), common):
            trunk = min(having[path[common]], key=lambda t: t.taken[t.forks[common]])
            if _may_join(trunk, len(own), fork := trunk.forks[common]):
                trunk.members.append((fork, place))
                trunk.taken[fork] += 1
                continue
        trunks.append(_Trunk(own, _forks(own), [(len(own) + 1, place)]))
        for start in path[1:]:
            having.setdefault(start, []).append(trunks[-1])
    return trunks


def _has_short_tail(length: int, shared: int) -> bool:
    return length - shared <= max(shared, _SHORT_TAIL)


def _may_join(trunk: _Trunk, length: int, fork: int) -> bool:
    if not fork or not _has_short_tail(length, fork):
        return False
    if length < len(trunk.links):
        return trunk.taken[fork] < _MOST_AT_ONE_FORK
    # Most likely they differ only in hyperparameters, and `vmap` is then the other way.
    is_readout = 0 < length - fork < min(fork, _SHORT_TAIL)
    return is_readout and trunk.taken[fork] < _MOST_AT_ONE_FORK - 1


def _forks(links: list[_Link]) -> list[int]:
    nestings: list[int | None] = [None]
    for link in reversed(links):
        nestings.append(link.layer._nesting(nestings[-1]))
    places = (0 if nesting else place for place, nesting in enumerate(reversed(nestings)))
    return list(itertools.accumulate(places, max))


def _joined(chains: list[list[_Link]], shared: list[int], last: KernelRule) -> Readouts:
    """The last of `chains` is the trunk, with which each other has `shared` links in common."""
    cuts = [0, *shared[:-1], len(chains[-1])]
    trunk = [_layers(chains[-1][start:end]) for start, end in itertools.pairwise(cuts)]
    tails = [_layers(chain[cut:]) for chain, cut in zip(chains, cuts[1:], strict=True)]
    return Readouts(trunk, tails, last)


def _layers(links: list[_Link]) -> Layers:
    runs = itertools.groupby(links)
    return tuple(link.layer._with_passes(len(list(passes))) for link, passes in runs)

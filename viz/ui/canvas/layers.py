"""Orders the clusters of each layer, and slides them sideways so that wires run straight.

A net is one result's wire, with all its branches. A wish is an x that would straighten a wire.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from .channel import Jog, assign_tracks

TOP, BOTTOM = 0, 1
_ROUNDS = 4
_ANCHORED = 50
_NARROW = 56
_SLACK = 4


@dataclass(eq=False)
class Pin:
    """Where a wire meets a shape. Its label takes `width` cells from there."""

    net: int
    x: int
    width: int = 2
    index: int = -1
    """The edge that ends here, or the outlet that starts here."""


@dataclass(eq=False)
class Footprint:
    """A node, or with `node` -1 a wire on its way through a layer."""

    node: int
    width: int
    height: int
    pins: tuple[list[Pin], list[Pin]] = field(default_factory=lambda: ([], []))
    movable: set[int] = field(default_factory=set)
    """The sides whose pins may change places."""
    x: int = 0
    y: int = 0


@dataclass(eq=False)
class Cluster:
    """Shapes that move as one, each at its offset: a node, or a forward and its backward."""

    members: list[tuple[Footprint, int]]
    lane: int = 0
    """In the joint view: -1 if it has only forward wires, 1 if only gradients."""

    @property
    def width(self) -> int:
        shape, offset = self.members[-1]
        return offset + shape.width

    @property
    def x(self) -> int:
        return self.members[0][0].x

    def move(self, x: int) -> None:
        for shape, offset in self.members:
            shape.x = x + offset

    def pins(self, side: int) -> list[tuple[Footprint, Pin]]:
        return [(shape, pin) for shape, _ in self.members for pin in shape.pins[side]]


Layer = list[Cluster]


def columns(layer: Layer, side: int) -> dict[int, list[int]]:
    """For each net, the columns of its pins on one side of a layer."""
    found: defaultdict[int, list[int]] = defaultdict(list)
    for cluster in layer:
        for shape, pin in cluster.pins(side):
            found[pin.net].append(shape.x + pin.x)
    return found


def arrange(layers: list[Layer]) -> None:
    """Keeps the best of several sweeps. Nothing slides far beyond the widest layer."""
    widest = max(sum(cluster.width + 1 for cluster in layer) for layer in layers)
    room = max(widest + _SLACK, _NARROW)
    for layer in layers:
        _slide(layer, [[0] for _ in layer], room)
    if any(len(layer) > 1 for layer in layers):
        _untangle(layers, room)
    clusters = [cluster for layer in layers for cluster in layer]
    pins = [pin for cluster in clusters for side in (TOP, BOTTOM) for _, pin in cluster.pins(side)]
    tries = []
    for side in (TOP, BOTTOM, TOP, BOTTOM, TOP):
        _sweep(layers, side, room, reorder=False)
        if side == TOP:
            _settle_sources(layers, room)
        tries.append((_cost(layers), [cluster.x for cluster in clusters], [pin.x for pin in pins]))
    _, lefts, offsets = min(tries)
    for cluster, x in zip(clusters, lefts, strict=True):
        cluster.move(x)
    for pin, x in zip(pins, offsets, strict=True):
        pin.x = x


def route(upper: Layer, lower: Layer) -> list[tuple[Jog, int]]:
    above, below = columns(upper, BOTTOM), columns(lower, TOP)
    return assign_tracks(Jog(net, tuple(xs), tuple(below[net])) for net, xs in above.items())


def _cost(layers: list[Layer]) -> tuple[int, int]:
    """The rows that the wires take, then how many of them turn."""
    tracks = [[track + 1 for _, track in route(*pair)] for pair in pairwise(layers)]
    return sum(max(used, default=0) for used in tracks), sum(sum(map(bool, t)) for t in tracks)


def _settle_sources(layers: list[Layer], room: int) -> None:
    """Moves each cluster that has no wire from above to stand over the one that reads it."""
    for layer, below in reversed(list(pairwise(layers))):
        facing = columns(below, TOP)
        wishes = [
            [cluster.x] * _ANCHORED if cluster.pins(TOP) else _wishes(cluster, BOTTOM, facing)
            for cluster in layer
        ]
        _slide(layer, wishes, room)


def _untangle(layers: list[Layer], room: int) -> None:
    best, fewest = layers, None
    for side in (TOP, BOTTOM) * _ROUNDS:
        _sweep(layers, side, room, reorder=True)
        crossings = sum(_crossings(*pair) for pair in pairwise(layers))
        if fewest is None or crossings < fewest:
            best, fewest = [list(layer) for layer in layers], crossings
        if not fewest:
            break
    layers[:] = best
    for layer in layers:
        _slide(layer, [[cluster.x] for cluster in layer], room)


def _sweep(layers: list[Layer], side: int, room: int, reorder: bool) -> None:
    """Goes down the layers for TOP, or up for BOTTOM, lining each up with the one before."""
    for fixed, layer in pairwise(layers if side == TOP else layers[::-1]):
        facing = columns(fixed, 1 - side)
        for cluster in layer:
            _sort_pins(cluster, side, facing)
        if reorder:
            layer.sort(key=lambda cluster: _centre(cluster, side, facing))
            if sum(not cluster.lane for cluster in layer) <= 1:
                layer.sort(key=lambda cluster: cluster.lane)
        _slide(layer, [_wishes(cluster, side, facing) for cluster in layer], room)
        facing = columns(layer, side)
        for cluster in fixed:
            _sort_pins(cluster, 1 - side, facing)


def _centre(cluster: Cluster, side: int, facing: dict[int, list[int]]) -> tuple[float, int]:
    targets = [x for _, pin in cluster.pins(side) for x in facing[pin.net]]
    return sum(targets) / len(targets) if targets else cluster.x + cluster.width / 2, cluster.x


def _wishes(cluster: Cluster, side: int, facing: dict[int, list[int]]) -> list[int]:
    """The places at which one of the cluster's wires would run straight."""
    wishes = [
        cluster.x + x - shape.x - pin.x
        for shape, pin in cluster.pins(side)
        for x in facing[pin.net]
    ]
    return wishes or [cluster.x]


def _sort_pins(cluster: Cluster, side: int, facing: dict[int, list[int]]) -> None:
    for shape, _ in cluster.members:
        pins = shape.pins[side]
        if side in shape.movable and len(pins) > 1:
            x = pins[0].x
            pins.sort(key=lambda pin: sum(facing[pin.net]) / len(facing[pin.net]))
            for pin in pins:
                pin.x, x = x, x + pin.width


def _slide(layer: Layer, wishes: list[list[int]], room: int) -> None:
    """Puts each cluster at the median of its wishes. Neighbours that would overlap move as one."""
    offsets, pools, x = [], [], 0
    for cluster, wished in zip(layer, wishes, strict=True):
        offsets.append(x)
        size, pool = 1, sorted(wish - x for wish in wished)
        while pools and _median(pools[-1][1]) > _median(pool):
            earlier_size, earlier = pools.pop()
            size, pool = size + earlier_size, sorted(earlier + pool)
        pools.append((size, pool))
        x += cluster.width + 1
    starts = [_median(pool) for size, pool in pools for _ in range(size)]
    for cluster, start, offset in zip(layer, starts, offsets, strict=True):
        cluster.move(min(max(start, 0), room - x) + offset)


def _median(ordered: list[int]) -> int:
    return ordered[(len(ordered) - 1) // 2]


def _crossings(upper: Layer, lower: Layer) -> int:
    below = columns(lower, TOP)
    wires = sorted(
        (top, bottom)
        for net, tops in columns(upper, BOTTOM).items()
        for top in tops
        for bottom in below[net]
    )
    ends = [bottom for _, bottom in wires]
    return sum(earlier > end for i, end in enumerate(ends) for earlier in ends[:i])

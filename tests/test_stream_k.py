"""Backward weight's schedule on Hopper takes every box of every tile once, and finds each piece again."""

import random

import pytest
import torch
import triton
import triton.language as tl

from convforge.kernels.common.access import await_inputs
from convforge.kernels.hopper import stream_k
from convforge.runtime import launchers
from convforge.runtime.device import describe
from convforge.runtime.steps import Launch, Pointer


@triton.jit
def record(cuts, taken, found, MOST: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    me = tl.program_id(0)
    for number in range(stream_k.count(cuts)):
        item = stream_k.locate(cuts, tl.cast(number, tl.int32))
        for i in tl.static_range(4):
            tl.store(taken + (me * MOST + number) * 4 + i, item[i])
    place, exists = stream_k.places(cuts, me, tl.arange(0, MOST))
    tl.store(found + me * MOST + tl.arange(0, MOST), place, exists)


@pytest.mark.parametrize("seed", range(40))
def test_pieces_cover_each_tile_once(seed, device):
    rng = random.Random(seed)
    tiles, boxes, processors = rng.randint(1, 30), rng.choice((1, 3, 17, 200, 999)), rng.randint(2, 13)
    for partition in stream_k.partitions(tiles, boxes, processors, rng.choice((0, 2.5)))[-2:]:
        taken, found = (torch.full((processors, 32, *more), -2, device=device).int() for more in ((4,), ()))
        pointers = [Pointer(slot, 0, torch.int32, 4) for slot in (0, 1)]
        args = (
            partition.argument(),
            *pointers,
            tl.constexpr(32),
            tl.constexpr(describe(taken.device).overlaps_launches),
        )
        launch = Launch("record", record, min(partition.programs, processors), args)
        launchers.prepare([launch], describe(taken.device))([taken, found], (), (), None)
        items = [item for item in taken.view(-1, 4).tolist() if item[0] >= 0]
        for tile in range(tiles):
            own = sorted(item[1:] for item in items if item[0] == tile)
            assert [box for first, count, _ in own for box in range(first, first + count)] == list(range(boxes))
            listed = [-1] if tile < partition.whole else found[tile - partition.whole, : partition.most].tolist()
            assert [place for *_, place in own] == [place for place in listed if place != -2]
        places = [place for *_, place in items if place >= 0]
        assert len(set(places)) == len(places) and all(place < partition.pieces for place in places)
        assert max(item[0] for item in items) == tiles - 1

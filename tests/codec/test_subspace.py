"""Seeded property tests of the shared subspace."""

import pytest
import torch

from fedahp_plugins.codec.layout import Layout, Slot
from fedahp_plugins.codec.subspace import (
    Move,
    Subspace,
    advance,
    read_moves,
    width_for,
    write_moves,
)

SLOT = Slot("w", (50, 37), torch.float32, "trained")


@pytest.mark.parametrize(("size", "width"), [(1, 1), (7, 7), (1000, 1), (1000, 33), (600_000, 599)])
def test_spreading_is_the_transpose_of_projecting(size, width):
    subspace, vector, coordinates = Subspace(5, size, width), torch.randn(size), torch.randn(width)
    there = subspace.project(vector.double()) @ coordinates.double()
    assert there == pytest.approx(subspace.spread(coordinates.double()) @ vector.double())


@pytest.mark.parametrize("ratio", [4, 30])
def test_the_error_has_its_size_and_averages_out(ratio):
    vector, width = torch.randn(6000) ** 3, width_for(6000, ratio)
    subspaces = [Subspace(seed, 6000, width) for seed in range(600)]
    errors = torch.stack([s.spread(s.project(vector)) - vector for s in subspaces]) / vector.norm()
    assert errors.square().sum(1).mean().item() == pytest.approx(6000 / width - 1, rel=0.1)
    assert errors.mean(0).square().sum() < 1.3 * ratio / 600


@pytest.mark.parametrize("noise", [0.05, 0.9])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e10])
def test_a_rounded_move_has_its_noise_and_goes_as_far(noise, scale):
    coordinates = torch.randn(20_000)
    move = Move.rounded(Subspace(0, 10**6, 20_000), coordinates * scale, noise, None)
    rounded, energy = move.coordinates() / scale, coordinates @ coordinates
    assert (rounded @ coordinates / energy).item() == pytest.approx(1, abs=0.065)
    assert ((rounded - coordinates).square().sum() / energy).item() == pytest.approx(noise, rel=0.2)


@pytest.mark.parametrize("seed", range(8))
def test_moves_give_the_same_integers_at_once_or_in_turn_and_across_a_prune(seed):
    torch.manual_seed(seed)
    whole = Layout([SLOT])
    cut = whole.select({"w": {0: (torch.rand(50) < 0.6).numpy()}})
    walk, moves = None, []
    for number, layout in enumerate([whole] * 4 + [cut] * 4):
        if number == 4:
            walk = type(walk)(walk.step, SLOT.move(walk.integers, cut["w"]))
        subspace = Subspace.of(layout["w"], int(torch.randint(1, 300, ())), seed, number)
        coordinates = torch.randn(subspace.width) * 10 ** (-2 * torch.rand(()))
        move = Move.rounded(subspace, coordinates, 0.5, walk)
        walk = advance(walk, [(layout["w"], move)], layout["w"])
        read = read_moves(write_moves(layout, {"w": move}), layout, seed, number)
        moves.append((layout["w"], read["w"]))
    assert torch.equal(advance(None, moves, cut["w"]).values(), walk.values())

"""Upsampling, padding and pixel shuffles become a kernel's loads and stores."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import fusing

pytestmark = pytest.mark.usefixtures("unprobed")

MOVES = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2.0),
    "nearest by a size": lambda x: F.interpolate(x, size=(24, 8)),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=(2.0, 4.0), mode="nearest-exact"),
    "nearest in 1d": lambda x: F.interpolate(x[0], scale_factor=2),
    "nearest in 3d": lambda x: F.interpolate(x[None], scale_factor=(1, 2, 2)),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
    "reflect far": lambda x: F.pad(x[0], (3, 2), mode="reflect"),
    "replicate": lambda x: F.pad(x, (2, 1, 0, 3), mode="replicate"),
    "replicate frames": lambda x: F.pad(x[None], (0, 0, 0, 0, 2, 0), mode="replicate"),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", MOVES)
def test_it_joins_the_steps_around_it(name, layout, randn):
    x = randn(2, 8, 6, 8).contiguous(memory_format=layout)
    made = fusing.launches(lambda x: MOVES[name](F.relu(x * 3 + 1) * 2) - 1, (x,))
    assert set(made) == {"mul_add_relu_sub"}


@pytest.mark.parametrize("options", [{"scale_factor": 3}, {"scale_factor": 2.1}, {"size": 5}])
def test_another_factor_stays_eagers(options, fused, randn):
    def function(x):
        return F.interpolate(x * 2, **options) + 1

    fused(function, randn(1, 2, 4, 4), launches=2, leaves_out="its factor is not a power of two")

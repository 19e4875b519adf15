"""Which axes of an array are an image's height and width."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.helpers import box
from trl_components.errors import InputError
from trl_components.modules import DeterministicActor, ImageEncoder, ObservationEncoder
from trl_components.modules.description import build_network, describe_network
from trl_components.modules.encoders.images import ImageLayout
from trl_components.runs.files import trees
from trl_components.runs.files.migrations import load_stored_policy


def images(shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("shape", "channels", "height_axis"),
    [
        ((84, 84, 3, 3), "auto", 0),
        ((84, 84, 3, 3), "last", 0),
        ((84, 84, 4, 3), "auto", 0),
        ((84, 84, 3, 4), "auto", 0),
        ((84, 84, 1, 4), "auto", 0),
        ((84, 84, 2, 3, 4), "auto", 0),
        ((48, 64, 3, 3), "auto", 0),
        ((10, 10, 4, 4), "auto", 0),
        ((7, 7, 3, 4), "auto", 0),
        ((3, 84, 84, 4), "auto", 1),
        ((4, 48, 64, 3), "auto", 1),
        ((4, 84, 84, 3), "last", 1),
        ((8, 3, 3, 2), "auto", 1),
        ((4, 5, 5, 26), "auto", 1),
        ((3, 3, 84, 84), "auto", 2),
        ((4, 4, 10, 10), "auto", 2),
        ((8, 12, 6, 6), "auto", 2),
        ((2, 4, 48, 64, 3), "auto", 2),
        ((8, 8, 12), "auto", 0),
        ((10, 10, 10), "auto", 0),  # MinAtar's Seaquest.
        ((4, 10, 10, 10), "auto", 1),
        ((4, 4, 4, 3), "auto", 1),
        ((6, 7, 2), "auto", 0),
        ((12, 48, 64), "auto", 1),
        ((6, 7, 12), "last", 0),
        ((12, 6, 7), "first", 1),
        ((6, 7, 3, 3), 2, 0),
        ((4, 4, 4, 3), 1, 1),
        ((6, 7), "last", 0),
    ],
)
def test_each_plane_is_one_colour_of_one_frame(shape, channels, height_axis):
    layout = ImageLayout(images(shape), channels)
    batch = np.arange(2 * math.prod(shape)).reshape(2, *shape)
    expected = np.moveaxis(batch, (height_axis + 1, height_axis + 2), (-2, -1))
    planes = layout.planes(torch.from_numpy(batch))
    assert np.array_equal(planes, expected.reshape(2, -1, *shape[height_axis : height_axis + 2]))
    assert np.array_equal(layout.images(planes), batch)
    assert torch.equal(layout.planes(torch.from_numpy(batch[0])), planes[:1])


def test_three_colour_frames_stacked_last_are_nine_channels():
    last, first = ImageEncoder(images((84, 84, 3, 3))), ImageEncoder(images((9, 84, 84)))
    first.load_state_dict(last.state_dict())
    pixels = torch.randint(256, (2, 84, 84, 3, 3), dtype=torch.uint8)
    planes = pixels.flatten(-2).permute(0, 3, 1, 2)
    torch.testing.assert_close(last.encode({"pixels": pixels}), first.encode({"pixels": planes}))


@pytest.mark.parametrize(
    ("shape", "channels", "message"),
    [
        ((6, 7, 12), "auto", "images.channels.*first for 7 x 12, or last for 6 x 7"),
        ((10, 10, 10, 4), "auto", "does not show which axes"),
        ((4, 4, 3, 3), "auto", "first for 3 x 3, or 1 for 4 x 3, or 2 for 4 x 4"),
        ((6, 7, 3, 3), "auto", "does not show which axes"),
        ((84, 4, 84), "auto", "does not show which axes"),
        ((84, 84, 3), 2, "cannot have 2 axes"),
        ((84, 84, 3), -1, "channels must be one of"),
    ],
)
def test_a_shape_that_can_be_read_in_two_ways_is_refused(shape, channels, message):
    with pytest.raises(InputError, match=message):
        ImageEncoder(images(shape), channels=channels)


@pytest.mark.parametrize(
    ("shape", "stored", "sides"),
    [
        ((84, 84, 3, 3), {}, (3, 3)),
        ((84, 84, 4, 3), {"channels": "auto"}, (84, 4)),
        ((84, 84, 3, 3), {"channels": "last"}, (84, 3)),
        ((6, 7, 12), {"channels": "auto"}, (7, 12)),
    ],
)
def test_a_policy_of_format_2_reads_its_images_as_it_did(
    shape, stored, sides, tmp_path, monkeypatch
):
    weights = {"weights": {"own": [{}]}, "interface": None, "critics": None}
    monkeypatch.setattr(trees, "FORMAT_VERSION", 2)
    trees.save_tree(tmp_path / "policy", {"actor": {"encoder": stored}, **weights})
    channels = load_stored_policy(tmp_path / "policy")["actor"]["encoder"]["channels"]
    layout = ImageLayout(images(shape), channels)
    assert (layout.height, layout.width) == sides


@pytest.mark.parametrize("channels", ["by_last_three", "auto"])
def test_a_stored_policy_over_frames_stacked_last_acts_as_it_did(channels):
    encoder = ObservationEncoder(images((12, 12, 3, 3)), channels=channels)
    actor = DeterministicActor(encoder, box(1), hidden=[])
    loaded = build_network(describe_network(actor))
    loaded.load_state_dict(actor.state_dict())
    seen = {"pixels": torch.randint(256, (2, 12, 12, 3, 3), dtype=torch.uint8)}
    assert torch.equal(loaded.choose(seen), actor.choose(seen))

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type

from tests.helpers import box, transitions
from trl_components import modules
from trl_components.errors import InputError
from trl_components.modules.description import describe_network
from trl_components.modules.encoders.images import ImageLayout
from trl_components.modules.encoders.instructions import InstructionEncoder
from trl_components.modules.rainbow import NoisyLinear

UNEVEN = spaces.Box(np.float32([-1, 0, 10]), np.float32([1, 1, 20]))
ACTORS = [modules.SquashedGaussianActor, modules.DeterministicActor]


@pytest.mark.parametrize("kind", ACTORS)
def test_a_zero_output_is_the_middle_of_the_bounds(kind):
    actor = kind(box(3), UNEVEN, hidden=[4])
    for parameter in actor.parameters():
        nn.init.zeros_(parameter)
    assert actor(transitions(1))["action"].tolist() == [[0, 0.5, 15]]


@pytest.mark.parametrize("kind", ACTORS)
def test_infinite_bounds_are_refused(kind):
    with pytest.raises(InputError, match="must be finite"):
        kind(box(3), box(2, np.inf))


def test_the_gaussian_actor_samples_only_when_exploring():
    actor, batch = modules.SquashedGaussianActor(box(3), box(2)), transitions(4)
    greedy = actor(batch)["action"]
    assert torch.equal(actor(batch)["action"], greedy)
    with set_exploration_type(ExplorationType.RANDOM):
        torch.manual_seed(1)
        explored = actor(batch)["action"]
    torch.manual_seed(1)
    assert_close(explored, actor.sample(batch)[0])
    assert not torch.equal(explored, greedy)


@pytest.mark.parametrize("layer_norm", [False, True])
def test_stacked_critics_equal_separate_ones(layer_norm):
    critics = modules.CriticEnsemble(
        box(3), box(2, 4), members=3, hidden=[5], layer_norm=layer_norm
    )
    batch, first, last = transitions(2, 7, bound=4), critics.net[0], critics.net[-1]
    values = critics(batch)["state_action_value"]
    for member in range(3):
        x = torch.cat([batch["observation"], batch["action"] / 4], -1)
        x = x @ first.weight[member] + first.bias[member]
        x = nn.functional.layer_norm(x, [5]) if layer_norm else x
        assert_close(values[..., member, None], x.relu() @ last.weight[member] + last.bias[member])


def test_the_encoder_follows_the_space():
    space = spaces.Dict(
        a=spaces.Discrete(3, start=-1),
        b=spaces.Dict(c=spaces.Box(0, 9, (2, 2))),
        d=spaces.Box(0, 9, ()),
    )
    batch = {
        "a": torch.tensor([1]),
        ("b", "c"): torch.arange(4.0).view(1, 2, 2),
        "d": torch.ones(1),
    }
    features = modules.ObservationEncoder(space)(TensorDict(batch, [1]))["features"]
    assert features.tolist() == [[0, 0, 1, 0, 1, 2, 3, 1]]


@pytest.mark.parametrize(
    ("shape", "trunk", "features"),
    [
        ((4, 84, 84), "data_efficient", 576),
        ((4, 84, 84), "auto", 3136),
        ((10, 10, 4), "auto", 1024),
    ],
)
def test_trunks_have_the_published_sizes(shape, trunk, features):
    encoder = modules.ImageEncoder(spaces.Box(0, 255, shape, np.uint8), trunk=trunk)
    assert encoder.encode({"pixels": torch.zeros(2, 3, *shape, dtype=torch.uint8)}).shape == (
        2,
        3,
        features,
    )


@pytest.mark.parametrize("shape", [(4, 9, 9), (9, 9, 3), (6, 9, 3), (3, 6, 9), (2, 9, 9, 3)])
def test_image_layouts_round_trip(shape):
    layout, images = ImageLayout(spaces.Box(0, 255, shape, np.uint8)), torch.randn(5, *shape)
    assert layout.planes(images).shape[-1] == 9
    assert torch.equal(layout.images(layout.planes(images)), images)


def test_the_normaliser_shares_goals_floors_and_clips():
    space = spaces.Dict(observation=box(2), achieved_goal=box(1), desired_goal=box(1))
    normalizer = modules.ObservationNormalizer(space)
    for value in (1.0, 3.0):
        entries = {
            "observation": [[1e6 + value, 7.0]],
            "achieved_goal": [[0.0]],
            "desired_goal": [[4.0]],
        }
        normalizer.update(TensorDict({key: torch.tensor(x) for key, x in entries.items()}, [1]))
    assert_close(normalizer("observation", torch.tensor([1e6 + 4, 7.02])), torch.tensor([2.0, 2.0]))
    assert normalizer("achieved_goal", torch.tensor([6.0])) == 2
    assert normalizer("desired_goal", torch.tensor([99.0])) == 5


def test_goals_of_different_shapes_have_their_own_statistics():
    normalizer = modules.ObservationNormalizer(
        spaces.Dict(achieved_goal=box(2), desired_goal=box(1))
    )
    achieved, desired = torch.tensor([[0.0, 0.0], [2.0, 4.0]]), torch.tensor([[5.0], [7.0]])
    normalizer.update(TensorDict(achieved_goal=achieved, desired_goal=desired, batch_size=[2]))
    assert normalizer("achieved_goal", achieved).tolist() == [[-1, -1], [1, 1]]
    assert normalizer("desired_goal", desired).tolist() == [[-1], [1]]


def test_the_instruction_is_read_at_its_last_real_token():
    encoder, gru = InstructionEncoder(9), nn.GRU(32, 32)
    gru.load_state_dict({f"{name}_l0": value for name, value in encoder.cell.state_dict().items()})
    features = encoder(torch.tensor([[4, 2, 7, 0, 0], [3, 0, 0, 0, 0], [0, 0, 0, 0, 0]]))
    for row, tokens in enumerate(([4, 2, 7], [3])):
        assert_close(features[row], gru(encoder.embedding(torch.tensor(tokens)))[0][-1])
    assert not features[2].any()


def test_siblings_share_the_trunk_but_not_the_language_encoder():
    space = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=spaces.Text(9))
    first = modules.ObservationEncoder(space)
    second = first.sibling()
    assert first.parts[0] is second.parts[0] and first.parts[1] is not second.parts[1]
    assert first.vocabulary is second.vocabulary and first.images[0].trunk == "symbols"


def test_both_forms_of_the_noisy_layer_agree():
    layer, x = NoisyLinear(5, 3, 0.5), torch.randn(20, 5)
    torch.manual_seed(1)
    many = layer(x, True)
    torch.manual_seed(1)
    assert_close(layer(x[:2], True), many[:2])
    assert not torch.allclose(many, layer(x, False))


def test_an_altered_actor_is_not_described_as_the_librarys():
    actor = modules.DeterministicActor(box(3), box(2), hidden=[4])
    assert describe_network(actor)["kind"] == "deterministic"
    actor.net[1] = nn.Tanh()
    assert describe_network(actor) is None

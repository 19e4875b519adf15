import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn.functional import conv2d, linear

from tests.helpers import train
from trl_components import load_policy
from trl_components.errors import InputError
from trl_components.modules import import_kaixhin

FRAMES, ACTIONS, ATOMS = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4), 7
CANONICAL = [(32, 4, 8, 4), (64, 32, 4, 2), (64, 64, 3, 1)]
FORMATS = {
    "data_efficient": (["convs.0", "convs.2"], [(32, 4, 5, 5), (64, 32, 5, 5)], 576),
    "canonical": (["convs.0", "convs.2", "convs.4"], CANONICAL, 3136),
    "old": (["conv1", "conv2", "conv3"], CANONICAL, 3136),
}


def their_file(kind, path):
    names, layers, features = FORMATS[kind]
    weights = {"auxiliary_head.weight": torch.ones(2)}
    for name, (channels, before, kernel, _) in zip(names, layers, strict=True):
        weights[f"{name}.weight"] = 0.05 * torch.randn(channels, before, kernel, kernel)
        weights[f"{name}.bias"] = torch.randn(channels)
    shapes = {"h_v": (8, features), "h_a": (8, features), "z_v": (ATOMS, 8), "z_a": (4 * ATOMS, 8)}
    for name, shape in shapes.items():
        for part in ("mu", "sigma", "epsilon"):
            weights[f"fc_{name}.weight_{part}"] = 0.05 * torch.randn(shape)
            weights[f"fc_{name}.bias_{part}"] = torch.randn(shape[0])
    torch.save(weights, path)
    return weights


@pytest.mark.parametrize("kind", FORMATS)
def test_imported_weights_compute_what_their_network_does(kind, tmp_path):
    weights, pixels = (
        their_file(kind, tmp_path / "m.pth"),
        torch.randint(256, (2, 4, 84, 84)).byte(),
    )
    x = pixels / 255
    for name, layer in zip(*FORMATS[kind][:2], strict=True):
        padding = int(name == "conv1")
        x = conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], layer[3], padding).relu()

    def fc(name, x):
        return linear(x, weights[f"fc_{name}.weight_mu"], weights[f"fc_{name}.bias_mu"])

    value, advantage = (
        fc(f"z_{s}", fc(f"h_{s}", x.flatten(1)).relu()).view(2, -1, ATOMS) for s in "va"
    )
    logits = import_kaixhin(tmp_path / "m.pth", FRAMES, ACTIONS).logits({"pixels": pixels})
    torch.testing.assert_close(logits, value + advantage - advantage.mean(1, keepdim=True))


def test_missing_and_mismatched_files_are_explained(tmp_path):
    path = tmp_path / "m.pth"
    with pytest.raises(InputError, match="no file"):
        import_kaixhin(path, FRAMES, ACTIONS)
    path.write_text("not weights")
    with pytest.raises(InputError, match="Cannot read"):
        import_kaixhin(path, FRAMES, ACTIONS)
    torch.save({"weight": torch.ones(1)}, path)
    with pytest.raises(InputError, match="not a Kaixhin"):
        import_kaixhin(path, FRAMES, ACTIONS)
    their_file("data_efficient", path)
    with pytest.raises(InputError, match="It has 4 actions"):
        import_kaixhin(path, FRAMES, spaces.Discrete(6))


def test_the_recipe_starts_from_the_file(tmp_path):
    weights = their_file("data_efficient", tmp_path / "m.pth")
    settings = (
        f"env.id=ALE/Breakout-v5 kaixhin_weights={tmp_path}/m.pth total_steps=10 eval.max_steps=5"
    )
    with pytest.warns(match="cap"):
        train("rainbow", tmp_path / "run", settings)
    network = load_policy(tmp_path / "run").actor
    assert torch.equal(network.value.output.weight_mu, weights["fc_z_v.weight_mu"])

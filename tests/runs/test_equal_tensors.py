import torch
from safetensors.torch import load_file

from tests.helpers import assert_same
from trl_components.runs.files.trees import load_tree, save_tree


def test_equal_tensors_are_stored_once_and_come_back_apart(tmp_path):
    weights, zeros = torch.randn(100_000), torch.zeros(100_000)
    nearly = torch.cat([weights[:-1], zeros[:1]])
    tree = {"own": weights, "copies": [weights.clone(), weights], "others": [nearly, zeros, -zeros]}
    save_tree(path := tmp_path / "tree.safetensors", tree)
    assert sorted(load_file(path)) == ["others.0", "others.1", "others.2", "own"]
    assert_same(found := load_tree(path), tree)
    found["own"] += 1
    assert_same(found["copies"], tree["copies"])


def test_layers_of_a_policy_that_happen_to_be_equal_keep_their_names(tmp_path):
    state = {"a": torch.zeros(100_000), "b": torch.zeros(100_000)}
    save_tree(path := tmp_path / "tree.safetensors", {"actor": state, "critics": state}, "actor")
    assert sorted(load_file(path)) == ["a", "b"]

"""Pretrained encoders. The models are small ones of the real libraries, in folders."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.helpers import LAMP, arguments, assert_same, assert_same_run, refusal, train
from trl_components import cli, load_policy, modules
from trl_components.datasets import load_dataset
from trl_components.errors import InputError

pytestmark = pytest.mark.slow
ORDERS = "env.id=tests.toys:Lamp env.kwargs.sees=orders"


@pytest.fixture(scope="module")
def timm():
    """`make slow` installs it beside the other packages."""
    sys.path.append(str(Path(sys.prefix) / "timm"))
    try:
        import torchvision  # noqa: F401
    except RuntimeError:  # A build for CUDA lacks these beside a torch for CPUs. timm uses neither.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    except ImportError:
        pytest.skip("needs timm")
    return pytest.importorskip("timm")


def image_model(timm, folder, name="test_resnet"):
    model = timm.create_model(name).eval()
    for buffer in (x for x in model.buffers() if x.is_floating_point()):
        buffer -= 0.1
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return model


def pooled(model, images):
    return model.forward_head(model.forward_features(images), pre_logits=True)


def sentence_model(folder):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "push", "left", "right", "!", "shove"]
    tokenizer = transformers.BertTokenizer({word: place for place, word in enumerate(words)})
    sizes = {"hidden_size": 128, "intermediate_size": 512, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=10, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    model = transformers.BertModel(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model


def assert_stored_once(model, folder):
    weights = max(model.state_dict().values(), key=torch.numel).numpy().tobytes()
    assert {file.read_bytes().count(weights) for file in folder.rglob("*.safetensors")} == {1}
    assert bytes(folder.parent) not in (folder / "policy.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("shape", "frames"), [((2, 32, 32, 3), 2), ((3, 32, 32), 1), ((4, 32, 32), 4)]
)
def test_each_frame_gets_the_models_own_features(shape, frames, timm, tmp_path):
    model, images = image_model(timm, tmp_path), torch.randint(256, (5, *shape), dtype=torch.uint8)
    trunk = modules.PretrainedTrunk.load(str(tmp_path))
    encoder = modules.ImageEncoder(spaces.Box(0, 255, shape, np.uint8), trunk=trunk).train()
    last = {2: images[:, -1].movedim(-1, 1), 1: images, 4: images[:, -1:].repeat_interleave(3, 1)}
    mean, std = (torch.tensor(model.pretrained_cfg[x]).view(3, 1, 1) for x in ("mean", "std"))
    found = encoder.encode({"pixels": images}).unflatten(1, (frames, -1))
    torch.testing.assert_close(found[:, -1], pooled(model, (last[frames] / 255 - mean) / std))
    assert not any(p.requires_grad for p in encoder.parameters()) and found.std(0).max() > 1e-3


def test_a_model_of_one_size_gets_resized_images(timm, tmp_path):
    model = image_model(timm, tmp_path, "vit_tiny_patch16_224")
    features = modules.PretrainedTrunk.load(str(tmp_path))(torch.full((1, 3, 9, 9), 0.5))
    torch.testing.assert_close(features, pooled(model, torch.zeros(1, 3, 224, 224)))


@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_run_with_an_image_model_goes_on_without_its_files(fine_tune, timm, tmp_path):
    model, whole, parts = (
        image_model(timm, tmp_path / "model"),
        tmp_path / "whole",
        tmp_path / "parts",
    )
    settings = f"{LAMP} images.model={tmp_path}/model images.fine_tune={fine_tune} batch_size=4"
    train("drqv2", whole, f"{settings} total_steps=70")
    train("drqv2", parts, f"{settings} total_steps=60")
    shutil.rmtree(tmp_path / "model")
    cli.main(["resume", str(parts), "total_steps=70"])
    assert_same_run(whole, parts)
    policy = load_policy(parts)
    trained = policy.actor.encoder.images[0].convs.trunk.model
    assert_same(dict(trained.named_buffers()), dict(model.named_buffers()))
    assert torch.equal(trained.conv1[0].weight, model.conv1[0].weight) != fine_tune
    if not fine_tune:
        assert_stored_once(trained, parts)
        cli.main(["export", str(parts), "--out", str(tmp_path / "policy.pt2")])
        stacks = torch.randint(256, (3, 3, 16, 16, 3), dtype=torch.uint8)
        exported = torch.export.load(tmp_path / "policy.pt2").module()(stacks)
        np.testing.assert_allclose(exported, policy.act(stacks.numpy()), atol=1e-5)


def test_an_embedding_is_the_mean_of_the_last_states(tmp_path):
    model = sentence_model(tmp_path)
    vocabulary = modules.SentenceVocabulary(modules.SentenceModel.load(str(tmp_path)))
    mean = model(torch.tensor([[2, 9, 6, 8, 3]])).last_hidden_state[0].mean(0).detach()
    np.testing.assert_allclose(vocabulary.encode("Shove LEFT!"), mean / mean.norm(), atol=1e-6)
    assert not vocabulary.encode("").any()
    with pytest.raises(InputError, match="has 9 tokens, and the sentence model takes 8"):
        vocabulary.encode("left " * 7)


def test_a_run_with_a_sentence_model_goes_on_without_its_files(tmp_path, capsys):
    model, whole, parts = sentence_model(tmp_path / "model"), tmp_path / "whole", tmp_path / "parts"
    settings = f"{ORDERS} text.model={tmp_path}/model"
    train("sac", whole, f"{settings} total_steps=70")
    train("sac", parts, f"{settings} total_steps=60")
    train("sac", tmp_path / "next", f"{settings} total_steps=10 init_from={whole}")
    words = arguments("sac", tmp_path / "words", f"{ORDERS} init_from={whole}")
    assert "read instructions with text.model=" in refusal(capsys, words)
    shutil.rmtree(tmp_path / "model")
    cli.main(["resume", str(parts), "total_steps=70"])
    assert_same_run(whole, parts)
    assert_stored_once(model, parts)

    cli.main(["eval", str(parts)])
    policy, texts = load_policy(parts), ["shove left", "push left", "[UNK] left"]
    actions = policy.act([{"side": np.ones(1), "order": text} for text in texts])
    assert len(np.unique(actions)) == 3
    cli.main(["export", str(parts), "--out", str(tmp_path / "policy.pt2")])
    embedded = torch.tensor(np.array([policy.vocabulary.encode(text) for text in texts]))
    inputs = {"instruction": embedded, "side": torch.ones(3, 1)}
    exported = torch.export.load(tmp_path / "policy.pt2").module()(*map(inputs.get, policy.in_keys))
    np.testing.assert_allclose(exported, actions, atol=1e-5)

    known = policy.vocabulary.scratch()
    logged = load_dataset(parts, policy.observation_space, policy.action_space, vocabulary=known)
    assert {known.decode(x) for x in logged["instruction"].numpy()} == {"Push left!", "Push right!"}


@pytest.mark.parametrize(
    ("settings", "module", "extra"),
    [
        (f"{LAMP} env.pixels=true images.model=", "timm", "timm"),
        (f"{ORDERS} text.model=", "transformers", "sentences"),
    ],
)
def test_a_wrong_model_and_a_missing_extra_are_named(
    settings, module, extra, timm, tmp_path, capsys, monkeypatch
):
    argv = arguments("sac", tmp_path / "run", f"{settings}{tmp_path}")
    assert f"model '{tmp_path}'" in refusal(capsys, argv)
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in refusal(capsys, argv)


def test_a_run_starts_only_from_one_with_the_same_image_model(timm, tmp_path, capsys):
    settings = f"{LAMP} env.pixels=true total_steps=10 images.model={tmp_path}"
    for name in "ab":
        image_model(timm, tmp_path / name)
    train("sac", tmp_path / "first", f"{settings}/a")
    train("sac", tmp_path / "second", f"{settings}/a init_from={tmp_path}/first")
    other = arguments("sac", tmp_path / "third", f"{settings}/b init_from={tmp_path}/first")
    assert "has images.model=a." in refusal(capsys, other)

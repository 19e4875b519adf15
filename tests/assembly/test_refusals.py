"""Bad input gets its cause and its fix, with no traceback and no run folder."""

import re
import sys

import pytest
import torch

from tests.helpers import arguments, refusal

REFUSALS = [
    ("sac", "total_step=5", "no setting 'total_step'. Did you mean 'total_steps'"),
    ("sac", "env.idd=Hopper-v5", "Did you mean 'env.id'"),
    ("sac", "capacity=5", "Did you mean 'replay.capacity'"),
    ("sac", "env=Hopper-v5", "env is a group of settings. Set one of: env.id"),
    ("sac", "env.id=pendulm-v1", "no environment 'pendulm-v1'. Did you mean 'Pendulum-v1'"),
    ("sac", "env.id=Pendulum-v0", "Did you mean 'Pendulum-v1'"),
    ("sac", "env.id=nowhere:Thing-v0", "No module named 'nowhere'"),
    ("sac", "env.kwargs.gravty=1", "unexpected keyword argument 'gravty'"),
    ("sac", "preset=red", "no preset 'red'. Did you mean 'redq'"),
    ("sac", "gamma=1.5", "gamma=1.5: it should be less than or equal to 1"),
    ("sac", "lr=nan", "lr=nan: it should be a finite number"),
    ("sac", "batch_size=0", "batch_size=0: it should be greater than or equal to 1"),
    ("sac", "total_steps=1.5", "total_steps=1.5: it should be a valid integer"),
    ("sac", "total_steps=100,000", "100000, 100_000 or 1e5"),
    ("sac", "seed=true", "seed=True: it should be a number"),
    ("sac", "hidden=64", r"a list, as in hidden=\[64\]"),
    ("sac", "compile=maybe", "should be a valid boolean.*or it should be 'auto'"),
    ("sac", "seed", "Write name=value"),
    ("sac", "--seed=1", "Settings are written name=value"),
    ("sac", "optim.actor.name=Adamm", "Did you mean 'Adam'"),
    ("sac", "optim.actor.kwargs.bogus=1", "Adam cannot take"),
    ("sac", "subset_size=3", "between 1 and the 2 critics"),
    ("sac", "device=gpu", "auto, cpu, cuda or cuda:N"),
    ("sac", "cuda_graphs=true", "needs the networks on a CUDA device"),
    ("sac", "auxiliary.byol=1", "need one image"),
    ("sac", "--config missing.yaml", "Cannot read missing.yaml"),
    ("sac", "-m gamma=0.9,2", "gamma=2"),
    (
        "sac",
        "replay.capacity=1e13",
        r"needs 430,000.0 GB of memory, and [\d.,]+ GB is available.*replay.memmap=true",
    ),
    ("sac", "replay.capacity=1e15 replay.memmap=true", "GB of disk"),
    ("td3", "env.id=CartPole-v1", "Use the dqn, rainbow or sac recipe"),
    ("rainbow", "env.id=Pendulum-v1", "needs discrete actions.*Use the sac or td3 recipe"),
    ("rainbow", "env.id=trl/Catch-v0 trunk=canonical", "too small"),
    ("goal_sac", "env.id=Pendulum-v1", "needs achieved_goal.*Use the sac recipe"),
    (
        "td3",
        "env.id=tests.toys:PointGoal-v0 her.strategy=final replay.prioritized=true",
        "one priority but gets a new goal",
    ),
    ("language_sac", "env.id=Pendulum-v1", "has no instruction.*sac or goal_sac"),
    ("language_sac", "text.key=mission", "entries are"),
    ("vaml", "replay.n_step=3", "one-step transitions"),
    ("vaml", "model.termination=nope:f", "auto, never, learned or module:function"),
    ("vaml", "model.elites=9", "9 elites cannot come from 5"),
    ("vaml", "env.id=tests.toys:PointGoal-v0", "needs flat vectors"),
    ("continual", "scenario=pendulm", "Did you mean 'pendulum'"),
    ("continual", "tasks=[{name:a},{gravty:2}]", r"tasks\[1\].gravty"),
    ("continual", "tasks=[{name:a},{gravity:2}]", "apply to MuJoCo"),
    ("continual", "tasks=[{zero_actions:[1]}]", "indices 0 to 0"),
    ("continual", "policy_noise=0.5", "Nothing in this run applies policy_noise=0.5"),
    ("sac", "init_from=nowhere", "no saved policy in nowhere"),
    ("sak", "", "no command 'sak'. Did you mean 'sac'"),
]


@pytest.mark.parametrize(("recipe", "settings", "message"), REFUSALS)
def test_refusals(recipe, settings, message, capsys, tmp_path):
    assert re.search(message, refusal(capsys, arguments(recipe, tmp_path / "run", settings)))
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_without_a_gpu(capsys, tmp_path):
    assert "finds 0 CUDA devices. Set device=cpu" in refusal(
        capsys, arguments("sac", tmp_path, "device=cuda")
    )


@pytest.mark.parametrize(
    ("module", "settings", "extra"),
    [
        ("gymnasium.envs.mujoco.half_cheetah_v5", "env.id=HalfCheetah-v5", "mujoco"),
        ("panda_gym", "env.id=PandaReach-v3", "panda"),
        ("wandb", "log.logger=wandb", "wandb"),
        ("hydra_plugins.hydra_joblib_launcher", "-m seed=0,1 hydra/launcher=joblib", "joblib"),
    ],
)
def test_a_missing_extra_gets_its_install_line(
    module, settings, extra, capsys, monkeypatch, tmp_path
):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in refusal(capsys, arguments("sac", tmp_path, settings))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("observation", "observation entry 'observation' is not finite at step 75"),
        ("reward", "reward is not finite at step 75"),
        ("loss", r"loss_qvalue is not finite at update 2\d, after step 80"),
    ],
)
def test_a_bad_number_stops_the_run_and_keeps_the_last_good_checkpoint(
    fault, message, capsys, tmp_path
):
    settings = f"env.id=tests.toys:Faulty-v0 env.kwargs={{fault:{fault},at:75}} checkpoint.every=10"
    said = refusal(capsys, arguments("sac", tmp_path, settings), code=1)
    assert re.search(message, said) and "step-0000000070" in said
    assert (
        max(tmp_path.glob("checkpoints/*")).name == "step-0000000070-update-0000000020.safetensors"
    )

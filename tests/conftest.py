import itertools
import os

# Two pytest workers share the cores, and no logger may reach the network.
os.environ.update(
    OMP_NUM_THREADS="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    RAY_USAGE_STATS_ENABLED="0",
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
    RL_WARNINGS="0",
    TORCHINDUCTOR_VEC_ISA_OK="1",  # Skips torch's slow trial builds.
)
os.environ.pop("MLFLOW_TRACKING_URI", None)

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded(request, monkeypatch):
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    monkeypatch.setattr("trl_components.process.seeding.fresh_seed", itertools.count(1000).__next__)


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    """Drawing takes half the time of a tiny run. Runs that a module's fixtures make still draw."""
    monkeypatch.setattr("trl_components.runs.live.recorder.Recorder.draw", lambda self: None)

"""Everything that needs a GPU, in under nine minutes: `make gpu-check`.

It runs the CUDA tests, then trains SAC on Pendulum eagerly, compiled and as CUDA graphs, and
FlashSAC on pendulums that are simulated on the device. It checks that each learns in its mode, and
prints its rate. It needs the core dependencies, pytest and hypothesis, and no network. The checkout
need not be installed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT, SECONDS = Path(__file__).parents[1], 510
MODES = {
    "eager": "total_steps=6000 compile=false",
    "compiled": "total_steps=6000 compile=true",
    "graphed": "total_steps=6000 compile=true cuda_graphs=true",
    "flashsac": "preset=flashsac env.id=trl/Pendulums-v0 env.native_vector=true "
    "env.kwargs.device={device} total_steps=1200000 compile=false",
}
SOLVED = -400
"""Random play scores about -1,200, and the best policy about -150."""


class Jobs:
    """Python processes that see a copy of the checkout as the installed package."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._deadline = folder, time.monotonic() + SECONDS
        shutil.copytree(ROOT / "trl_components", folder / "trl_components")
        for name in ("recipes", "configs"):
            shutil.copytree(ROOT / name, folder / "trl_components" / name)
        shutil.copytree(ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("fixtures"))
        shutil.copy(ROOT / "pyproject.toml", folder)

    def start(self, name: str, *arguments: str) -> subprocess.Popen:
        with (self.folder / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", *arguments]
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def passes(self, name: str, job: subprocess.Popen) -> bool:
        try:
            job.wait(max(0.0, self._deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            job.kill()
            print(f"{name}: out of time.")
        if job.returncode != 0:
            print((self.folder / f"{name}.log").read_text()[-4_000:])
        return job.returncode == 0


def run_tests(jobs: Jobs) -> bool:
    """Side by side, since compiling takes most of their time."""
    names = [
        "sac",
        "td3",
        "drqv2",
        "iql",
        "dqn",
        "choices",
        "redq",
        "modern",
        "memory",
        "language",
        "rainbow",
    ]
    chosen = {**{name: name for name in names}, "others": f"not ({' or '.join(names)})"}
    started = {
        name: jobs.start(name, "pytest", "-q", "tests/test_cuda.py", "-k", words)
        for name, words in chosen.items()
    }
    results = {name: jobs.passes(name, job) for name, job in started.items()}
    for name, passed in results.items():
        print(f"tests of {name}: {'passed' if passed else 'FAILED'}")
    return all(results.values())


def learns(jobs: Jobs, mode: str, device: str) -> bool:
    settings = f"device={device} eval.every=0 run_dir={mode} {MODES[mode].format(device=device)}"
    if not jobs.passes(mode, jobs.start(mode, "trl_components", "sac", *settings.split())):
        return False
    result = json.loads((jobs.folder / mode / "summary.json").read_text())
    score, rate = result["eval_return"], result["steps_per_s"]
    print(f"SAC, {mode}: return {score:.0f}, {rate:.0f} steps a second")
    log = (jobs.folder / f"{mode}.log").read_text().splitlines()
    fallbacks = [line for line in log if "which is slower" in line]
    print(*fallbacks, sep="\n", end="\n" * bool(fallbacks))
    return score > SOLVED and not fallbacks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", help="cpu tries this script itself")
    device = parser.parse_args().device
    if device != "cpu" and not torch.cuda.is_available():
        raise SystemExit(f"There is no GPU: torch {torch.__version__} finds no CUDA device.")
    name = torch.cuda.get_device_name(device) if device != "cpu" else f"{os.cpu_count()} CPUs"
    print(f"{name}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        jobs, modes = Jobs(Path(folder)), ["eager", "compiled"] if device == "cpu" else MODES
        results = [run_tests(jobs), *(learns(jobs, mode, device) for mode in modes)]
    raise SystemExit(0 if all(results) else "The check failed.")

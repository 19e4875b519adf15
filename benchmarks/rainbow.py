"""Rainbow on Atari: updates per second, and where the time of a whole step goes.

python benchmarks/rainbow.py
"""

import argparse
import collections
import itertools
import time

import timing

from trl_components import assembly, objectives
from trl_components.settings import RainbowSettings
from trl_components.settings.loading import load_settings


def measure(preset: str, compile: bool, device: str, rounds: int) -> None:
    settings = {
        "preset": preset,
        "env.id": "ALE/Frostbite-v5",
        "compile": compile,
        "device": device,
    }
    cfg = load_settings(RainbowSettings, settings)
    network = assembly.build_rainbow_network(cfg, *assembly.env_spaces(cfg))
    learner, collector = (
        assembly.build_learner(cfg, objectives.RainbowLoss(network, gamma=cfg.gamma)),
        assembly.build_collector(cfg, network),
    )
    replay = assembly.build_replay(cfg, collector)
    replay.extend(collector.collect(cfg.warmup_steps))
    for batch in replay.batches(5):
        learner.update(batch)

    seconds, mark = collections.Counter(), time.perf_counter()

    def spent(part: str) -> None:
        nonlocal mark
        seconds[part] += (now := time.perf_counter()) - mark
        mark = now

    for _ in range(rounds):
        replay.extend(collector.collect())
        spent("collect")
        for batch in replay.batches(collector.frames_per_batch):
            spent("replay")
            errors = learner.update(batch)["td_error"].cpu()
            spent("update")
            replay.update_priority(batch["index"], errors)
            spent("replay")
    steps = rounds * collector.frames_per_batch
    print(
        f"{preset:<22}{compile!s:>9}{steps / seconds['update']:>11.1f}"
        f"{steps / seconds.total():>9.1f}"
        f"{seconds['replay'] / seconds.total():>14.1%}"
        f"{replay.storage.nbytes / cfg.replay.capacity:>12.0f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    print(timing.machine())
    print(
        f"{'preset':<22}{'compiled':>9}{'updates/s':>11}{'steps/s':>9}"
        f"{'replay share':>14}{'bytes/step':>12}"
    )
    for preset, compile in itertools.product(("atari100k", "atari100k_auxiliary"), (False, True)):
        measure(preset, compile, options.device, options.rounds)

"""Recipes and their parts on the pretend accelerator: no mixed devices, and few waits."""

import functools
import importlib
import itertools
import shutil
import tempfile
import warnings

import pytest
import torch

from tests import helpers, simulators, tensor_envs
from tests.helpers import MODERN, arguments, assert_same, box, start_process, train
from tests.training.test_distributed import RECIPES
from trl_components import cli, modules
from trl_components.collectors import GymCollector
from trl_components.data import PrioritySampler, ReplayBuffer, ReplayStorage, RewardScaler
from trl_components.graphs.recording import Recorded
from trl_components.runs import Run
from trl_components.runs.files import trees as files
from trl_components.training import Group, Learner, rate_schedule
from trl_components.training.rounds import RecordedRound
from trl_components.training.steps import EagerStep


def on_pretend(test):
    """Run the test in a process of its own, in which `pretend` is the module."""

    @functools.wraps(test)
    def outside(**options):
        process = start_process(_inside, test.__name__, options)
        process.join(300)
        process.kill()
        assert process.exitcode == 0, "See the captured stderr."

    return outside


pretend = None


def _inside(name, options):
    global pretend
    pretend = importlib.import_module("tests.pretend")
    globals()[name].__wrapped__(**options)


def waits_of(work):
    pretend.waits.clear()
    work()
    return list(pretend.waits)


@on_pretend
def test_the_pretend_device_refuses_mixing_and_counts_waits():
    there, here = torch.ones(3, device="pretend"), torch.ones(3)
    for mixing in (lambda: there + here, lambda: here[0].add_(there[0])):
        with pytest.raises(RuntimeError, match="both the host and the device"):
            mixing()
    with pytest.raises(RuntimeError, match="generator of the host"):
        torch.rand(3, device="pretend", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="graph cannot hold"), pretend.capturing():
        here.to("pretend", non_blocking=True)
    assert not waits_of(lambda: (here.to("pretend", non_blocking=True) * there).sum().exp())
    reads = [
        there.cpu,
        there[0].item,
        there.nonzero,
        lambda: there[there > 0],
        lambda: here.to(there),
        there.tolist,
        lambda: bool(there[0]),
        lambda: there.new_tensor([1.0]),
        lambda: there[[0, 2]],
        lambda: there.masked_fill(there > 0, there[0]),
        lambda: torch.normal(there, there),
    ]
    assert [len(waits_of(read)) for read in reads] == [1] * len(reads)


SHORT = "total_steps=80 warmup_steps=70 eval.max_steps=5 batch_size=8"
RUNS = [
    *((name, RECIPES[name]) for name in cli.RECIPES),
    ("sac", f"{MODERN} normalize=true replay.n_step=3 lr_schedule.kind=cosine"),
    ("sac", "env.id=tests.chooser:Chooser env.kwargs.masked=true"),
    ("rainbow", "env.id=trl/Catch-v0 auxiliary.future=1 auxiliary.byol=1 replay.device=cpu"),
    ("td3", "memory.cell=gru memory.size=4 memory.window=4 memory.burn_in=2 act_device=cpu"),
]


@pytest.mark.parametrize(("recipe", "settings"), RUNS, ids=[name for name, _ in RUNS])
@pytest.mark.slow
@on_pretend
def test_every_recipe_trains_as_on_the_cpu(recipe, settings, tmp_path):
    settings += f" {SHORT} tasks=[{{}},{{}}]" if recipe == "continual" else f" {SHORT}"
    EagerStep.__call__ = pretend.capturing()(EagerStep.__call__)
    # A device draws its slots in another way.
    ReplayStorage.random_slots = lambda self, count: torch.randint(len(self), (count,))
    for device in ("cpu", "pretend"):
        assert train(recipe, tmp_path / device, f"{settings} device={device}")["updates"] > 0
    here, there = (helpers.newest_checkpoint(tmp_path / x)["parts"] for x in ("cpu", "pretend"))
    torch.testing.assert_close(
        there["learner"]["loss"], here["learner"]["loss"], atol=1e-3, rtol=1e-3
    )
    if recipe != "continual":  # Each goes on where the other ran.
        for folder, device in (("cpu", "pretend"), ("pretend", "cpu")):
            cli.main(["resume", str(tmp_path / folder), "total_steps=90", f"device={device}"])


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("sac", "normalize=true normalize_rewards=std lr_schedule.kind=linear"),
        ("td3", "replay.n_step=3 env.num_envs=2"),
        ("td7", "target_delay=5"),
        ("drqv2", helpers.LAMP),
        ("iql", "data.updates=0"),
        ("rainbow", ""),
        (
            "rainbow",
            "env.id=tests.odd_envs:Sampled env.kwargs={space:gray,discrete:true} trunk=canonical",
        ),
        ("sac", "memory.cell=gru memory.size=4 memory.window=4 memory.burn_in=2"),
    ],
)
@on_pretend
def test_a_round_waits_only_for_its_actions(recipe, settings, tmp_path):
    from trl_components.runs import Run

    rounds, report = [], Run.report

    def counting(run):
        report(run)
        rounds.append(list(pretend.waits))
        pretend.waits.clear()

    Run.report = counting
    cli.main(arguments(recipe, tmp_path, f"{settings} {SHORT} total_steps=110 device=pretend"))
    assert rounds[-2] == ["a copy to cpu in choose"] * (5 if "num_envs=2" in settings else 10)


ROUNDS = "warmup_steps=20 total_steps=110 replay.capacity=35 batch_size=8 eval.max_steps=5"
ROUNDS += " device=pretend cuda_graphs=true updates_per_step=0.3"
RANKED = "replay.prioritized=true replay.beta_updates=40 replay.n_step=3"
# The gradient of a bias before a norm is rounding error, along which Adam would take whole steps.
STEADY = "optim.actor.kwargs={eps:1e-4} optim.critic.kwargs={eps:1e-4}"


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("td3", "normalize=true normalize_rewards=std lr_schedule.kind=cosine policy_delay=3"),
        ("sac", f"{RANKED} {MODERN} {STEADY} policy_delay=2 total_steps=150"),
        ("sac", "replay.n_step=3 replay.recent=0.3 replay.recent_draws=0.5 hold_noise=4"),
        ("rainbow", "target_period=12 atoms=11"),
        ("sac", "env.id=tests.chooser:Chooser env.kwargs.masked=true"),
        ("goal_sac", "env.id=tests.odd_envs:Walk"),
        ("drqv2", helpers.LAMP),
        ("iql", "data.updates=0"),
    ],
    ids=[
        "uniform",
        "prioritised",
        "recent",
        "hard targets",
        "choices",
        "hindsight",
        "drqv2",
        "iql",
    ],
)
@pytest.mark.slow
@on_pretend
def test_replayed_rounds_equal_eager_ones_and_resume(recipe, settings, tmp_path):
    """Meanwhile the ring wraps, and the rates, beta and the scales move."""
    pretend.allow_graphs()
    warnings.filterwarnings("error", ".*without")
    last = train(recipe, tmp_path / "eager", f"{ROUNDS} {settings} cuda_graphs=false")["env_steps"]
    assert not pretend.launches
    rounds, call = [], RecordedRound.__call__

    def counted(*given):
        before = len(pretend.launches)
        result = call(*given)
        rounds.append(len(pretend.launches) - before)
        return result

    RecordedRound.__call__ = counted
    train(recipe, tmp_path / "graphed", f"{ROUNDS} {settings} checkpoint.every=80")
    assert rounds[-1] == 1 and len(pretend.launches) > last - 30  # Acting is a graph too.
    shutil.copytree(tmp_path / "graphed", tmp_path / "resumed")
    max((tmp_path / "resumed").glob("checkpoints/*")).unlink()
    cli.main(["resume", str(tmp_path / "resumed")])
    eager, graphed, resumed = (
        helpers.newest_checkpoint(tmp_path / x)["parts"] for x in ("eager", "graphed", "resumed")
    )
    assert_same(resumed, graphed)
    for name in ("loss", "optimizers", "latest"):
        found, expected = (x["learner"][name] for x in (graphed, eager))
        if name == "optimizers":
            found, expected = ([x["state"] for x in each.values()] for each in (found, expected))
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(
        *(x["replay"]["sampler"] for x in (graphed, eager)), atol=1e-3, rtol=0
    )


@on_pretend
def test_a_replay_that_differs_from_the_function_is_dropped():
    pretend.allow_graphs()
    total, counter = torch.zeros((), device="pretend"), itertools.count(1)
    adding = Recorded(lambda inputs: total.add_(inputs[0] * next(counter)).clone(), [total])
    with pytest.warns(match="its replay gave other results"):
        sums = [adding([torch.ones((), device="pretend")]).item() for _ in range(6)]
    assert sums == [1, 3, 7, 12, 18, 25]  # Capturing took the 3.


@on_pretend
def test_a_function_that_waits_is_never_captured():
    pretend.allow_graphs()
    positive = Recorded(lambda inputs: inputs[0][inputs[0] > 0].sum(), [])
    with pytest.warns(match="the host waits"):
        sums = [positive([torch.arange(5.0, device="pretend") - x]).item() for x in range(6)]
    assert sums == [10, 6, 3, 1, 0, 0] and not pretend.launches


def steps(seed, count):
    """Interleaved episodes, in which each observation says where it stands."""
    generator = torch.Generator().manual_seed(seed)
    ids, times, rows = [0, 1, 2], [0, 0, 0], []
    for env in torch.randint(3, (count,), generator=generator).tolist():
        end = [None, None, None, None, "terminated", "truncated"][
            torch.randint(6, (), generator=generator)
        ]
        rows.append(helpers.episode([len(rows)], traj=ids[env], end=end, start=times[env]))
        ids[env], times[env] = (max(ids) + 1, 0) if end else (ids[env], times[env] + 1)
    return torch.cat(rows)


@on_pretend
def test_spans_and_priorities_on_a_device_are_those_of_the_host():
    for seed in range(6):
        buffers = [
            ReplayBuffer(
                ReplayStorage(37, n_step=4, gamma=0.5, device=x), sampler=PrioritySampler(37)
            )
            for x in ("cpu", "pretend")
        ]
        for number, rows in enumerate(steps(seed, 100).split(1 + 3 * seed)):
            drawn, errors = [], torch.rand(20)
            for buffer in buffers:
                device = buffer.storage.device
                given, priorities = rows.to(device), errors.to(device)
                if number == 4:
                    state = buffer.state_dict()
                    buffer.load_state_dict(
                        torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state)
                    )
                torch.manual_seed(number)
                pretend.waits.clear()
                buffer.extend(given)
                drawn.append(buffer.sample(20))
                index = drawn[-1]["index"]
                buffer.update_priority(
                    index.masked_fill(index % 5 == 0, -1), priorities[index % 20]
                )
                assert not pretend.waits
            assert_same(drawn[1].cpu().to_dict(), drawn[0].to_dict())


@on_pretend
def test_the_reward_scale_on_a_device_is_that_of_the_host():
    for limit in (None, 2.0):
        here, there = (RewardScaler(0.9, limit=limit) for _ in range(2))
        for number, length in enumerate([3, 1, 11, 4, 8]):
            steps = helpers.transitions(5, length)
            steps["next", "reward"] *= number > 0
            if number % 2:
                steps["collector", "mask"] = torch.rand(5, length) < 0.7
            if number == 3:
                there.load_state_dict(here.state_dict())
            here.observe(steps)
            given = steps.to("pretend")
            assert not waits_of(lambda: (there.observe(given), there.scale(given)))  # noqa: B023
            torch.testing.assert_close(given.cpu().to_dict(), here.scale(steps).to_dict())
        assert there.factor == pytest.approx(here.factor) and here.factor != 1


@on_pretend
def test_a_scheduled_rate_stays_of_the_kind_that_the_resumed_learner_has():
    def build(device, rate):
        loss = Square(1, 1).to(device)
        optimizer = torch.optim.Adam(loss.parameters(), rate, fused=True)
        group = Group("loss", optimizer, scheduler=rate_schedule(optimizer, "linear", steps=4))
        return Learner(loss, {"all": group}, compile=False), optimizer

    class Square(torch.nn.Linear):
        def forward(self, batch):
            return {"loss": self.weight.square().sum()}

    batch, rate = helpers.transitions(2), torch.tensor(1.0, device="pretend")
    (first, _), (graphed, optimizer) = build("cpu", 1.0), build("pretend", rate)
    first.update(batch)
    graphed.load_state_dict(first.state_dict())
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == 0.75
    graphed.update(batch)
    assert rate.item() == 0.5
    last, optimizer = build("cpu", 1.0)
    last.load_state_dict(graphed.state_dict())
    assert type(optimizer.param_groups[0]["lr"]) is float and last.metrics()["lr_all"] == 0.5


@pytest.mark.parametrize("kind", ["Vector", "IsaacLab", "Playground"])
@on_pretend
def test_a_round_of_flashsac_waits_at_most_once(kind):
    env = {
        "Vector": "tests.tensor_envs:Vector",
        "IsaacLab": "tests.simulators:IsaacLab env.kwargs.compute_final_obs=false",
        "Playground": "tests.test_accelerator:playground",
    }[kind]
    settings = f"preset=flashsac env.id={env} env.native_vector=true env.kwargs.device=pretend"
    settings += f" env.action_bounds=1 device=pretend {helpers.SMALL} batch_size=16 warmup_steps=0"
    settings += " total_steps=8192 replay.capacity=5000 compile=false eval.episodes=1"
    counts = []

    def counted(run):
        counts.append(len(pretend.waits))
        pretend.waits.clear()

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        report = Run.report
        patch.setattr(Run, "report", lambda run: (report(run), counted(run)))
        cli.main(["sac", *settings.split(), f"run_dir={folder}"])
    assert counts[2:] == [kind == "Playground"] * 6


def playground(num_envs, device):
    return simulators.Playground(num_envs, device)


@pytest.mark.parametrize("kind", ["SAME_STEP", "DISABLED", "TorchRL"])
@on_pretend
def test_1024_simulated_copies_reach_replay_without_the_host(kind):
    env = (
        tensor_envs.Native(1024, "pretend")
        if kind == "TorchRL"
        else tensor_envs.Vector(1024, "pretend", kind)
    )
    actor = modules.DeterministicActor(box(2), box(1), hidden=[8]).to("pretend")
    options = {"init_random_frames": 8192, "exploration_noise": 0.1}
    collector = GymCollector(env, actor, frames_per_batch=4096, **options)
    storage = ReplayStorage(20_000, n_step=3, gamma=1.0, device="pretend")
    parts = {"sampler": PrioritySampler(20_000), "reward_scaler": RewardScaler(0.9)}
    replay = ReplayBuffer(storage, batch_size=512, **parts)
    replay.extend(collector.collect())
    assert not waits_of(lambda: [replay.extend(collector.collect()) for _ in range(3)])
    assert not waits_of(replay.sample)
    batch = replay.sample().cpu()
    assert torch.equal(
        (batch["next", "observation"] - batch["observation"])[:, 0].long(),
        batch["steps_to_next_obs"],
    )
    assert set(batch["steps_to_next_obs"].tolist()) == {1, 2, 3}
    assert len(collector.pop_episodes()) == 342 * 5 + 341 * 4 + 341 * 3


@pytest.mark.parametrize(
    ("recipe", "settings"), [("sac", "normalize=true"), ("vaml", RECIPES["vaml"]), ("rainbow", "")]
)
@on_pretend
def test_a_device_without_float64_trains_eagerly(recipe, settings, tmp_path):
    from trl_components.graphs import cache

    pretend.refused_dtypes.add(torch.float64)
    cache.BREAK_EVEN_UPDATES = 2
    with pytest.warns(match="Training without compilation"):
        result = train(recipe, tmp_path, f"{settings} {SHORT} device=pretend compile=auto")
    assert result["updates"] > 0 and not result["compiled"]


@on_pretend
def test_a_large_tensor_leaves_the_device_in_pieces(tmp_path):
    files._PIECE_BYTES, values = 4_000, torch.arange(10_000.0).view(-1, 4)
    there = values.to("pretend")
    assert len(waits_of(lambda: files.save_tree(tmp_path / "file", {"x": there}))) == 10
    assert torch.equal(files.load_tree(tmp_path / "file")["x"], values)


def test_the_chosen_gpu_becomes_the_current_one(monkeypatch, tmp_path):
    from trl_components import assembly
    from trl_components.settings import SACSettings

    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assembly.recipe(SACSettings)(lambda cfg: None)(["device=cuda:1"])
    assert chosen == [torch.device("cuda", 1)]


def test_memory_that_torch_has_cached_counts_as_free(monkeypatch):
    from trl_components.data.storage.sizing import check_replay_fits
    from trl_components.errors import InputError

    for name, value in (("mem_get_info", (1, 9)), ("memory_reserved", 6), ("memory_allocated", 2)):
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    check_replay_fits(5, torch.device("cuda", 0), None)
    with pytest.raises(InputError, match="replay.device=cpu"):
        check_replay_fits(6, torch.device("cuda", 0), None)


@on_pretend
def test_a_collector_moves_its_workspaces_to_the_given_device():
    actor = modules.SquashedGaussianActor(box(3), box(1, 2.0), hidden=[4])
    steps = GymCollector("Pendulum-v1", actor, frames_per_batch=4, device="pretend").collect()
    assert {x.device.type for x in steps.values(True, True)} == {"pretend"}

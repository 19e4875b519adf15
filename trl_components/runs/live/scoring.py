"""Playing a stage's policy: evaluations, and the control rollouts that find its best weights."""

from trl_components.process import distributed
from trl_components.runs.files import rows
from trl_components.runs.files.metrics import Row
from trl_components.runs.live.counter import Counter, Moment
from trl_components.runs.live.parts import Parts


class Scoring:
    def __init__(self, parts: Parts, counter: Counter) -> None:
        self._parts, self._counter = parts, counter
        self._scored_at: Moment | None = None
        self._row: Row = {}

    def score(self) -> Row:
        """The policy's evaluation, which is played once for each state of the policy."""
        score, policy = self._parts.score, self._parts.policy
        if score is not None and self._scored_at != self._counter.moment:
            self._row = rows.evaluation_row(distributed.on_first(lambda: score(policy)))
            self._scored_at = self._counter.moment
        return self._row

    def forget(self) -> None:
        """The policy may have changed without an update."""
        self._scored_at = None

    def evaluate(self) -> Row:
        probe = self._parts.probe
        return {**self.score(), **(probe() if probe is not None else {})}

    def play_control(self) -> None:
        control, position, now = self._parts.control, self._counter.position, self._counter.now
        if control is not None:
            position.recorded["control_return"] = float(control.rollout(now))
            if control.best_step == now:
                position.best_reward_factor = self._parts.reward_factor

    def restore_best(self) -> float | None:
        """End the control rollouts. If earlier weights come back, returns their reward factor."""
        control, now = self._parts.control, self._counter.now
        if control is None:
            return None
        control.finish(now)
        self.forget()
        is_earlier = control.keep_best and control.best_step != now
        return self._counter.position.best_reward_factor if is_earlier else None

    def results(self) -> dict[str, float | None]:
        """For the summary."""
        found = {"eval_return": None, "eval_success": None, **self.score()}
        if (control := self._parts.control) is not None:
            found |= {"control_steps": control.steps, "best_step": control.best_step}
        return found

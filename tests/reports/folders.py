"""Run folders written by hand."""

from trl_components.runs.files.folder import RunFolder


def fake_run(path, seed=0, label="x", score=1.0, env="Env-v0", finished=True, **settings):
    folder = RunFolder(path)
    path.mkdir(parents=True)
    env = {"id": env, "kwargs": {"label": label}}
    folder.write_config(
        {"recipe": "sac", "env": env, "seed": seed, "device": str(seed), **settings}
    )
    rows = f"10,0,0,,{1 + seed}\n20,5,{score},0.5,{3 + seed}\n"
    folder.metrics.write_text(f"env_steps,updates,eval_return,alpha,wall_s\n{rows}")
    if finished:
        folder.write_summary({"eval_return": score, "eval_success": None, "cpu_s": 120})


def logged(path, rows, header="env_steps,updates,eval_return", **arguments):
    fake_run(path, **arguments)
    (path / "metrics.csv").write_text("\n".join([header, *rows.split(), ""]))

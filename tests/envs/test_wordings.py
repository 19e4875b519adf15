from trl_components.envs import make_env
from trl_components.envs.toys.wordings import WORDINGS


def test_held_out_wordings_are_not_those_of_training():
    trained, held_out = WORDINGS["varied"], WORDINGS["new_names"]
    assert not {*trained.sentences} & {*held_out.sentences, *WORDINGS["new_sentences"].sentences}
    old, new = ({*" ".join(sum(x.names.values(), ())).split()} for x in (trained, held_out))
    assert not old & new


def test_a_seed_gives_the_same_task_in_every_wording():
    envs = {name: make_env("trl/LanguageReach-v0", wordings=name) for name in WORDINGS}
    for seed in range(20):
        shown = {name: env.reset(seed=seed)[0] for name, env in envs.items()}
        meant = shown["plain"]["instruction"].split()[-2:]
        for name, seen in shown.items():
            assert seen in envs[name].observation_space
            assert (seen["observation"] == shown["plain"]["observation"]).all()
            for word in meant:
                assert any(x in seen["instruction"] for x in WORDINGS[name].names[word])

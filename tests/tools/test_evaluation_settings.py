"""Evaluating under other settings than training's, and choosing the best checkpoint."""

import json

import pytest

from slipring import ConfigError, evaluate, launch
from slipring.cli.main import main
from slipring.data.progress import Progress
from slipring.health.files import read_metrics
from slipring.storage.ranking import rank
from tests.runs import config


def level_of(run_dir, *overrides):
    scores = evaluate(run_dir, 2, overrides)
    return scores["mean_return"] / scores["mean_length"]


def test_overrides_lie_over_eval_kwargs_and_those_over_the_curriculums_end(run_dir, capsys):
    tree = config(run_dir, "tunable:Tunable", {"level": 1}, mode="serial", eval_interval=999)
    launch(tree, ["env.curriculum.level={0: 1, 9999: 2}"])
    assert (level_of(run_dir), level_of(run_dir, "env.kwargs.level=3")) == (2, 3)
    assert level_of(run_dir, "env.curriculum.level=4") == 4

    launch(run_dir, ["env.eval_kwargs.level=5", "training.total_steps=240"], resume=True)
    last = read_metrics(run_dir)[-1]
    assert last["eval_return"] == pytest.approx(5 * last["eval_length"]) and last["mean_reward"] < 2
    assert (level_of(run_dir), level_of(run_dir, "env.kwargs.level=3")) == (5, 3)

    assert main(["eval", str(run_dir), "--json", "env.kwargs.level=0", "--episodes", "3"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [0, 0, 0]
    with pytest.raises(ConfigError, match=r"algo\.gamma: an evaluation can change only"):
        evaluate(run_dir, overrides={"algo.gamma": 0.5})


def test_eval_kwargs_that_cannot_be_built_are_refused_at_launch(run_dir):
    with pytest.raises(ConfigError, match=r"env\.eval_kwargs: .*levl"):
        launch(config(run_dir, "tunable:Tunable"), ["env.eval_kwargs.levl=1"])


@pytest.mark.parametrize(("best_by", "choose"), [("final/push", max), ("-push", min)])
def test_the_best_checkpoint_is_that_of_the_named_metric(run_dir, best_by, choose):
    keys = {"eval_interval": 20, "eval_episodes": 1, "learning_rate": 0.05, "total_steps": 400}
    launch(config(run_dir, "tunable:Tunable", mode="serial", best_by=best_by, **keys))
    pushes = [m["eval_final/push"] for m in read_metrics(run_dir) if "eval_final/push" in m]
    best = evaluate(run_dir, checkpoint="best")["final_info"]["push"]
    assert len({*pushes}) > 3 and best == pytest.approx(choose(pushes))


def test_without_an_evaluator_only_what_training_knows_can_choose(run_dir):
    with pytest.raises(ConfigError, match=r"training\.best_by: without training\.eval_interval"):
        launch(config(run_dir, best_by="final/push"))
    scores = [(9, 0.1), (1, 0.5), (2, 0.5)]
    found = [Progress(mean_return=r, success_rate=s, complete=True) for r, s in scores]
    assert max(found, key=lambda progress: rank(progress, "success_rate")) is found[2]

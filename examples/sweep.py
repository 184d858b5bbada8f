"""A search for Pendulum's learning rate and Polyak rate with Optuna, which prunes poor trials.

python examples/sweep.py [TRIALS] [AT_ONCE]
"""

import sys

import optuna

import slipring


def objective(trial):
    # Neither value is part of the compiled update, so all trials share one build.
    overrides = [
        f"algo.learning_rate={trial.suggest_float('learning_rate', 1e-5, 1e-2, log=True)}",
        f"algo.tau={trial.suggest_float('tau', 1e-3, 0.1, log=True)}",
        "training.total_steps=16000",
        "training.stop_at_return=null",
        "training.eval_interval=2000",
    ]
    with slipring.start("pendulum", overrides) as run:
        trial.set_user_attr("run_dir", str(run.run_dir))
        for report in run:
            if "eval_return" in report:
                # Trials are compared at equal steps, and an evaluation may come a little late.
                trial.report(report["eval_return"], report["eval_env_steps"] // 2000)
                if trial.should_prune():
                    # Leaving the block with an exception stops the run, and saves it.
                    raise optuna.TrialPruned
    return run.summary["eval_return"]


def main(trials=20, at_once=1):
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    study.optimize(objective, n_trials=trials, n_jobs=at_once)
    print(f"{study.best_params} gave {study.best_value:.0f}: {study.best_trial.user_attrs}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

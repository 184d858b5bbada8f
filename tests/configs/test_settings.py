import dataclasses
import pickle

import pytest

from slipring.configs import resolve_inference_placement, resolve_runtime_settings

MAXIMA = {
    "inference_slot_capacity": 16,
    "collector_metrics_interval": 10_000,
    "replay_ingress_depth": 16,
}
KEYS = [
    *(f"training.{name}" for name in (*MAXIMA, "replay_ingress_slot_rows")),
    "algo.batch_size",
    "algo.updates_per_step",
]


def resolve(key, value, **options):
    section, name = key.split(".")
    return resolve_runtime_settings(
        {section: {name: value}}, algo_name="sac", num_envs=6, **options
    )


def test_defaults_are_recorded_beside_what_was_configured():
    settings = resolve("training.replay_ingress_depth", 2)
    assert (settings.inference_slot_capacity, settings.collector_metrics_interval) == (1, 32)
    assert (settings.replay_ingress_slot_rows, settings.batch_size) == (6, 256)
    manifest = settings.manifest()
    assert list(manifest["replay_ingress_depth"].items()) == [
        ("configured", 2),
        ("default", 4),
        ("effective", 2),
        ("maximum", 16),
    ]
    assert manifest["batch_size"]["configured"] is None
    assert pickle.loads(pickle.dumps(settings)) == settings
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.batch_size = 1


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(
    ("value", "error"),
    [(True, TypeError), (1.5, TypeError), ("4", TypeError), (0, ValueError), (-1, ValueError)],
)
def test_a_setting_is_a_positive_integer(key, value, error):
    with pytest.raises(error, match=rf"{key}: .*from 1 to .*{value}.*sac") as caught:
        resolve(key, value)
    assert isinstance(caught.value, TypeError) == (error is TypeError)


@pytest.mark.parametrize(("name", "maximum"), MAXIMA.items())
def test_nothing_is_clamped(name, maximum):
    assert getattr(resolve(f"training.{name}", maximum), name) == maximum
    with pytest.raises(ValueError, match=f"1 to {maximum:,}, got {maximum + 1}"):
        resolve(f"training.{name}", maximum + 1)


def test_slot_rows_are_limited_by_memory():
    with pytest.raises(ValueError, match="1 to 25, got 26"):
        resolve("training.replay_ingress_slot_rows", 26, ingress_rows_limit=100)


def test_null_is_the_default_for_training_and_an_error_for_algo():
    assert resolve("training.replay_ingress_depth", None).replay_ingress_depth == 4
    with pytest.raises(TypeError, match="null"):
        resolve("algo.updates_per_step", None)


@pytest.mark.parametrize(
    "key",
    [
        "training.sim_carrier_device",
        "training.inference_transport",
        "env.tensor_runtime",
        "env.tensor_runtime_device",
    ],
)
def test_unilab_keys_point_to_ours(key):
    with pytest.raises(ValueError, match=r"use training\.collector_tensor_device"):
        resolve(key, "cuda")


@pytest.mark.parametrize(
    ("learner", "env", "rings"),
    [
        ("cuda:0", "cpu", ["cpu", "cpu", "cuda:0"]),
        ("cuda:0", "cuda:0", ["cuda:0", None, "cuda:0"]),
        ("cpu", "cpu", ["cpu", "cpu", None]),
        ("cpu", "cuda:0", ["cpu", "cpu", None]),
        ("mps", "cpu", ["cpu", "cpu", None]),
    ],
)
def test_the_placement_table(learner, env, rings):
    auto, cpu, cuda = rings
    for request, ring in {None: auto, "auto": auto, " CPU ": cpu, "Cuda": cuda}.items():
        where = {"learner_device": learner, "env_device": env, "requested": request}
        if ring is None:
            with pytest.raises(ValueError, match="collector_tensor_device"):
                resolve_inference_placement(**where)
        else:
            placement = resolve_inference_placement(**where)
            assert placement.ring_device == ring
            assert placement.server_device == placement.learner_device == learner
            assert bool(placement.copies) == (not env == placement.ring_device == learner)


def test_a_cpu_carrier_can_be_allowed():
    placement = resolve_inference_placement(
        learner_device="cuda:0", env_device="cuda:0", requested="cpu", allow_cpu_carrier=True
    )
    assert (placement.requested, placement.ring_device) == ("cpu", "cpu")

import pickle

import pytest
import torch
import yaml

from slipring.mdp import (
    BaselineImprovement,
    ComponentError,
    Context,
    CostReduction,
    FieldPath,
    MdpComponent,
    NormalizedCostReduction,
    ObservationView,
    combine_evaluations,
    combine_rewards,
    combine_terminations,
)
from slipring.mdp.functions import identity
from slipring.mdp.paths import forget

T = torch.tensor


class Joints(Context):
    dof_pos = FieldPath()
    computed = 0

    @FieldPath.lazy
    def doubled(self):
        self.computed += 1
        return 2 * self.dof_pos


class World(Context):
    current = FieldPath(Joints)
    goal = FieldPath(Joints)
    cost = FieldPath()


def distance(x, y, gains, threshold=0.0):
    return ((x - y).abs() * gains).sum(1) - threshold


BOUND = {"x": World.current.dof_pos, "y": World.goal.dof_pos}


def world(device="cpu"):
    return World(
        current=Joints(dof_pos=T([[1.0, 2.0]], device=device)),
        goal=Joints(dof_pos=T([[4.0, 0.0]], device=device)),
    )


def test_a_field_is_a_path_on_the_class_and_a_value_on_an_instance():
    assert (World.current.dof_pos.path, str(World.goal.doubled)) == (
        "current.dof_pos",
        "goal.doubled",
    )
    context = world()
    assert context.current.doubled.tolist() == context.current.doubled.tolist() == [[2, 4]]
    context.current.dof_pos += 1
    forget(context)
    assert context.current.doubled.tolist() == [[4, 6]]
    assert (context.current.computed, context.goal.computed) == (2, 0)
    with pytest.raises(AttributeError, match="current has no field 'dof_vel'"):
        World.current.dof_vel  # noqa: B018


def test_metadata_reaches_the_function_only_where_it_is_named():
    component = MdpComponent(
        distance, BOUND, {"gains": T([1.0, 10.0]), "threshold": 3, "weight": 2}
    )
    assert component.compute(world()).tolist() == [3 + 20 - 3]
    assert set(component.resolve_args(world())) == {"x", "y", "gains", "threshold"}
    assert (component.metadata.weight, component.metadata.threshold) == (2, 3)
    assert component.get_bindings_dict() == {"x": "current.dof_pos", "y": "goal.dof_pos"}
    anything = MdpComponent(lambda **given: given, {}, {"weight": 1, "other": 2})
    assert anything.compute(world()) == {"other": 2}


def test_constants_follow_the_inputs_device_also_after_pickling():
    component = MdpComponent(distance, BOUND, {"gains": T([1.0, 10.0])})
    assert component.compute(world("meta")).is_meta
    component = pickle.loads(pickle.dumps(component))
    assert component.compute(world()).tolist() == [23] and component.compute(world("meta")).is_meta


def test_a_component_goes_through_yaml():
    component = MdpComponent(distance, BOUND, {"gains": T([1, 10]), "min_value": -1}, compile=False)
    again = MdpComponent.from_dict(yaml.safe_load(yaml.safe_dump(component.to_dict())))
    assert again.to_dict() == component.to_dict() and not again.compile
    assert (
        again.compute(world()).tolist() == [23]
        and again.static_params["gains"].dtype == torch.int64
    )
    with pytest.raises(ComponentError, match="top of a module"):
        MdpComponent(lambda: 0, {}).to_dict()


@pytest.mark.parametrize(
    ("dynamic", "static", "words"),
    [
        (BOUND | {"gains": T([1.0])}, {}, r"dynamic_vars\['gains'\] is a Tensor"),
        (BOUND, {"gains": 1, "gian": 1}, "it has no parameter 'gian'"),
        (BOUND, {}, "'gains' is in neither"),
        (BOUND, {"gains": 1, "x": 1}, "'x' is in both"),
        (BOUND, {"gains": 1, "weight": "heavy"}, "weight: expected a finite number"),
        (BOUND, {"gains": 1, "multiplicative": 1}, "multiplicative: expected true or false"),
        (BOUND | {"gains": World.cost}, {}, "cannot read cost: World.cost is not set"),
    ],
)
def test_errors_name_the_component(dynamic, static, words):
    with pytest.raises(ComponentError, match=f"component distance: {words}"):
        MdpComponent(distance, dynamic, static).compute(world())


def terms(**metadata):
    return {name: MdpComponent(identity, {"x": "x"}, given) for name, given in metadata.items()}


def test_rewards_combine_by_the_rules_in_order():
    rules = terms(
        regions={"use_region_weights": True, "weight": 2, "max_value": 7},
        late={"zero_during_grace_period": True, "weight": -1, "min_value": -2.5, "max_value": -0.5},
        first={"multiplicative": True, "weight": 100, "max_value": 0},
        second={"multiplicative": True},
    )
    values = {
        "regions": T([[1.0, 5.0], [2.0, 2.0], [0.0, 4.0]]),
        "late": T([2.0, 2.0, 3.0]),
        "first": T([0.5, 2.0, 1.0]),
        "second": T([True, True, False]),
    }
    total, logged = combine_rewards(rules, values, T([5, 6, 7]), region_weights=T([1.0, 3.0]))
    assert logged["regions"].tolist() == [7, 4, 6] and logged["late"].tolist() == [-0.5, -2, -2.5]
    assert total.tolist() == [7 - 0.5 + 0.5, 4 - 2 + 2, 6 - 2.5 + 0] and list(logged) == list(rules)
    # With no multiplicative term there is no product, and so no 1 to add.
    total, _ = combine_rewards({"regions": rules["regions"]}, values, T([1, 1, 1]))
    assert total.tolist() == [6, 4, 4]
    quiet = terms(first={"multiplicative": True, "zero_during_grace_period": True})
    assert combine_rewards(quiet, values, T([1, 2, 3]), grace_steps=2)[0].tolist() == [0, 0, 1]
    with pytest.raises(ComponentError, match="reward late needs a weight"):
        combine_rewards(terms(late={}), values, T([1, 1, 1]))
    with pytest.raises(ComponentError, match=r"reward late has shape \[3, 1\], expected \[3\]"):
        combine_rewards(terms(late={"weight": 1}), {"late": torch.ones(3, 1)}, T([1, 1, 1]))


def test_terminations_are_ored_and_a_time_limit_only_truncates():
    values = {"a": T([True, False, False]), "b": T([True, True, False])}
    flags = combine_terminations(values, T([1, 8, 9]), max_episode_steps=9)
    assert [flag.tolist() for flag in flags] == [[True, True, False], [False, False, True]]
    with pytest.raises(ComponentError, match=r"termination a is torch\.float32"):
        combine_terminations({"a": torch.ones(3)}, T([1, 1, 1]))


def test_an_evaluation_fails_beyond_its_threshold_and_equality_passes():
    rules = terms(high={"threshold": 2}, low={"threshold": 2, "fail_above": False}, metric={})
    failed, each = combine_evaluations(
        rules, dict.fromkeys(rules, T([1.0, 2.0, 3.0])), T([1, 1, 1])
    )
    assert {name: flags.tolist() for name, flags in each.items()} == {
        "high": [False, False, True],
        "low": [True, False, False],
    }
    assert failed.tolist() == [True, False, True]


class Views:
    """Makes views of given costs, and counts how often the baseline is computed."""

    asked = 0

    def __call__(self, *cost, baseline=(0, 0)):
        def compute():
            self.asked += 1
            return T(baseline)

        return ObservationView(World(cost=T(cost)), {"baseline": MdpComponent(compute, {})})


@pytest.mark.parametrize(
    ("reward", "first", "second"),
    [
        (CostReduction("cost"), [4, -3], [2, 1]),
        (NormalizedCostReduction(World.cost), [0.4, -3], [0.2, 1]),
        (BaselineImprovement("cost", "baseline", floor=2), [4 / 6, -1.5], [2 / 6, 0.5]),
    ],
)
def test_cost_rewards(reward, first, second):
    views = Views()
    reward.reset(T([0, 1]), views(10, 0, baseline=(4, 5)), T([True, True]))
    view = views(6, 3)
    assert reward(view).tolist() == reward(view).tolist() == pytest.approx(first)
    assert reward(views(4, 2)).tolist() == pytest.approx(second)
    assert views.asked == isinstance(reward, BaselineImprovement)


def test_the_denominator_is_kept_until_that_environments_benchmark_changes():
    views, reward = Views(), BaselineImprovement("cost", "baseline")
    reward.reset(T([7, 8]), views(10, 20, baseline=(5, 10)), T([True, True]))
    reward.reset(T([7, 8]), views(12, 99), T([True, False]))
    assert reward(views(7, 15)).tolist() == [1, 0.5] and views.asked == 1
    reward.reset(T([7, 9]), views(99, 8, baseline=(0, 6)), T([False, True]))
    assert reward(views(2, 7)).tolist() == [1, 0.5] and views.asked == 2

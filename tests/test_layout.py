"""The package keeps its shape: small folders, no cycles, and a runtime that knows no algorithm."""

import collections
import re

import grimp

from slipring.algorithms import Algorithm
from slipring.configs.schema import ALGORITHMS, KEYS
from slipring.data.fields import FIELDS
from tests.runs import ROOT

SOURCES = {path: path.read_text() for path in (ROOT / "slipring").rglob("*.py")}


def test_no_folders_own_files_hold_more_than_a_seventh_of_the_package():
    lines = collections.Counter()
    for path, text in SOURCES.items():
        lines[path.parent.name] += len(text.splitlines())
    assert [name for name, count in lines.items() if count > lines.total() / 7] == []


def test_no_file_leads_back_to_itself_through_its_imports():
    graph = grimp.build_graph("slipring", cache_dir=None)
    cycles = [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ]
    assert cycles == []


def test_no_collector_ring_or_learner_names_what_belongs_to_one_algorithm():
    # The keys of a whole family are about replay or rollouts, which are the runtime's.
    families = [{"sac", "td3", "dqn"}, {"ppo", "appo"}]
    keys = {
        field.name
        for field in KEYS.values()
        if not any(set(field.metadata["only"]) >= family for family in families)
    }
    # Prioritised replay gives any algorithm its `weight`; `kwargs` is Python's word too.
    names = (keys | FIELDS.keys() | {*ALGORITHMS}) - {*Algorithm.fields, "weight", "kwargs"}
    pattern = re.compile(
        rf"[\"'.]({'|'.join(names)})\b(?!\()|\b(Sac|Td3|Dqn|Ppo|Appo|TwinCritic)\b"
    )
    found = {
        path.name: match[0]
        for path, text in SOURCES.items()
        if path.parent.name in ("collectors", "ipc", "learner") and (match := pattern.search(text))
    }
    assert found == {}


def test_only_one_module_uses_torchs_private_names():
    users = [
        path.name for path, text in SOURCES.items() if re.search(r"torch[\w.]*[.:]_[^_]", text)
    ]
    assert users == ["torch_internals.py"]

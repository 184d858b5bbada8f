import re

import yaml

from slipring.configs import Config
from slipring.configs.schema import KEYS
from tests.runs import ROOT


def test_the_docs_give_every_key_with_its_default():
    table = re.findall(
        r"^\| `(\w+\.\w+)` \| `(.*?)` \|", (ROOT / "docs/config.md").read_text(), re.M
    )
    defaults = {}
    for key, field in KEYS.items():
        value = field.metadata.get(
            "default", getattr(getattr(Config(), key.split(".")[0]), field.name)
        )
        defaults[key] = list(value) if isinstance(value, tuple) else value
    assert {key: yaml.safe_load(text) for key, text in table} == defaults

"""The adapters with no framework. scripts/test-frameworks tests them with theirs."""

import importlib
import sys
import tomllib
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("adapter", "framework", "extra"),
    [
        ("deepagents", "deepagents", "deepagents"),
        ("harbor", "harbor", "harbor"),
        ("inspect_ai", "inspect_ai", "inspect"),
        ("openai_agents", "agents", "openai-agents"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("smolagents", "smolagents", "smolagents"),
    ],
)
def test_a_missing_framework_is_one_line_that_names_the_extra(
    adapter, framework, extra, monkeypatch
):
    monkeypatch.setitem(sys.modules, framework, None)
    with pytest.raises(ImportError, match=rf"^.*pip install 'fumehood\[{extra}\]'$"):
        importlib.import_module(f"fumehood.integrations.{adapter}")
    assert extra in PROJECT["optional-dependencies"]

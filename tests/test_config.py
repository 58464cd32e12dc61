"""Configs: shipped ones, users' own, overrides and mistakes."""

from pathlib import Path

import pytest

from langflow_jax.config import Config, load_config, shipped_configs
from langflow_jax.errors import UserError
from langflow_jax.objectives import OBJECTIVES
from langflow_jax.schema import flatten


@pytest.mark.parametrize("name", shipped_configs())
def test_each_shipped_config_takes_each_objective(name):
    for objective in OBJECTIVES:
        config = load_config(f"{name}:{objective}")
        assert config.method.name == objective
        assert config == load_config(name, {"objective": objective})
        assert config == Config.from_dict(config.to_dict())


def test_the_published_configs_differ_only_in_the_method():
    langflow, mdlm = (load_config(f"owt:{name}").to_dict() for name in ("langflow", "mdlm"))
    assert {key for key in langflow if langflow[key] != mdlm[key]} == {"objective", "method"}


def test_overrides_are_parsed_by_the_keys_type():
    text = {"train.steps": "1e4", "model.remat": "True", "method.loc": "4.5", "data.path": "007"}
    config = load_config("owt", text)
    assert (config.train.steps, config.model.remat) == (10_000, True)
    assert (config.method.loc, config.data.path) == (4.5, "007")


@pytest.mark.parametrize(
    ("spec", "overrides", "cause"),
    [
        ("quickstrat", {}, "one of lm1b"),
        ("owt:mdml", {}, "Unknown objective 'mdml'"),
        ("owt", {"train.stepz": 1}, "Did you mean train.steps"),
        ("owt:mdlm", {"method.ramp_steps": 1}, "Unknown config key"),
        ("owt", {"train.steps": "1.5"}, "whole number"),
        ("owt", {"optimizer.rate": "nan"}, "finite"),
        ("owt", {"train.batch_size": 0}, "train.batch_size must be positive"),
        ("owt", {"model.heads": 7}, "multiple"),
        ("owt", {"model.width": 1_000_008}, "model.width is 1,000,008, over the limit"),
        ("owt", {"train.steps": "1e12"}, "over the limit"),
        ("owt", {"train.steps": "9" * 400}, "whole number"),
        ("owt:mdlm", {"objective": "ar"}, "given twice"),
        ("owt:mdlm", {"optimizer.schedule_rate": 1}, "schedule_rate has no effect"),
        ("owt", {"optimizer.schedule_rate": 1, "method.schedule": "fixed"}, "has no effect"),
        ("owt", {"method.loc": 1, "method.schedule": "uniform"}, "loc has no effect"),
        ("quickstart:duo", {"method.gamma_low": -5}, "without a curriculum"),
        ("owt", {"train.profile_steps": 2}, "profile_steps has no effect"),
    ],
)
def test_a_mistake_names_its_cause(spec, overrides, cause):
    with pytest.raises(UserError, match=cause):
        load_config(spec, overrides)


def test_a_users_file(tmp_path):
    path = tmp_path / "my config.py"
    source = "from langflow_jax.config import read_config\ndef get_config(objective='duo'):\n"
    source += "    config = read_config('quickstart', objective)\n"
    source += "    config.model.{} = 6\n    return config"
    path.write_text(source.format("blocks"))
    assert (load_config(str(path)).method.name, load_config(f"{path}:ar").model.blocks) == (
        "duo",
        6,
    )
    path.write_text(source.format("layers"))
    with pytest.raises(UserError, match="layers"):
        load_config(str(path))


def test_every_key_is_documented():
    page = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    for objective in [*OBJECTIVES, "langflow_distilled", "duo_distilled"]:
        keys = flatten(Config.from_dict({"objective": objective}).to_dict())
        assert [key for key in keys if f"`{key}`" not in page] == []

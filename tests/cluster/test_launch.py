"""The cluster files. `make test-cluster` launches one of them."""

import tomllib
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["cluster.yaml", "aws.yaml"])
def config(request):
    """As Ray completes it, with the provider's defaults."""
    return prepare_config(yaml.safe_load((ROOT / "launch" / request.param).read_text()))


def test_ray_accepts_the_file(config):
    validate_config(config)
    assert config["head_node_type"] in config["available_node_types"]


def test_nothing_is_opened_to_the_world(config):
    assert config["auth_mode"] == "token"
    assert "0.0.0.0" not in str(config)
    if config["provider"]["type"] == "aws":
        assert all("SecurityGroupIds" in kind["node_config"] for kind in config["available_node_types"].values())


def test_every_node_installs_the_checkout_and_no_nightly_ray(config):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    assert needed <= set(config["file_mounts"].values())
    for commands in (config["head_setup_commands"], config["worker_setup_commands"]):
        assert any("cd ~/.bigkge/source && python -m pip install" in command for command in commands)
        assert "ray-wheels" not in str(commands)

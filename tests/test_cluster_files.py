import shlex
import tomllib
from pathlib import Path

import boto3
import pytest
import yaml
from moto import mock_aws
from packaging.requirements import Requirement

from tests.processes import ROOT

FILES = ["cluster.yaml", "examples/clusters/ssh.yaml"]


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


@pytest.mark.parametrize("name", FILES)
def test_passes_rays_schema_and_is_closed_to_the_outside(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load(name))
    validate_config(config)
    start = " ".join(config["head_start_ray_commands"])
    assert "--dashboard-host=127.0.0.1" in start
    assert "--disable-usage-stats" in start
    assert config["auth_mode"] == "token"
    assert "RAY_DDP_STORAGE" in config["head_setup_commands"][0]


@pytest.mark.parametrize("name", FILES)
def test_installs_what_pyproject_asks_for(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["tested"]
    (install,) = (line for line in load(name)["setup_commands"] if "pip install --quiet" in line)
    installed = set(shlex.split(install))
    for requirement in {Requirement(line).name: line for line in wanted}.values():
        assert (requirement if "==" in requirement else Requirement(requirement).name) in installed


def test_aws_bootstrap_and_node_creation_under_moto(monkeypatch):
    from ray.autoscaler._private.aws import config as aws
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
    from ray.autoscaler._private.util import prepare_config

    monkeypatch.setattr(aws.time, "sleep", lambda seconds: None)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    config = prepare_config(load("cluster.yaml"))
    with mock_aws():
        iam = boto3.client("iam")
        iam.create_role(RoleName="ray-ddp-node", AssumeRolePolicyDocument="{}")
        policy = (ROOT / "examples/clusters/aws-policy.json").read_text()
        iam.put_role_policy(RoleName="ray-ddp-node", PolicyName="ray-ddp", PolicyDocument=policy)
        iam.create_instance_profile(InstanceProfileName="ray-ddp-node")
        iam.add_role_to_instance_profile(
            InstanceProfileName="ray-ddp-node", RoleName="ray-ddp-node"
        )
        config = aws.bootstrap_aws(AWSNodeProvider.fillout_available_node_types_resources(config))
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        ec2 = boto3.client("ec2", config["provider"]["region"])
        image = ec2.describe_images()["Images"][0]["ImageId"]  # moto does not resolve SSM names
        for kind, node_type in config["available_node_types"].items():
            provider.create_node(node_type["node_config"] | {"ImageId": image}, {"kind": kind}, 1)
        nodes = [each["Instances"][0] for each in ec2.describe_instances()["Reservations"]]
        assert sorted(node["InstanceType"] for node in nodes) == ["g5.xlarge", "m6i.xlarge"]
        assert all(node["IamInstanceProfile"]["Arn"].endswith("/ray-ddp-node") for node in nodes)
        provider.terminate_nodes([node["InstanceId"] for node in nodes])
        states = [
            r["Instances"][0]["State"]["Name"] for r in ec2.describe_instances()["Reservations"]
        ]
    assert states == ["terminated"] * 2
    assert config["available_node_types"]["gpu_worker"]["min_workers"] == 0

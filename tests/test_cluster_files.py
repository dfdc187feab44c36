import fnmatch
import json
import os
import re
import shlex
import tomllib
from pathlib import Path

import boto3
import pytest
import yaml
from jsonschema import Draft4Validator
from moto import mock_aws
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ray_ddp.cli.flags import Parser
from ray_ddp.config import Config
from tests.processes import ROOT

FILES = ["cluster.yaml", "examples/clusters/ssh.yaml"]
RAYJOB, POLICY = "examples/clusters/rayjob.yaml", "examples/clusters/aws-policy.json"


def load(name):
    """Returns the file's last document."""
    return list(yaml.safe_load_all((ROOT / name).read_text()))[-1]


def listed(suffix):
    lines = (ROOT / f"examples/clusters/node/requirements.{suffix}").read_text().splitlines()
    return [entry for line in lines if (entry := line.partition("#")[0].strip())]


def variables(group):
    return {e["name"]: e["value"] for e in group["template"]["spec"]["containers"][0]["env"]}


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
def test_runs_the_installer_that_it_copies(name):
    config = load(name)
    script = Path(config["setup_commands"][-1].removeprefix("bash "))
    assert (ROOT / config["file_mounts"][str(script.parent)] / script.name).is_file()


def test_the_pins_are_exact_and_what_pyproject_asks_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(re.fullmatch(r"([\w-]+)==([\w.]+)", line).groups() for line in listed("txt"))
    wanted = project["dependencies"] + project["optional-dependencies"]["tested"] + listed("in")
    for requirement in map(Requirement, wanted):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
    assert load(RAYJOB)["spec"]["rayClusterSpec"]["rayVersion"] == pins["ray"]


def test_the_rayjobs_command_fits_its_pods_and_writes_to_the_shared_volume():
    job = load(RAYJOB)["spec"]
    parser = Parser("train", None)
    parser.add_settings()
    config = Config.from_settings(parser.parse_settings(shlex.split(job["entrypoint"])[3:]))
    cluster = job["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert config.name and config.use_gpu
    assert config.workers[1] == workers["replicas"] * limits["nvidia.com/gpu"]
    assert config.cpus_per_worker * limits["nvidia.com/gpu"] <= limits["cpu"]
    storage = Path(variables(head)["RAY_DDP_STORAGE"])
    for group in (head, workers):
        pod = group["template"]["spec"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        at = {m["mountPath"]: volumes[m["name"]] for m in pod["containers"][0]["volumeMounts"]}
        assert "persistentVolumeClaim" in at[str(storage.parent)]
        assert at["/dev/shm"]["emptyDir"]["medium"] == "Memory"
        drain = float(variables(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert drain < pod["terminationGracePeriodSeconds"]


def test_the_network_policy_admits_the_jobs_pods_and_others_only_to_the_job_server():
    policy, job = yaml.safe_load_all((ROOT / RAYJOB).read_text())
    assert policy["kind"] == "NetworkPolicy" and policy["spec"]["policyTypes"] == ["Ingress"]
    own, cluster = policy["spec"]["podSelector"], job["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["metadata"]["labels"] == own["matchLabels"]
    among_themselves, others = policy["spec"]["ingress"]
    assert among_themselves == {"from": [{"podSelector": own}]}
    assert [each["port"] for each in others["ports"]] == [8265]
    submitter, operator = (each["podSelector"]["matchLabels"] for each in others["from"])
    assert submitter == {"batch.kubernetes.io/job-name": job["metadata"]["name"]} and operator


def role_allows(action, resource, **context):
    """Evaluates the policy as IAM does, as far as it goes: no Deny, and only StringEquals."""

    def matches(name, patterns):
        listed = [patterns] if isinstance(patterns, str) else patterns
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in listed)

    return any(
        matches(action, each["Action"])
        and matches(resource, each["Resource"])
        and each.get("Condition", {"StringEquals": {}})["StringEquals"].items() <= context.items()
        for each in json.loads((ROOT / POLICY).read_text())["Statement"]
    )


def test_the_role_has_only_the_clusters_own_instances_and_cannot_change_the_data():
    own, instance = load("cluster.yaml")["cluster_name"], "arn:aws:ec2:us-west-2:1:instance/i-1"
    for action, key in [
        ("ec2:RunInstances", "aws:RequestTag/ray-cluster-name"),
        ("ec2:CreateTags", "aws:ResourceTag/ray-cluster-name"),
        ("ec2:TerminateInstances", "aws:ResourceTag/ray-cluster-name"),
    ]:
        assert role_allows(action, instance, **{key: own})
        assert not role_allows(action, instance, **{key: "another"})
        assert not role_allows(action, instance)
    assert not role_allows("ec2:CreateTags", instance, **{"aws:RequestTag/ray-cluster-name": own})
    assert role_allows("ec2:CreateTags", instance, **{"ec2:CreateAction": "RunInstances"})
    shard = "arn:aws:s3:::YOUR-DATA-BUCKET/train-0.tar"
    assert role_allows("s3:GetObject", shard) and not role_allows("s3:PutObject", shard)


def closed(schema):
    """The schema, refusing the fields that Kubernetes would drop without a word."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    return schema


@pytest.mark.skipif("RAYJOB_SCHEMA" not in os.environ, reason="needs KubeRay's schema")
def test_the_rayjob_passes_kuberays_schema():
    """RAYJOB_SCHEMA is a JSON file with the openAPIV3Schema of the RayJob CRD's version v1."""
    validator = Draft4Validator(closed(json.loads(Path(os.environ["RAYJOB_SCHEMA"]).read_text())))
    job = load(RAYJOB)
    validator.validate(job)
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["envs"] = []
    assert not validator.is_valid(job)


def test_aws_bootstrap_and_node_creation_under_moto(monkeypatch):
    from ray.autoscaler._private.aws import config as aws
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
    from ray.autoscaler._private.util import prepare_config

    from ray_ddp.launch.ray import cluster

    monkeypatch.setattr(aws.time, "sleep", lambda seconds: None)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    with mock_aws():
        ec2 = boto3.client("ec2", load("cluster.yaml")["provider"]["region"])
        group = ec2.create_security_group(GroupName="ray-ddp", Description="nodes")["GroupId"]
        edited = (ROOT / "cluster.yaml").read_text().replace("YOUR-SECURITY-GROUP", group)
        config = prepare_config(yaml.safe_load(edited))
        iam = boto3.client("iam")
        iam.create_role(RoleName="ray-ddp-node", AssumeRolePolicyDocument="{}")
        policy = (ROOT / POLICY).read_text()
        iam.put_role_policy(RoleName="ray-ddp-node", PolicyName="ray-ddp", PolicyDocument=policy)
        iam.create_instance_profile(InstanceProfileName="ray-ddp-node")
        iam.add_role_to_instance_profile(
            InstanceProfileName="ray-ddp-node", RoleName="ray-ddp-node"
        )
        config = aws.bootstrap_aws(AWSNodeProvider.fillout_available_node_types_resources(config))
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        image = ec2.describe_images()["Images"][0]["ImageId"]  # moto does not resolve SSM names
        kinds = config["available_node_types"]
        for kind, node_type in kinds.items():
            provider.create_node(node_type["node_config"] | {"ImageId": image}, {"kind": kind}, 1)
        nodes = [each["Instances"][0] for each in ec2.describe_instances()["Reservations"]]
        assert sorted(node["InstanceType"] for node in nodes) == ["g5.xlarge", "m6i.xlarge"]
        assert all(node["IamInstanceProfile"]["Arn"].endswith("/ray-ddp-node") for node in nodes)
        for node in nodes:
            assert {"Key": "ray-cluster-name", "Value": config["cluster_name"]} in node["Tags"]
            assert [each["GroupId"] for each in node["SecurityGroups"]] == [group]
        (untouched,) = ec2.describe_security_groups(GroupIds=[group])["SecurityGroups"]
        assert untouched["IpPermissions"] == []
        zone = config["provider"]["availability_zone"]
        subnets = [each["node_config"]["SubnetIds"] for each in kinds.values()]
        assert [len(offered) for offered in subnets] == [1, 1]
        assert {node["Placement"]["AvailabilityZone"] for node in nodes} == {zone}
        provider.terminate_nodes([node["InstanceId"] for node in nodes])
        states = [
            r["Instances"][0]["State"]["Name"] for r in ec2.describe_instances()["Reservations"]
        ]
    assert states == ["terminated"] * 2
    assert kinds["gpu_worker"]["min_workers"] == 0
    assert kinds["head"]["resources"]["CPU"] == 0

    # What `ray up` leaves on the head tells a job what the workers will be.
    Path("ray_bootstrap_config.yaml").write_text(json.dumps(config))
    monkeypatch.setattr(cluster._compat, "is_driver", lambda: True)
    monkeypatch.setattr(cluster, "free_resources", lambda: [{}])
    assert cluster.even_share(Config.from_settings({"num_workers": 4, "use_gpu": True})) == 4

"""The shipped RayJob on test hosts, one a pod, doing by hand what KubeRay and the kubelet would."""

import re
import shlex
import shutil
import sys

import yaml

from tests.hosts import HOME
from tests.processes import ROOT, wait_for

_, JOB = yaml.safe_load_all((ROOT / "examples/clusters/rayjob.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]
HEAD, (WORKERS,) = CLUSTER["headGroupSpec"], CLUSTER["workerGroupSpecs"]
DOCKERFILE = (ROOT / "examples/clusters/Dockerfile").read_text().replace("\\\n", "")
INJECTED = {
    "KUBERNETES_SERVICE_HOST": "127.0.0.1",
    "RAY_AUTH_MODE": CLUSTER["authOptions"]["mode"],
    "RAY_AUTH_TOKEN": "token-of-the-test-pods",
}


def instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.M)


class Container:
    """A host with the image's files and environment. The tests' own Python is the image's."""

    def __init__(self, lab, name):
        self.host = host = lab.add(name, has_checkout=False)
        (host.disk / "hosts").write_text(f"127.0.0.1 localhost\n{host.address} {name}\n")
        (host.home / "ray_ddp_env").symlink_to(sys.prefix)
        for line in instructions("COPY"):
            *_, source, target = line.split()
            shutil.copytree(ROOT / source, host.home / target)
        (home,), (variables,) = instructions("WORKDIR"), instructions("ENV")
        self._export = f"export {variables.replace(home, HOME)}"
        self.variables = dict(INJECTED)

    def start(self, command, log):
        """Returns the process, whose own number on the host is in the file LOG.pid."""
        script = f"{self._export}; echo $$ >{log}.pid; exec {shlex.join(command)}"
        return self.host.start(script, self.host.home / log, **self.variables)


class RayPod(Container):
    """The head, or with `head` a worker without its GPU. `volume` is the claim's folder."""

    def __init__(self, lab, name, volume, head=None):
        super().__init__(lab, name)
        group = WORKERS if head else HEAD
        self.spec = group["template"]["spec"]
        (self.container,) = self.spec["containers"]
        mounts = {each["name"]: each["mountPath"] for each in self.container["volumeMounts"]}
        for variable in self.container["env"]:
            value = variable["value"].replace(mounts["shared"], str(volume))
            self.variables[variable["name"]] = value
        gcs = f"{head.host.address if head else '127.0.0.1'}:6379"
        self.variables["RAY_ADDRESS"] = gcs
        parameters = {
            "num-cpus": self.container["resources"]["limits"]["cpu"],
            "node-ip-address": self.host.address,  # a real pod finds it by its default route
            **({"address": gcs} if head else {"dashboard-host": "0.0.0.0"}),
            **group["rayStartParams"],
        }
        flags = " ".join(f"--{name}={value}" for name, value in parameters.items())
        start = f"ulimit -n 65536; ray start {'' if head else '--head'} --block {flags}"
        self._ray = self.start(["bash", "-c", start], "ray")

    def wait_until_ready(self):
        log = self.host.home / "ray"
        wait_for(lambda: "block forever" in log.read_text() or self._ray.poll() is not None)
        assert self._ray.poll() is None, log.read_text()

    def evict(self):
        """Runs the hook, sends SIGTERM, and fails if the pod needs all of its grace period."""
        grace = self.spec["terminationGracePeriodSeconds"]
        if lifecycle := self.container.get("lifecycle"):
            assert self.start(lifecycle["preStop"]["exec"]["command"], "hook").wait(grace) == 0
        self.host.run("kill -TERM $(cat ray.pid)")
        self._ray.wait(grace)
        self.host.crash()


class Submitter(Container):
    """Submits the entry point unless the cluster has the job already, and follows its log."""

    def __init__(self, lab, name, head, entrypoint):
        super().__init__(lab, name)
        self._at = at = f"--address http://{head.host.address}:8265"
        script = (
            f"ray job status {at} job >/dev/null 2>&1 || "
            f"ray job submit {at} --no-wait --submission-id job -- {entrypoint}; "
            f"ray job logs {at} --follow job"
        )
        self.process = self.start(["bash", "-c", script], "log")

    @property
    def output(self):
        return (self.host.home / "log").read_text()

    def until(self, pattern):
        def found():
            return re.search(pattern, self.output, re.S)

        wait_for(lambda: found() or self.process.poll() is not None)
        assert found(), self.output
        return found()

    def job_status(self):
        self.start(["bash", "-c", f"ray job status {self._at} job"], "status").wait(60)
        return (self.host.home / "status").read_text()

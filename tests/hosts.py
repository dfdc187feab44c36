"""Test hosts on one machine: each has its own network, mount, PID and hostname namespaces.

They share a bridge in a namespace of its own and have no default route, so nothing can leave.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.offline import NEVER_CALL_OUT
from tests.processes import ROOT, wait_for

HOME = "/run/home"
SEARCH_PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"

# The first process of a host. Private /tmp would hide a checkout or a Python that lives there.
BOOT = """
set -e
exec 3<{root} 4<{prefix} 5<{base_prefix}
for folder in /run /tmp /dev/shm; do mount -t tmpfs tmpfs $folder; done
mkdir -p /run/sshd {home}
restore() {{
  [ -e "$2" ] || {{ mkdir -p "$2"; mount --no-canonicalize --bind /proc/self/fd/$1 "$2"; }}
}}
restore 3 {root}; restore 4 {prefix}; restore 5 {base_prefix}
mount --bind {disk}/home {home}
mount --bind {disk}/hosts /etc/hosts
mount --bind {disk}/passwd /etc/passwd
{hide}
hostname {name}
ip link set lo up
touch {disk}/booted
while :; do sleep 3600 & wait; done
"""


def sh(*command):
    subprocess.run([str(word) for word in command], check=True)


class Host:
    def __init__(self, lab, name, number, core=None, has_checkout=True):
        self.lab, self.name, self.number = lab, name, number
        self.core, self.has_checkout = core, has_checkout
        self.address, self.disk = f"10.77.0.{number}", lab.folder / name
        self.home = self.disk / "home"
        self.home.mkdir(parents=True, mode=0o700)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (self.home / ".profile").write_text(". ~/.bashrc\n")
        (self.home / ".bashrc").touch()
        # As on Debian, the host's own name is a loopback address.
        (self.disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        (self.disk / "passwd").write_text(
            f"root:x:0:0::{HOME}:/bin/bash\nsshd:x:100:65534::/run/sshd:/usr/sbin/nologin\n"
        )
        self.boot()

    def boot(self):
        (self.disk / "booted").unlink(missing_ok=True)
        paths = {"root": ROOT, "prefix": sys.prefix, "base_prefix": sys.base_prefix}
        quoted = {key: shlex.quote(str(path)) for key, path in paths.items()}
        hide = "" if self.has_checkout else f"mount -t tmpfs tmpfs {quoted['root']}/ray_ddp"
        script = BOOT.format(disk=self.disk, home=HOME, name=self.name, hide=hide, **quoted)
        namespaces = ["--net", "--mount", "--pid", "--uts", "--mount-proc", "--kill-child"]
        self._unshare = subprocess.Popen(["unshare", *namespaces, "bash", "-c", script], cwd="/")
        wait_for((self.disk / "booted").exists, 30)
        (first,) = psutil.Process(self._unshare.pid).children()
        self.pid = first.pid
        self.lab.ip(
            "link", "add", self.name, "type", "veth", "peer", "name", "eth0",
            "address", f"02:00:00:00:00:{self.number:02x}", "netns", self.pid,
        )  # fmt: skip
        self.lab.ip("link", "set", self.name, "master", "switch", "up")
        self.run(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")

    def start(self, script, log=None, **variables):
        """A shell command in the host's home folder. With `log`, its output goes to that file."""
        pinned = [] if self.core is None else ["taskset", "-c", str(self.core)]
        enter = ["nsenter", "-t", str(self.pid), "--net", "--mount", "--pid", "--uts"]
        environment = {"HOME": HOME, "USER": "root", "PATH": SEARCH_PATH, "LANG": "C.UTF-8"}
        environment |= self.lab.variables | {name: str(value) for name, value in variables.items()}
        with open(log, "w") if log else contextlib.nullcontext(subprocess.PIPE) as output:
            return subprocess.Popen(
                [*pinned, *enter, "bash", "-c", f"cd && {script}"],
                env=environment, stdin=subprocess.DEVNULL, stdout=output,
                stderr=subprocess.STDOUT, text=True,
            )  # fmt: skip

    def run(self, script, expected=0, **variables):
        # To a file: a pipe would be held open by whatever the command leaves running.
        with tempfile.NamedTemporaryFile("r") as log:
            code = self.start(script, log.name, **variables).wait(600)
            output = log.read()
        assert expected in (code, None), f"exit {code} from {script}:\n{output}"
        return output

    def start_sshd(self):
        options = {
            "HostKey": self.lab.key,
            "AuthorizedKeysFile": f"{self.lab.key}.pub",
            "PermitRootLogin": "yes",
            "UsePAM": "no",
            "StrictModes": "no",
            "SetEnv": " ".join(f"{name}={value}" for name, value in self.lab.variables.items()),
        }
        flags = shlex.join(f"-o{name}={value}" for name, value in options.items())
        self.run(f"$(command -v sshd) -f /dev/null {flags}")

    def crash(self):
        if self._unshare.returncode is not None:
            return
        with contextlib.suppress(subprocess.CalledProcessError):
            self.lab.ip("link", "delete", self.name)
        self._unshare.kill()  # which ends the first process, and with it the PID namespace
        self._unshare.wait()

    def stall(self, seconds):
        """No process gets any time, as on a host that swaps. Its kernel still answers."""
        processes = psutil.Process(self.pid).children(recursive=True)
        for action, pause in ((psutil.Process.suspend, seconds), (psutil.Process.resume, 0)):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)
            time.sleep(pause)

    def set_link(self, state):
        self.lab.ip("link", "set", self.name, state)

    def limit_rate(self, rate):
        self.run(f"tc qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 50ms")


class Lab:
    def __init__(self, **variables):
        """Every command on a host gets the variables, also one that comes over SSH."""
        self.variables = NEVER_CALL_OUT | variables
        if os.geteuid() != 0:
            raise SystemExit("Test hosts need root, to make namespaces. Run this with sudo.")
        self.folder = Path(tempfile.mkdtemp(prefix="ray_ddp-hosts-", dir="/var/tmp"))
        self.key, self.hosts = self.folder / "key", []
        sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key)
        self._switch = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._switch.stdout.readline()  # only now is it in its own namespace
        self.ip("link", "add", "switch", "up", "type", "bridge")

    def ip(self, *arguments):
        sh("nsenter", "-t", self._switch.pid, "--net", "ip", *arguments)

    def add(self, name, **more):
        self.hosts.append(Host(self, name, len(self.hosts) + 1, **more))
        return self.hosts[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            host.crash()
        self._switch.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

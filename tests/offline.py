"""Keeps tests and benchmarks off the network, whatever the code under test does."""

import os
import sys
from pathlib import Path

CLOSED_PORT = "http://127.0.0.1:9"
PROXIES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
USERS_OWN = ("AWS_", "RAY_", "XDG_", "MLFLOW_", "DATABRICKS_", "WANDB_")
NEVER_CALL_OUT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": CLOSED_PORT,
    "AWS_EC2_METADATA_DISABLED": "true",
    "RES_OPTIONS": "attempts:0",  # torch's TCPStore asks the name server about every client
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "WANDB_ERROR_REPORTING": "false",  # and its telemetry
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": CLOSED_PORT,
}


def go_offline(home):
    """Call before Ray is imported. Child processes inherit all of it."""
    home = Path(home)
    # While this file exists, a Ray head does not ask the cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in list(os.environ):
        if name.startswith(USERS_OWN) or name in ("RANK", "WORLD_SIZE"):
            del os.environ[name]
    os.environ.update(
        NEVER_CALL_OUT,
        HOME=str(home),
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # loopback only, and no lookup of a public route
        RAY_TMPDIR=str(home),  # neither finds nor leaves a note of a running cluster
        GLOO_SOCKET_IFNAME="lo",
        no_proxy="127.0.0.1,localhost",
        NO_PROXY="127.0.0.1,localhost",
        **dict.fromkeys(PROXIES, CLOSED_PORT),
    )

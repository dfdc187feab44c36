"""Search settings and options with Ray Tune. The same command and --name resume the sweep."""

import argparse

from ray_ddp.cli.flags import OPTIONS_HELP, Parser
from ray_ddp.cli.main import run
from ray_ddp.config import Config, flag
from ray_ddp.sweeps.settings import SWEEP, SWEEP_SETTINGS, SweepSettings
from ray_ddp.utils.imports import collector_paused

USAGE = "%(prog)s --search NAME=VALUES ... [flags] [-- the arguments of --script]"
SEARCH_HELP = """\
a setting, an option of the recipe or an argument of the script, with a list (lr=1e-2,1e-3) or a
range (lr=1e-4:1e-1). Several may follow, and the flag may be repeated"""


def parser_for_sweep() -> Parser:
    parser = Parser("sweep", __doc__, usage=USAGE, epilog=OPTIONS_HELP)
    parser.group(SWEEP).add_argument(
        flag("search"), metavar="NAME=VALUES", nargs="+", action="extend",
        default=argparse.SUPPRESS, help=SEARCH_HELP,
    )  # fmt: skip
    parser.add_fields(SWEEP_SETTINGS.values())
    parser.add_settings()
    return parser


def main(arguments: list[str]) -> None:
    settings, own = parser_for_sweep().parse_with_script(arguments)
    SweepSettings.taken_from(rest := dict(settings))  # for its errors, before the slow imports
    config = Config.from_settings(rest)
    with collector_paused(for_good=True):
        from ray_ddp.script.spec import Script
        from ray_ddp.sweeps.driver import launch_sweep

    script = Script.at(config.script, own) if config.script else None
    launch_sweep(settings, script, ["python", "-m", "ray_ddp.sweep", *arguments])


if __name__ == "__main__":
    run(main)

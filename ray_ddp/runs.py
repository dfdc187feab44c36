"""List the runs in a storage folder: status, best score, and the settings that differ."""

import sys

from ray_ddp.cli.flags import Parser
from ray_ddp.cli.main import run
from ray_ddp.config import storage_or_default


def build_parser() -> Parser:
    parser = Parser("runs", __doc__)
    parser.group("the runs").add_argument(
        "storage", metavar="STORAGE", nargs="?",
        help="a folder or s3:// address (default: $RAY_DDP_STORAGE or runs)",
    )  # fmt: skip
    return parser


def main(arguments: list[str]) -> None:
    storage = storage_or_default(build_parser().parse_args(arguments).storage)

    from ray_ddp.report.listing import list_runs
    from ray_ddp.report.runs_table import table_lines
    from ray_ddp.utils.wording import escaped

    runs = list_runs(storage)
    print("\n".join(table_lines(runs)))
    for each in runs:
        if each.problem:
            print(escaped(f"Note: {each.problem}"), file=sys.stderr)


if __name__ == "__main__":
    run(main)

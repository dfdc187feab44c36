"""Predict with a run: for images, shards, prompts or the recipe's data. Prints a CSV."""

import contextlib
import sys

from ray_ddp.cli.flags import Parser
from ray_ddp.cli.main import run
from ray_ddp.config import parse_value
from ray_ddp.errors import InputError
from ray_ddp.utils.parsers import whole
from ray_ddp.utils.wording import for_terminal, list_reasons


def build_parser() -> Parser:
    parser = Parser("predict", __doc__)
    parser.add_saved_run()
    samples = parser.add_argument_group("what to predict")
    samples.add_argument(
        "files", metavar="FILE", nargs="*",
        help="images, folders or tables of them, an .npz, shards, or prompts; no labels are needed",
    )  # fmt: skip
    samples.add_argument("--data", metavar="PATH", help="what the recipe's data() makes of this")
    samples.add_argument(
        "--split",
        choices=("val", "test", "train", "all"),
        help="of --data or the run's own (default: val, or all of a --data that has none)",
    )
    parser.add_image_flags("exit 0 even if some images cannot be read")
    parser.add_argument_group("language models").add_argument(
        "--max-new-tokens", metavar="N", default=256, help="of an answer (default: 256)"
    )
    parser.add_workers()
    output = parser.add_output(
        "a folder for numbered parts, or one file such as labels.csv; on a disk or s3://", "PATH"
    )
    output.add_argument(
        "--format", choices=("csv", "parquet", "jsonl"), help="default: by the name, else csv"
    )
    output.add_argument(
        "--key", metavar="COLUMN", action="append", default=[],
        help="a column of the data to copy; may be repeated (default: any id, key or __key__)",
    )  # fmt: skip
    output.add_argument("--scores", action="store_true", help="add a classifier's raw scores")
    return parser


def main(arguments: list[str]) -> None:
    given = build_parser().parse_intermixed_args(arguments)
    most = parse_value("max_new_tokens", whole(1), given.max_new_tokens)
    if not (given.files or given.data or given.split):
        raise InputError("name the files to predict, or give --data or --split. See --help.")
    if given.files and given.split:
        raise InputError("--split picks a part of --data, and files are taken whole. Drop it.")

    from ray_ddp.inference.destinations import destination
    from ray_ddp.inference.prediction import Prediction
    from ray_ddp.inference.saved import open_saved_run
    from ray_ddp.inference.splits import Choice
    from ray_ddp.inference.workers import WorkerSettings, session

    choice = Choice(given.data, given.split, given.skip_bad_images, given.weights)
    found, rows_to = Prediction(given.files, choice, given.key, given.scores, most), sys.stdout
    with (
        contextlib.redirect_stdout(sys.stderr),  # notes and the recipe's prints are no rows
        session(WorkerSettings(given.num_workers, given.use_gpu, given.address)) as opened,
    ):
        saved = open_saved_run(given.run, given.weights, given.recipe, given.trust_code)
        saved = saved.with_pixel_range(given.pixel_range)
        if given.batch_size:
            saved.settings["micro_batch_size"] = given.batch_size
        patience = saved.settings["storage_timeout"]
        with destination(given.output, given.format, saved.folder, rows_to, patience) as output:
            with contextlib.closing(found.tables(opened, saved, output.is_keyed)) as tables:
                output.write(tables)
            if given.skip_bad_images or not found.unreadable:
                output.mark_whole()
    if given.output:
        print(for_terminal(f"Wrote {found.rows:,} predictions to {output}"))
    if bad := found.unreadable:
        message = (
            f"{len(bad):,} of {found.rows + len(bad):,} files cannot be read and were left out:"
            f"{list_reasons(bad)}"
        )
        if not given.skip_bad_images:
            raise InputError(message)
        print(f"Note: {message}", file=sys.stderr)


if __name__ == "__main__":
    run(main)

"""Classify files with a run. Prints a CSV of path, label and confidence."""

import csv
import io
import sys
from pathlib import Path

from ray_ddp.cli.flags import Parser
from ray_ddp.cli.main import run
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped, for_terminal, list_reasons, printable


def main(arguments: list[str]) -> None:
    parser = Parser("predict", __doc__)
    parser.add_saved_run()
    parser.add_argument_group("what to classify").add_argument(
        "files", metavar="FILE", nargs="+", help="files, or folders of images"
    )
    parser.add_image_flags("exit 0 even if some images cannot be read")
    parser.add_use_gpu()
    parser.add_output("write the CSV here, in a form that Excel opens (default: print it)")
    given = parser.parse_intermixed_args(arguments)

    from ray_ddp.inference.output import choose_device, write_output
    from ray_ddp.inference.prediction import as_text_cell, list_files, predict
    from ray_ddp.inference.saved import open_saved_run

    device, files = choose_device(given.use_gpu), list_files(given.files)
    saved = open_saved_run(given.run, given.weights, given.recipe, given.trust_code)
    saved = saved.with_pixel_range(given.pixel_range)
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\r\n" if given.output else "\n")
    writer.writerow(["path", "label", "confidence"])
    unreadable: dict[Path, str] = {}
    shown = printable if given.output else escaped  # a terminal would obey escape codes
    for path, label, confidence in predict(saved, files, device, unreadable):
        writer.writerow(
            [as_text_cell(shown(path)), as_text_cell(shown(label)), f"{confidence:.4f}"]
        )
    if given.output:
        content = table.getvalue().encode("utf-8-sig")
        where = write_output(given.output, saved.folder, "predictions.csv", content)
        print(for_terminal(f"Wrote {len(files) - len(unreadable):,} predictions to {where}"))
    else:
        print(table.getvalue(), end="")
    if unreadable:
        message = (
            f"{len(unreadable):,} of {len(files):,} files cannot be read and were left out:"
            f"{list_reasons(unreadable)}"
        )
        if not given.skip_bad_images:
            raise InputError(message)
        print(f"Note: {message}", file=sys.stderr)


if __name__ == "__main__":
    run(main)

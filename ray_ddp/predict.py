"""Classify files with a run, or have a language model answer files of prompts. Prints a CSV."""

import argparse
import csv
import io
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ray_ddp.cli.flags import Parser
from ray_ddp.cli.main import run
from ray_ddp.config import parse_value
from ray_ddp.errors import InputError
from ray_ddp.utils.parsers import whole
from ray_ddp.utils.wording import escaped, for_terminal, list_reasons, printable

if TYPE_CHECKING:
    import torch

    from ray_ddp.inference.saved import SavedRun


def main(arguments: list[str]) -> None:
    parser = Parser("predict", __doc__)
    parser.add_saved_run()
    parser.add_argument_group("what to classify or answer").add_argument(
        "files", metavar="FILE", nargs="+", help="files, folders of images, or files of prompts"
    )
    parser.add_image_flags("exit 0 even if some images cannot be read")
    parser.add_argument_group("language models").add_argument(
        "--max-new-tokens", metavar="N", default=256, help="of an answer (default: 256)"
    )
    parser.add_use_gpu()
    parser.add_output("write the CSV here, in a form that Excel opens; answers also as a .jsonl")
    given = parser.parse_intermixed_args(arguments)
    given.max_new_tokens = parse_value("max_new_tokens", whole(1), given.max_new_tokens)

    from ray_ddp.inference.output import choose_device
    from ray_ddp.inference.saved import open_saved_run
    from ray_ddp.integrations.causal.tokens import causal_model

    device = choose_device(given.use_gpu)
    saved = open_saved_run(given.run, given.weights, given.recipe, given.trust_code)
    answers = causal_model(saved.model) is not None and not saved.recipe.read_file
    (_answer if answers else _classify)(saved, given, device)


def _classify(saved: "SavedRun", given: argparse.Namespace, device: "torch.device") -> None:
    from ray_ddp.inference.prediction import as_text_cell, list_files, predict

    saved, files = saved.with_pixel_range(given.pixel_range), list_files(given.files)
    unreadable: dict[Path, str] = {}
    shown = printable if given.output else escaped  # a terminal would obey escape codes
    rows = [
        [as_text_cell(shown(path)), as_text_cell(shown(label)), f"{confidence:.4f}"]
        for path, label, confidence in predict(saved, files, device, unreadable)
    ]
    _put_table(saved, given.output, ["path", "label", "confidence"], rows)
    if unreadable:
        message = (
            f"{len(unreadable):,} of {len(files):,} files cannot be read and were left out:"
            f"{list_reasons(unreadable)}"
        )
        if not given.skip_bad_images:
            raise InputError(message)
        print(f"Note: {message}", file=sys.stderr)


def _answer(saved: "SavedRun", given: argparse.Namespace, device: "torch.device") -> None:
    from ray_ddp.inference.answering import answer_files
    from ray_ddp.inference.prediction import as_text_cell

    pairs = answer_files(saved, given.files, device, given.max_new_tokens, bool(given.output))
    if (given.output or "").partition("?")[0].lower().endswith(".jsonl"):
        lines = (json.dumps({"prompt": prompt, "answer": text}) + "\n" for prompt, text in pairs)
        _write(saved, given.output, "".join(lines).encode(), len(pairs))
        return
    shown = printable if given.output else escaped
    rows = [[as_text_cell(shown(cell)) for cell in pair] for pair in pairs]
    _put_table(saved, given.output, ["prompt", "answer"], rows)


def _put_table(
    saved: "SavedRun", output: str | None, header: list[str], rows: Sequence[Iterable[str]]
) -> None:
    table = io.StringIO()
    csv.writer(table, lineterminator="\r\n" if output else "\n").writerows([header, *rows])
    if output:
        _write(saved, output, table.getvalue().encode("utf-8-sig"), len(rows))
    else:
        print(table.getvalue(), end="")


def _write(saved: "SavedRun", output: str, content: bytes, rows: int) -> None:
    from ray_ddp.inference.output import write_output

    where = write_output(output, saved.folder, "predictions.csv", content)
    print(for_terminal(f"Wrote {rows:,} predictions to {where}"))


if __name__ == "__main__":
    run(main)

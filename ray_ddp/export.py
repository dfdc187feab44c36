"""Export a run for deployment: as a graph, as bare weights, or as a Hugging Face folder."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ray_ddp.cli.flags import Parser
from ray_ddp.cli.main import run
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import for_terminal

if TYPE_CHECKING:
    from ray_ddp.inference.saved import SavedRun


def build_parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_saved_run()
    output = parser.add_output("default: RUN/model.FORMAT, or for hf the folder RUN/hf", "PATH")
    output.add_argument("--format", choices=WRITERS, default="onnx", help="default: onnx")
    output.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="for hf: a folder or a model's name (default: the run's)",
    )
    output.add_argument(
        "--merge", action="store_true", help="for hf: merge a peft adapter into the weights"
    )
    output.add_argument(
        "--allow-inexact",
        action="store_true",
        help="for hf: go on if weights would be left out, or the tokenizer does not fit",
    )
    return parser


def main(arguments: list[str]) -> None:
    given = build_parser().parse_args(arguments)
    for name in ("tokenizer", "merge"):
        if getattr(given, name) and given.format != "hf":
            raise InputError(f"--{name} is only for --format hf.")

    from ray_ddp.inference.saved import open_saved_run

    saved = open_saved_run(given.run, given.weights, given.recipe, given.trust_code)
    lines = {"Weights": saved.weights_file} | WRITERS[given.format](saved, given)
    for title, text in lines.items():
        print(for_terminal(f"{title + ':':8} {text}"))


def _graph(saved: "SavedRun", given: argparse.Namespace) -> dict[str, str]:
    from ray_ddp.inference.exporting import export
    from ray_ddp.inference.output import write_output

    content, difference = export(saved, given.format)
    kind = "uint8" if saved.normalize else saved.info.input_dtype
    return {
        "Input": f"{kind}, {' x '.join(map(str, ('batch', *saved.info.input_shape)))}",
        "Checked": f"within {difference:.1e} of PyTorch's output",
        "Wrote": write_output(given.output, saved.folder, f"model.{given.format}", content),
    }


def _safetensors(saved: "SavedRun", given: argparse.Namespace) -> dict[str, str]:
    from ray_ddp.inference.output import copy_of, write_output
    from ray_ddp.inference.safetensors_file import export_safetensors

    with tempfile.TemporaryDirectory() as staging:
        export_safetensors(saved, file := Path(staging, "model.safetensors"))
        where = write_output(given.output, saved.folder, file.name, copy_of(file))
    return {"Checked": "loads back to the same weights", "Wrote": where}


def _pretrained(saved: "SavedRun", given: argparse.Namespace) -> dict[str, str]:
    from ray_ddp.inference.exported_folder import publish
    from ray_ddp.inference.pretrained import export_pretrained
    from ray_ddp.store.folder import open_folder

    folder = open_folder(given.output) if given.output else saved.folder.child("hf")
    if os.path.isfile(str(folder)):
        raise InputError(f"{folder} is a file, and --format hf writes a folder. Change --output.")
    with tempfile.TemporaryDirectory() as staging:
        exported = export_pretrained(
            saved, Path(staging), str(folder), given.tokenizer, given.merge, given.allow_inexact
        )
        publish(Path(staging), folder)
    return {
        "Model": exported.model,
        "Inputs": exported.tokenizer or "no tokenizer or processor",
        "Checked": "from_pretrained gives the same weights",
        "Wrote": str(folder),
    }


WRITERS = {"onnx": _graph, "pt2": _graph, "safetensors": _safetensors, "hf": _pretrained}

if __name__ == "__main__":
    run(main)

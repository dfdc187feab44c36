"""Export a run for deployment: any batch size, with class names and normalisation included."""

from ray_ddp.cli import Parser, run


def main(arguments: list[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_saved_run("default: RUN/model.onnx or RUN/model.pt2")
    parser.add_argument("--format", choices=("onnx", "pt2"), default="onnx", help="default: onnx")
    given = parser.parse_args(arguments)

    from ray_ddp.inference.exporting import export
    from ray_ddp.inference.output import write_output
    from ray_ddp.inference.saved import load_run

    saved = load_run(given.run, given.weights, given.recipe)
    content, difference = export(saved, given.format)
    where = write_output(given.output, saved.folder, f"model.{given.format}", content)
    kind = "uint8" if saved.normalize else saved.info.input_dtype
    print(f"Weights: {saved.weights_file}")
    print(f"Input:   {kind}, {' x '.join(map(str, ('batch', *saved.info.input_shape)))}")
    print(f"Checked: within {difference:.1e} of PyTorch's output")
    print(f"Wrote:   {where}")


if __name__ == "__main__":
    run(main)

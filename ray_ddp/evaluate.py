"""Score a run: loss, accuracy, precision and recall by class, and a confusion matrix."""

from typing import TYPE_CHECKING

from ray_ddp.cli.flags import Parser
from ray_ddp.cli.main import run
from ray_ddp.config import parse_value
from ray_ddp.errors import InputError
from ray_ddp.utils.parsers import whole
from ray_ddp.utils.wording import escaped, for_terminal

if TYPE_CHECKING:
    from ray_ddp.inference.saved import SavedRun
    from ray_ddp.inference.scoring import Evaluation
    from ray_ddp.inference.splits import Selection


def build_parser() -> Parser:
    parser = Parser("evaluate", __doc__)
    parser.add_saved_run()
    samples = parser.add_argument_group("what to score")
    samples.add_argument("--data", metavar="PATH", help="default: the run's own")
    samples.add_argument(
        "--split",
        choices=("val", "test", "train", "all"),
        help="default: val, or all of a --data that has none",
    )
    samples.add_argument(
        "--generate-samples", metavar="N", help="for the recipe's `generate` (default: the run's)"
    )
    parser.add_image_flags("go on without images that cannot be read")
    parser.add_workers()
    parser.add_output("for the confusion matrix (default: RUN/confusion.png)")
    return parser


def main(arguments: list[str]) -> None:
    given = build_parser().parse_args(arguments)
    most = given.generate_samples
    most = most and parse_value("generate_samples", whole(0), most)

    from ray_ddp.inference.saved import open_saved_run
    from ray_ddp.inference.scoring import evaluations
    from ray_ddp.inference.splits import Choice
    from ray_ddp.inference.workers import WorkerSettings, session

    with session(WorkerSettings(given.num_workers, given.use_gpu, given.address)) as opened:
        saved = open_saved_run(given.run, given.weights, given.recipe, given.trust_code)
        saved = saved.with_pixel_range(given.pixel_range)
        if most is not None:
            saved.settings["generate_samples"] = most
        if given.batch_size:  # a loss that couples its samples keeps the run's batches
            saved.settings["micro_batch_size"] = given.batch_size
        choice = Choice(given.data, given.split, given.skip_bad_images, given.weights)
        chosen, results = evaluations(opened, saved, choice)
        if given.output and len(chosen) > 1:
            raise InputError(
                "--output names one picture, and each validation set gets one. Drop it."
            )
        print(for_terminal(f"Weights: {saved.weights_file}"), flush=True)
        for each, result in zip(chosen, results, strict=True):
            _report(saved, each, result, given.output)


def _report(
    saved: "SavedRun", chosen: "Selection", result: "Evaluation", output: str | None
) -> None:
    from ray_ddp.inference.output import write_output
    from ray_ddp.inference.scoring import per_class
    from ray_ddp.report.pictures import class_name, confusion_picture, png
    from ray_ddp.report.text import scores

    classes = saved.info.classes
    print(f"{result.scores['val_samples']:,} samples: {scores(result.scores, 'val_', None)}")
    print(for_terminal(f"Data: {chosen.description}"))
    if not result.confusion:
        return
    rows = {
        escaped(class_name(classes, row.number)): row
        for row in per_class(result.confusion, len(classes))
    }
    width = max(len("class"), *map(len, rows))
    print(f"\n{'class':<{width}}  precision     recall    samples")
    for name, row in rows.items():
        shares = ("-" if share is None else f"{share:.2%}" for share in (row.precision, row.recall))
        print(f"{name:<{width}}" + "".join(f"{cell:>11}" for cell in (*shares, f"{row.samples:,}")))
    name = f"confusion{chosen.name and '-' + chosen.name}.png"
    picture = png(confusion_picture(result.confusion, classes))
    try:
        where = write_output(output, saved.folder, name, picture)
    except InputError as error:
        if output:
            raise
        where = f"not written: {error}"  # the scores are what was asked for
    print(for_terminal(f"\nConfusion matrix: {where}"))


if __name__ == "__main__":
    run(main)

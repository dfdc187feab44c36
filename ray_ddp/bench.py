"""Time a few steps of each gradient strategy at each worker count, on this hardware."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Iterator

from ray_ddp.cli.flags import Parser
from ray_ddp.cli.main import run
from ray_ddp.config import EXACT_STRATEGIES, INEXACT_STRATEGIES, SETTINGS, Config, parse_value
from ray_ddp.errors import InputError
from ray_ddp.events import Summary
from ray_ddp.utils.parsers import whole

OWN_FLAGS = (
    "num_workers",
    "sync",
    "name",
    "max_steps",
    "epochs",
    "steps",
    "launcher",
    "profile",
    "early_stop_patience",
)
STRATEGIES = [name for name in (*EXACT_STRATEGIES, *INEXACT_STRATEGIES) if name != "auto"]


def main(arguments: list[str]) -> None:
    parser = Parser("bench", __doc__, usage="%(prog)s --recipe R --num-workers 1 2 4 [flags]")
    timed = parser.add_argument_group("what to time")
    timed.add_argument(
        "--num-workers", nargs="+", metavar="N", default=["1", "2"], help="default: 1 2"
    )
    timed.add_argument("--sync", nargs="+", metavar="STRATEGY", help="default: all that apply")
    timed.add_argument("--steps", metavar="N", default="30", help="timed steps (default: 30)")
    parser.add_output("for the chart (default: bench.png)")
    parser.set_defaults(output="bench.png")
    parser.add_settings(without=(*OWN_FLAGS, "script"))
    settings = parser.parse_settings(arguments)
    counts = sorted({parse_value("num_workers", whole(1), n) for n in settings.pop("num_workers")})
    steps, output = parse_value("steps", whole(1), settings.pop("steps")), settings.pop("output")
    chosen = [
        parse_value("sync", SETTINGS["sync"].metadata["parse"], s)
        for s in settings.pop("sync") or ()
    ]
    settings = {name: value for name, value in settings.items() if name not in OWN_FLAGS}
    config = Config.from_settings(settings)
    strategies = chosen or strategies_for(settings)

    from ray_ddp.inference.output import write_output
    from ray_ddp.report.scaling import HEADER, chart, table_row

    summaries: list[Summary] = []
    with _cluster(config):
        for workers in counts:
            for strategy in strategies if workers > 1 else ["auto"]:
                summaries.append(_measure(config, workers, strategy, steps))
                if len(summaries) == 1:
                    print(HEADER)
                print(table_row(summaries[-1], summaries[0]), flush=True)
    if "none" in strategies:
        print("`none` does not communicate: it is the limit, not a way to train.")
    picture = chart(summaries, f"{config.recipe}, {steps} steps")
    print(f"Chart: {write_output(output, None, 'bench.png', picture)}")


def strategies_for(settings: dict[str, object]) -> list[str]:
    """Returns each --sync that goes with the settings, which is "auto" if they choose their own."""
    return [name for name in STRATEGIES if _applies(settings, name)] or ["auto"]


def _applies(settings: dict[str, object], strategy: str) -> bool:
    try:
        Config.from_settings(settings | {"sync": strategy})
    except InputError:
        return False
    return True


@contextlib.contextmanager
def _cluster(config: Config) -> Iterator[None]:
    """One local Ray for all measurements, once the recipe and data have proved good."""
    if config.address or os.environ.get("RAY_ADDRESS"):
        yield
        return
    from ray_ddp.launch.ray.local import local_cluster
    from ray_ddp.launch.spec import LaunchRequest, try_workload
    from ray_ddp.recipe import Recipe

    spec = LaunchRequest(config).load()
    assert isinstance(spec.recipe, Recipe)
    try_workload(spec.recipe, spec.config)
    with local_cluster(config.verbose):
        yield


def _measure(config: Config, workers: int, strategy: str, steps: int) -> Summary:
    """A real run, whose folder is removed afterwards."""
    from ray_ddp.launch.fit import launch
    from ray_ddp.launch.spec import LaunchRequest
    from ray_ddp.loop.sync_point import WARM_UP_STEPS
    from ray_ddp.store.folder import open_folder

    total = WARM_UP_STEPS + steps
    config = dataclasses.replace(
        config, num_workers=(workers, workers), sync=strategy, max_steps=total, epochs=total,
        timing_only=True,
    )  # fmt: skip
    with contextlib.redirect_stdout(io.StringIO()):
        result = launch(LaunchRequest(config))
    open_folder(result.path).remove("")
    return result.summary


if __name__ == "__main__":
    run(main)

"""Train a recipe or a script on any number of workers. The same command and --name resume."""

import os

from ray_ddp.cli.flags import OPTIONS_HELP, Parser
from ray_ddp.cli.main import program, run
from ray_ddp.config import Config, flag, named_options
from ray_ddp.launch.ray.warm import warming_up
from ray_ddp.utils.imports import collector_paused
from ray_ddp.utils.redaction import redacted_values

USAGE = "%(prog)s [flags] [-- the arguments of --script]"


def main(arguments: list[str]) -> None:
    parser = Parser("train", __doc__, usage=USAGE, epilog=OPTIONS_HELP, add_help=False)
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_settings()
    settings, own = parser.parse_with_script(arguments)
    if settings.pop("help"):
        parser.print_help()
        if "recipe" in settings:
            _print_options(settings["recipe"])
        return
    config = Config.from_settings(settings)
    if not config.verbose:
        # Read as torch is imported. Its C++ warnings advise on DDP options that are not the user's.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    with warming_up(config):
        with collector_paused(for_good=True):
            from ray_ddp.launch.fit import launch
            from ray_ddp.launch.spec import LaunchRequest
            from ray_ddp.script.spec import Script

        script = Script.at(config.script, own) if config.script else None
        launch(LaunchRequest(config, script, [*program(), "-m", "ray_ddp.train", *arguments]))


def _print_options(spec: str) -> None:
    from ray_ddp.packaging.resolve import find_recipe
    from ray_ddp.recipe import DEFAULTED_SETTINGS, OPTIONAL_SETTINGS

    recipe = find_recipe(spec)[0]
    print(f"\ndefaults and options of {spec}:")
    defaults = {name: getattr(recipe, name) for name in DEFAULTED_SETTINGS}
    defaults["lr"] = "follows from the options" if recipe.lr is None else recipe.lr
    defaults |= {name: getattr(recipe, name) for name in OPTIONAL_SETTINGS if getattr(recipe, name)}
    for name, default in (defaults | named_options(redacted_values(recipe.options))).items():
        print(f"  {flag(name):<21} {default}")


if __name__ == "__main__":
    run(main)

"""What a Ray worker takes over from the driver, to be like the user's own process."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ray_ddp.launch.capture import portable_warning_filters
from ray_ddp.launch.environment import update_environment
from ray_ddp.launch.ray import local

# These also reach a cluster that was started elsewhere.
FORWARDED = ("NCCL_", "TORCH_", "PYTORCH_", "CUBLAS_", "CUDA_LAUNCH_BLOCKING")


@dataclass(frozen=True, kw_only=True)
class DriverProcess:
    """Holds plain values only, since Ray Train's controller unpickles it and has no torch."""

    argv: list[str]
    directory: str
    import_path: list[str]
    variables: dict[str, str | None]
    warning_filters: list[tuple]
    log_levels: dict[str, int]
    has_log_handler: bool
    torch_settings: dict[str, object]

    @classmethod
    def capture(cls) -> "DriverProcess":
        """Call it before the recipe's file runs: a worker repeats what that file does."""
        from ray_ddp.utils.torch_settings import get_torch_settings

        return cls(
            argv=list(sys.argv),
            directory=os.getcwd(),
            import_path=_import_path(),
            variables={**_for_libraries(), **local.variables_changed_since_start()},
            warning_filters=portable_warning_filters(),
            log_levels=_log_levels(),
            has_log_handler=logging.root.hasHandlers(),
            torch_settings=get_torch_settings(),
        )

    def with_current_import_path(self) -> "DriverProcess":
        """Loading a recipe adds its folder, from which its functions may import later."""
        return replace(self, import_path=_import_path())

    def with_variables(self, more: Mapping[str, str]) -> "DriverProcess":
        """A cluster that was started elsewhere has none of the driver's environment."""
        return replace(self, variables={**self.variables, **more})

    def imitate(self) -> None:
        """Makes this process like the driver, and imports torch."""
        sys.argv = self.argv
        with contextlib.suppress(OSError):  # another host may have no such folder
            os.chdir(self.directory)
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        update_environment(self.variables)
        warnings.resetwarnings()
        warnings.filters.extend(self.warning_filters)  # type: ignore[attr-defined]

        from ray_ddp.utils.torch_settings import set_torch_settings

        set_torch_settings(self.torch_settings)
        if self.has_log_handler:
            logging.basicConfig()
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)


def _for_libraries() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(FORWARDED)}


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _log_levels() -> dict[str, int]:
    """Returns the levels that are set, but for Ray's, which differ between drivers and workers."""
    named = logging.root.manager.loggerDict.copy().values()
    loggers = [each for each in named if isinstance(each, logging.Logger) and each.level]
    levels = {each.name: each.level for each in loggers if each.name.split(".")[0] != "ray"}
    return levels | {"": logging.root.level}

"""An opened run as it travels to workers, which need neither its folder nor its recipe's files."""

import io
from dataclasses import dataclass

import torch

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.run_config import read_config
from ray_ddp.checkpoint.weights import make_room_for
from ray_ddp.config import Option
from ray_ddp.inference.saved import SavedRun, restore_attributes, stored_attributes
from ray_ddp.packaging.bundle import bundle_for_workers, open_bundle
from ray_ddp.recipe import DataInfo
from ray_ddp.startup.model import build_model
from ray_ddp.store.folder import open_folder
from ray_ddp.store.run import Document
from ray_ddp.utils.logs import notes_sent_to
from ray_ddp.utils.redaction import add_secrets


@dataclass(frozen=True)
class PackedRun:
    """It holds the code that the driver has already run, so a worker asks for no trust."""

    bundle: bytes
    weights: bytes
    attributes: StateDict
    widened: bool
    info: DataInfo
    settings: Document
    options: dict[str, Option]
    weights_file: str
    location: str

    @classmethod
    def of(cls, run: SavedRun) -> "PackedRun":
        """Call it before the recipe's `data`, as training packs a recipe."""
        torch.save(run.model.state_dict(), weights := io.BytesIO())
        with notes_sent_to(lambda _: None):  # opening the run has shown them
            attributes = stored_attributes(run.folder, run.weights_file)
        return cls(
            bundle_for_workers(run.recipe, run.spec),
            weights.getvalue(),
            attributes,
            (read_config(run.folder) or {})["widened"],
            run.info,
            run.settings,
            run.options,
            run.weights_file,
            run.folder.location,
        )

    def open(self) -> SavedRun:
        add_secrets(self.options)
        recipe, seed = open_bundle(self.bundle), self.settings["seed"]
        model = build_model(recipe, self.info, self.options, seed, self.widened).model
        state = torch.load(io.BytesIO(self.weights), weights_only=False)  # the driver's own
        make_room_for(model, state)
        model.load_state_dict(state)
        restore_attributes(model, self.attributes)
        given = self.info, self.settings, self.options, recipe, self.weights_file
        return SavedRun(model.eval(), *given, open_folder(self.location))

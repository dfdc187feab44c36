"""Between a rank's live state and a checkpoint's files."""

import dataclasses
from typing import Any

from ray_ddp.checkpoint.manifest import Checkpoint, from_bytes
from ray_ddp.engine.position import Position
from ray_ddp.engine.replica import snapshot, weights_of
from ray_ddp.engine.stepper import Stepper
from ray_ddp.report.recorder import Recorder
from ray_ddp.store.run import WEIGHTS

OPTIMIZER, SYNC = "optimizer.pt", "sync.pt"


def save(
    stepper: Stepper, recorder: Recorder | None, position: Position, score: list | None
) -> None:
    """Called on every rank; rank 0 has the recorder."""
    own = snapshot(stepper.strategy.state_dict())
    per_rank = stepper.group.collect(own) if own else []
    if recorder is None:
        return

    def states() -> dict[str, Any]:
        optimizer = {
            "optimizer": stepper.optimizer.state_dict(),
            "scaler": stepper.scaler.state_dict(),
        }
        return {WEIGHTS: weights_of(stepper.model), OPTIMIZER: snapshot(optimizer), SYNC: per_rank}

    evaluated = position.evaluated_step == position.step
    trained = [name for name, p in stepper.model.named_parameters() if p.requires_grad]
    with stepper.group.link.patient():  # storage has a timeout of its own
        recorder.checkpoint(
            position.step, states, dataclasses.asdict(position), score, trained if evaluated else []
        )


def restore(stepper: Stepper, checkpoint: Checkpoint | None) -> Position:
    """Rank 0 passes the checkpoint and sends it on, so only rank 0 needs to reach the storage."""
    group, per_rank = stepper.group, None
    if checkpoint:
        per_rank = from_bytes(checkpoint.files.pop(SYNC))
        if per_rank and len(per_rank) != group.size:
            group.link.emit("note", text="Note: on other workers, compression starts afresh.")
        per_rank = per_rank if len(per_rank) == group.size else [{}] * group.size
    shared: Checkpoint = group.from_first(checkpoint)
    stepper.model.load_state_dict(from_bytes(shared.files[WEIGHTS]))
    state = from_bytes(shared.files[OPTIMIZER])
    stepper.optimizer.load_state_dict(state["optimizer"])
    stepper.scaler.load_state_dict(state["scaler"])
    if own := group.deal(per_rank):
        stepper.strategy.load_state_dict(own)
    return Position(**shared.position)

"""Stops a run whose copies of the model have drifted apart."""

from ray_ddp.errors import TrainingError
from ray_ddp.loop.run import BuiltInCallback, Run


class ReplicaCheck(BuiltInCallback):
    def before_evaluation(self, run: Run) -> None:
        if differing := run.strategy.differing_ranks():
            raise TrainingError(
                f"at step {run.step} the weights of rank {differing[0]} differ from rank 0's. "
                "Something changes parameters outside the optimizer, or the hosts' processors "
                "round differently."
            )

"""What the user is told of the check's verdict."""

from ray_ddp.check.trial import Subject
from ray_ddp.engine.method import Method, Rung
from ray_ddp.utils.wording import some_of


def describe(method: Method, reason: str, step: int, subject: Subject) -> str:
    """Returns one line on a method above the first rung. `reason` says why that would not do."""
    trained = subject.trained
    cause = f", since {reason}" if reason else ""
    start = f"Note: from step {step + 1:,} on, " if step else "Note: "
    if method.rung is Rung.GATHER:
        return f"{start}the loss is taken on each whole batch's outputs{cause}."
    if not method.modules:
        return (
            f"{start}every worker takes the whole batch in one pass{cause}, and no layer can be "
            "split. That is exact, and no faster than one worker. --allow-inexact splits the step."
        )
    inside = {p for name in method.modules for p in trained.get_submodule(name).parameters()}
    share = sum(p.numel() for p in inside) / sum(p.numel() for p in trained.parameters())
    names = some_of(
        "the model" if n == "model" else n.removeprefix("model.") for n in method.modules
    )
    return (
        f"{start}the step runs on each whole batch{cause}. The calls of {names} are split, which "
        f"hold {share:.0%} of the weights."
    )

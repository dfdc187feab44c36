"""What logging, progress and checkpoints cost rank 0, as CPU time: wall time is too noisy."""

import os
import sys
import time

from benchmarks import harness

WORKLOADS = ("mnist-mlp", "mnist-cnn")


def as_rank(recipe, data):
    import ray_ddp
    from ray_ddp.loop.trainer import Trainer

    spent = {"training": 0.0, "sync points and snapshots": 0.0, "background threads": 0.0}

    def timed(method, clocks):
        def wrapper(*arguments, **keywords):
            before = {name: clock() for name, clock in clocks.items()}
            method(*arguments, **keywords)
            for name, clock in clocks.items():
                spent[name] += clock() - before[name]

        return wrapper

    def other_threads():
        return time.process_time() - time.thread_time()

    Trainer._train = timed(Trainer._train, {"training": time.perf_counter})
    Trainer.fit = timed(Trainer.fit, {"background threads": other_threads})
    Trainer._sync = timed(Trainer._sync, {"sync points and snapshots": time.thread_time})
    Trainer._save = timed(Trainer._save, {"sync points and snapshots": time.thread_time})
    ray_ddp.fit(recipe, data=data, epochs=2)
    if os.environ["RANK"] == "0":
        total = spent.pop("training")
        print(f"{recipe}: " + ", ".join(f"{name} {s / total:.1%}" for name, s in spent.items()))


if __name__ == "__main__":
    if "RANK" in os.environ:
        as_rank(*sys.argv[1:])
    else:
        folder = harness.parser_for(__doc__).parse_args().data
        os.environ["PYTHONPATH"] = str(harness.HERE.parent)
        with harness.scratch():
            for name in WORKLOADS:
                print(harness.run(*harness.TORCHRUN, __file__, name, folder).splitlines()[-1])

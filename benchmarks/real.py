"""Samples a second on two CPU workers, against the scripts that people have. Contenders alternate.

It fails if ray_ddp's validation loss is not the plain script's.
"""

import functools
import os
import statistics
import sys
from pathlib import Path

from benchmarks import chat_work, harness
from benchmarks.harness import HERE, TORCHRUN, last_json, print_table, run, spread, train
from benchmarks.real_work import ENCODER

# After the 3 that warm up, `text` takes the 25 steps that group_by_length sorts as one stretch.
STEPS = {
    "chat": 8,
    "text": 28,
    "gpt": 120,
    "mnist-cnn": 400,
    "mnist-mlp": 1500,
    "cifar10-vgg11": 11,
}
STEPS_WITHOUT_DROPOUT = 4
# Of the loss, relative. Dropout and augmentation draw other numbers, and VGG11 is still at chance.
TOLERANCES = {
    "chat": 1e-4,
    "text": 0.05,
    "gpt": 1e-4,
    "mnist-cnn": 0.15,
    "mnist-mlp": 1e-3,
    "cifar10-vgg11": None,
}
MODELS = {"text": ENCODER, "chat": chat_work.MODEL}
ROUNDING = 1e-5
PLAIN, OURS = "plain DDP", "ray_ddp"


def contenders(workload, data, steps, more=()):
    def script(name, *words):
        return lambda: last_json(run(*TORCHRUN, HERE / name, *words, "--steps", steps, *more))

    def ours(recipe, *flags, folder=data):
        common = "--data", folder, "--max-steps", steps, "--num-workers", 2
        return lambda: train("--recipe", recipe, *common, *flags, *more)

    def own_loop(*words):
        own = "--", workload, data, "--steps", steps, *words
        flags = "--script", HERE / "own_loop.py", "--num-workers", 2
        return lambda: last_json(run(sys.executable, *harness.TRAIN, *flags, *own))

    own_loops = {
        f"{OURS}, own loop": own_loop(),
        f"{OURS}, own loop with `run.backward`": own_loop("--backward"),
    }
    ported, clip = f"{HERE}/real_recipes.py:", ("--clip-grad-norm", 1)
    if workload == "chat":
        same = "--schedule", "constant", "--warmup-steps", 0, "--generate-samples", 0
        runners = {
            PLAIN: script("chat_ddp.py", "plain", data),
            f"{OURS}, `sft`": ours("sft", "--model", chat_work.MODEL, *same),
            "TRL": script("chat_ddp.py", "trl", data),
            "TRL, padding-free": script("chat_ddp.py", "padding-free", data),
            f"{OURS}, ported as it is": ours(HERE / "chat_recipe.py"),
        }
        return {name: functools.partial(harness.with_peak, each) for name, each in runners.items()}
    if workload == "text":
        return {
            PLAIN: script("real_ddp.py", workload, data),
            f"{OURS}, ported as it is": ours(ported + "text", *clip),
            f"{OURS}, with `length`": ours(ported + "text_by_length", *clip),
            "Trainer": script("with_trainer.py", data),
            "Trainer, `group_by_length`": script("with_trainer.py", data, "--group-by-length"),
        }
    if workload == "gpt":
        return {
            PLAIN: script("real_ddp.py", workload, data),
            f"{OURS}, ported as it is": ours(ported + "gpt", *clip),
            "tuned DDP": script("real_ddp.py", workload, data, "--tuned"),
            "Accelerate": script("real_ddp.py", workload, data, "--accelerate"),
            **own_loops,
        }
    found = {PLAIN: script("plain_ddp.py", workload, data, "--evaluate")}
    if workload == "cifar10-vgg11":
        return found | {OURS: ours(workload, "--batch-size", 128, folder=data / "cifar10-jpeg")}
    if workload == "mnist-cnn":
        found |= {OURS: ours(workload), f"{OURS}, ported as it is": ours(ported + "convnet")}
        return found | {"Accelerate": script("with_accelerate.py", workload, data)} | own_loops
    return found | {OURS: ours(workload), f"{OURS}, `--compile`": ours(workload, "--compile")}


def report(workload, results, most):
    """`most` is the samples a second that the processor's rate of matrix products would allow."""
    rows, plain = [], statistics.median(each["samples_per_second"] for each in results[PLAIN])
    for name, found in results.items():
        rates = [each["samples_per_second"] for each in found]
        rate, split = statistics.median(rates), ""
        if "data_ms" in found[0]:
            parts = (f"{part}_ms" for part in ("data", "compute", "sync"))
            split = ", ".join(f"{statistics.median(e[p] for e in found):.2f}" for p in parts)
        shown = spread(rates, f",.{(plain < 100) + (plain < 10)}f")
        loss = f"{found[0]['val_loss']:.5f}" if "val_loss" in found[0] else ""
        rows.append(
            (name, shown, f"{rate / plain:.2f}x", f"{rate / most:.0%}" if most else "", loss, split)
        )
    header = "samples/s", "over plain DDP", "of the limit", "val loss", "data, compute, sync ms"
    print_table((workload, *header), rows)
    if "peak_gb" in results[PLAIN][0]:
        peaks = [(n, spread([e["peak_gb"] for e in found], ".1f")) for n, found in results.items()]
        print_table((workload, "peak GB of all processes"), peaks)
    for name, found in results.items():
        if seconds := [f"{e['compile_seconds']:.1f}" for e in found if "compile_seconds" in e]:
            print(f"\n{name}, seconds of compiling in each round: {', '.join(seconds)}")


def other_losses(workload, results, tolerance):
    plain = results[PLAIN][0]["val_loss"]
    return [
        f"{workload}, {name}: {each['val_loss']}, not {plain}"
        for name, found in results.items()
        for each in found
        if name.startswith(OURS)
        and tolerance
        and not abs(each["val_loss"] / plain - 1) <= tolerance
    ]


def without_dropout(data):
    runners = contenders("text", data, STEPS_WITHOUT_DROPOUT, ("--dropout", 0))
    results = {name: [each()] for name, each in runners.items() if name.startswith((PLAIN, OURS))}
    losses = [(name, f"{found[0]['val_loss']:.7f}") for name, found in results.items()]
    print_table((f"text, {STEPS_WITHOUT_DROPOUT} steps without dropout", "val loss"), losses)
    return other_losses("text without dropout", results, ROUNDING)


def fetch(model):
    """Downloads it, before the network is closed. Returns its folder."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    code = "import huggingface_hub as hub, sys; print(hub.snapshot_download(sys.argv[1], "
    code += "allow_patterns=['*.json', '*.txt', 'model.safetensors']))"
    return run(sys.executable, "-c", code, model).strip()


def main():
    parser = harness.parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    args, wrong = parser.parse_args(), []
    for workload in MODELS.keys() & args.only:
        fetch(MODELS[workload])
    with harness.scratch() as folder:
        # Which products `chat` needs depends on its labels, and on which rows share a pass.
        fixed = [workload for workload in args.only if workload != "chat"]
        limits = last_json(run(*TORCHRUN, HERE / "arithmetic.py", args.data, *fixed))
        print(f"Matrix products: {limits['rate'] / 1e9:.0f} GFLOP/s on both cores together.")
        for workload in args.only:
            data, steps = args.data, STEPS[workload]
            if workload == "cifar10-vgg11":  # the yardstick decodes all images at each start
                data = harness.cifar_slice(data, folder / "slice", 140 * steps, 200).parent
            elif workload == "chat":
                data = chat_work.write_chats(data, folder / "chats")
            results = harness.alternate(workload, contenders(workload, data, steps), args.rounds)
            needed = limits["operations"].get(workload)
            report(workload, results, needed and limits["rate"] / needed)
            wrong += other_losses(workload, results, TOLERANCES[workload])
            wrong += without_dropout(data) if workload == "text" else []
    if wrong:
        sys.exit("The loss has changed:\n" + "\n".join(wrong))


if __name__ == "__main__":
    main()

"""A language model's scores and answers on Ray's workers are one process's."""

import pyarrow.parquet as pq
import pytest

import ray_ddp
from tests import runs
from tests.language import tiny
from tests.processes import Process

pytestmark = pytest.mark.slow


def test_dpo_is_scored_and_answers_alike_on_workers(ray_address):
    tiny.save_model()
    tiny.save_data("pairs", tiny.pairs)
    given = {"model": "base", "data": "pairs", "lora_rank": 2, "max_new_tokens": 3}
    ray_ddp.fit("dpo", name="run", launcher="inline", **tiny.SETTINGS | given)
    workers = ["--address", ray_address, "--num-workers", 2]

    flags = ["runs/run", "--weights", "last", "--generate-samples", 6, "--batch-size", 2]
    one, two = (Process("ray_ddp.evaluate", *flags, *more).wait() for more in ([], workers))
    (line,) = (each for each in one.splitlines() if " samples: " in each)
    assert f"loss {runs.summary('run')['val_loss']:.4f}" in line and "exact_match" in line
    assert line in two

    prompts = [{"id": f"q{n}", "prompt": "ab " * (n * 7 % 5 + 1)} for n in range(70)]
    tiny.write("prompts.jsonl", prompts)
    flags = ["runs/run", "--data", "prompts.jsonl", "--max-new-tokens", 4, "--batch-size", 2]
    for name, more in ("one", []), ("two", workers):
        Process("ray_ddp.predict", *flags, "--output", name, "--format", "parquet", *more).wait()
    assert (found := pq.read_table("two")) == pq.read_table("one")
    assert found.select(["id", "prompt"]).to_pylist() == prompts
    assert found["row"].to_pylist() == list(range(70))

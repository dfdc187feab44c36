"""The queue gives each task's result once, whichever workers are lost."""

import asyncio

from ray_ddp.launch.ray import task_queue as module


async def with_two_tasks_taken():
    queue = module.TaskQueue(2, 1, [])
    for number, worker in enumerate("ab"):
        await queue.post(number, b"task")
        await queue.join(worker, None)
        assert await queue.take(worker) == (number, b"task")
    return queue


def test_a_silent_workers_task_goes_to_another_and_the_first_result_counts(monkeypatch):
    async def story():
        queue = await with_two_tasks_taken()
        await queue.finish(1, b"one")
        assert (await queue.check()).losses == 0 and await queue.take("b") is None
        monkeypatch.setattr(module, "SILENT_SECONDS", -1)
        await queue.check()
        assert await queue.tickets(0) == 3
        monkeypatch.undo()
        await queue.beat("b")
        await queue.check()  # the idle worker has not come, so the lost one may have that ticket
        assert await queue.tickets(0) == 4
        assert await queue.take("b") == (0, b"task")
        for result in (b"first", b"late"):
            await queue.finish(0, result)
        assert [await queue.result(n, 0.01) for n in (0, 1, 0)] == [b"first", b"one", None]

    asyncio.run(story())


def test_workers_that_keep_dying_are_given_up():
    async def story():
        queue = await with_two_tasks_taken()
        for failure in (None, "one worker after another died on the same samples."):
            await queue.join("a", None)
            assert await queue.take("a") == (0, b"task")
            assert (await queue.check()).failure == failure
        queue = module.TaskQueue(1, 1, [])
        for _ in range(3):
            await queue.join("a", None)
        assert "as they load the model" in (await queue.check()).failure

    asyncio.run(story())

"""The desk gives each task's result once, whichever workers are lost."""

import asyncio

from ray_ddp.launch.ray import desk as module


async def with_two_tasks_taken():
    desk = module.Desk(2, 1, [])
    for number, worker in enumerate("ab"):
        await desk.post(number, b"task")
        await desk.join(worker, None)
        assert await desk.take(worker) == (number, b"task")
    return desk


def test_a_silent_workers_task_goes_to_another_and_the_first_result_counts(monkeypatch):
    async def story():
        desk = await with_two_tasks_taken()
        await desk.finish(1, b"one")
        assert (await desk.check()).losses == 0 and await desk.take("b") is None
        monkeypatch.setattr(module, "SILENT_SECONDS", -1)
        await desk.check()
        assert await desk.tickets(0) == 3
        monkeypatch.undo()
        await desk.beat("b")
        await desk.check()  # the idle worker has not come, so the lost one may have that ticket
        assert await desk.tickets(0) == 4
        assert await desk.take("b") == (0, b"task")
        for result in (b"first", b"late"):
            await desk.finish(0, result)
        assert [await desk.result(n, 0.01) for n in (0, 1, 0)] == [b"first", b"one", None]

    asyncio.run(story())


def test_workers_that_keep_dying_are_given_up():
    async def story():
        desk = await with_two_tasks_taken()
        for failure in (None, "one worker after another died on the same samples."):
            await desk.join("a", None)
            assert await desk.take("a") == (0, b"task")
            assert (await desk.check()).failure == failure
        desk = module.Desk(1, 1, [])
        for _ in range(3):
            await desk.join("a", None)
        assert "as they load the model" in (await desk.check()).failure

    asyncio.run(story())

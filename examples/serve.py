"""Serves an image classifier's run over HTTP with Ray Serve (`pip install ".[serve]"`).

python examples/serve.py runs/pets
curl --data-binary @cat.jpg http://127.0.0.1:8000/

On a cluster, whose nodes must all reach the run:
serve run --app-dir examples serve:app run=s3://bucket/runs/pets trust_code=yes
"""

import argparse
import asyncio
import contextlib
import tempfile

import torch
from ray import serve
from starlette.responses import JSONResponse

import ray_ddp

MAX_BYTES = 20 << 20


@serve.deployment(max_ongoing_requests=64)
class Classifier:
    def __init__(self, run, trust_code):
        self.run = ray_ddp.load_run(run, trust_code=trust_code)

    async def __call__(self, request):
        with tempfile.NamedTemporaryFile() as file:
            async for chunk in request.stream():
                if file.tell() + len(chunk) > MAX_BYTES:
                    return JSONResponse({"error": "the file has more than 20 MiB"}, 413)
                file.write(chunk)
            file.flush()
            (image,) = await asyncio.to_thread(list, self.run.read_files([file.name]))
        if isinstance(image, str):  # which says what is wrong with the file
            return JSONResponse({"error": image}, 400)
        return await self.classify(image)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.01)
    async def classify(self, images):
        """Requests that arrive together share one pass."""
        scores = await asyncio.to_thread(torch.no_grad()(self.run.model), torch.stack(images))
        return [
            {"label": self.run.info.classes[row.argmax()], "confidence": row.max().item()}
            for row in scores.softmax(1)
        ]


def app(arguments):
    return Classifier.bind(arguments["run"], arguments.get("trust_code") == "yes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt), ray_ddp.local_cluster():
        serve.start(http_options={"host": "127.0.0.1", "port": given.port})
        serve.run(app({"run": given.run}), blocking=True)

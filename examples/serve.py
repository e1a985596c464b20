"""A run behind Ray Serve.

    pip install 'ray[serve]'
    serve run examples.serve:application run=/shared/run memory=4GB
    curl 'http://127.0.0.1:8000/?head=Ada&relation=born_in&top=3'

Each replica loads the run once, and answers from several threads.
"""

import asyncio

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import bigkge

MOST_ANSWERS = 100


@serve.deployment
class Predictions:
    def __init__(self, run: str, memory: str | None) -> None:
        self.run = bigkge.load(run, memory=memory)

    async def __call__(self, request: Request) -> JSONResponse:
        query = {key: request.query_params.get(key) for key in ("head", "relation", "tail")}
        try:
            top = min(int(request.query_params.get("top", 10)), MOST_ANSWERS)
            return JSONResponse(await asyncio.to_thread(self.run.predict, **query, top=top))
        except (bigkge.UserError, ValueError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)


def application(arguments: dict[str, str]) -> serve.Application:
    return Predictions.bind(arguments["run"], arguments.get("memory"))

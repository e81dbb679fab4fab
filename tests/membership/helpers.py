import asyncio
from contextlib import asynccontextmanager

from tests.support.router import completion, text_of, until


async def workers(router, **options):
    reply = await router.http.get("/workers", **options)
    return {worker["url"]: worker for worker in reply.json()["workers"]}


def roles(router):
    """The engines that take new requests."""
    return {engine.spec.address.url: engine.role for engine in router.service.fleet if not engine.draining}


def is_up(router, engine):
    return any(e.spec.address.url == engine.url and e.health.status == "up" for e in router.service.fleet)


@asynccontextmanager
async def under_load(*routers, clients=4):
    """Any failed request fails the test. Yields a function that waits for some more answers."""
    answers, stopping = [], False

    async def client(number):
        while not stopping:
            body = completion(f"{number} {len(answers)} " * 20, stream=number % 2 == 0, max_tokens=24)
            answers.append(text_of(await routers[number % len(routers)].http.post("/v1/completions", json=body)))

    async def more(count=8):
        target = len(answers) + count
        await until(lambda: len(answers) >= target or any(task.done() for task in tasks))

    tasks = [asyncio.create_task(client(number)) for number in range(clients)]
    try:
        yield more
    finally:
        stopping = True
        await asyncio.gather(*tasks)
    assert answers and all(answers)

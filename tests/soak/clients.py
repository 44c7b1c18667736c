"""Clients that wait for their answer, read it slowly, leave, or ask for the impossible."""

import asyncio
import random
from collections import Counter

import aiohttp

from tests.soak.answers import Reply
from tests.soak.orders import BAD_REQUESTS

PATIENCE_S = 300  # a request may have to wait for a new replica
JSON = {"Content-Type": "application/json"}


class Overloaded(Exception):
    pass


class Clients:
    def __init__(self, url, reference, report):
        self._url, self._reference, self._report = url, reference, report
        self._differences = Counter()  # of (order, index of the choice, its text, how it differs)

    async def send(self, orders, concurrency, chance, manners):
        """Each order in one of `manners`, which are methods of this class."""
        work = iter([(order, chance.choice(manners), chance.random()) for order in orders])
        timeout = aiohttp.ClientTimeout(total=PATIENCE_S)
        # A kept connection may be closed by the server just as it is used again.
        connector = aiohttp.TCPConnector(force_close=True)

        async def client(session):
            for order, manner, seed in work:
                await self._visit(session, order, manner, random.Random(seed))

        async with aiohttp.ClientSession(
            self._url, timeout=timeout, connector=connector
        ) as session:
            await asyncio.gather(*(client(session) for _ in range(concurrency)))

    async def whole(self, session, order, chance):
        async with session.post(order.path, json=order.body(stream=False)) as response:
            await _check_accepted(response)
            reply = Reply()
            reply.add(await response.json())
        self.compare(order, reply)
        return "whole"

    async def streamed(self, session, order, chance):
        self.compare(order, await _read_stream(session, order, lambda: 0))
        return "streamed"

    async def slow(self, session, order, chance):
        stalls = iter([chance.uniform(0.2, 1), *(chance.uniform(0, 0.02) for _ in range(30))])
        self.compare(order, await _read_stream(session, order, lambda: next(stalls, 0)))
        return "read slowly"

    async def leaving(self, session, order, chance):
        async with session.post(order.path, json=order.body(stream=True)) as response:
            await _check_accepted(response)
            for _ in range(chance.randrange(12)):
                await response.content.readline()
            response.close()
        return "left midway"

    async def impatient(self, session, order, chance):
        """It may leave before the server has even read the request."""
        call = asyncio.create_task(self.whole(session, order, chance))
        await asyncio.wait([call], timeout=chance.choice([0.001, 0.01, 0.1]) * chance.random())
        if call.cancel():
            await asyncio.wait([call])
        return "left early" if call.cancelled() else call.result()

    async def bad(self, session, order, chance):
        body, status, word = chance.choice(BAD_REQUESTS)
        async with session.post("/v1/completions", data=body, headers=JSON) as response:
            await _check_accepted(response, status)
            message = (await response.json())["error"]["message"]
        assert word in message, f"{body[:80]} was refused with {message!r}"
        return "bad"

    def compare(self, order, reply):
        expected = self._reference.replies[order]
        assert reply.choices.keys() == expected.choices.keys(), "a choice is missing"
        assert all(choice.finish_reason for choice in reply.choices.values()), "no finish reason"
        self._report.features.update(order.features)
        differences = [
            (order, index, got.text, how)
            for index, got in reply.choices.items()
            if (how := got.difference_from(expected.choices[index]))
        ]
        self._differences.update(differences)
        assert differences or reply.tokens == expected.tokens, "the usage is wrong"

    def judge_differences(self):
        """Left for the end, since it runs transformers."""
        for (order, index, text, how), count in self._differences.items():
            is_same_text = text == self._reference.replies[order].choices[index].text
            if not is_same_text and self._reference.is_near_tie(order, index, text):
                self._report.server["choices changed by a near-tie"] += count
            else:
                self._report.faults[f"{order}, choice {index}: {how}"] += count
        excused = self._report.server["choices changed by a near-tie"]
        self._report.require(
            excused <= 2 + self._report.requests.total() / 50, "too many near-ties"
        )

    async def _visit(self, session, order, manner, chance):
        try:
            outcome = await manner(self, session, order, chance)
        except Overloaded:
            outcome = "overloaded"
            await asyncio.sleep(0.2)
        except (AssertionError, aiohttp.ClientError, asyncio.TimeoutError) as error:
            outcome = "faulty"
            self._report.faults[f"{order}, {manner.__name__}: {error!r:.300}"] += 1
        self._report.requests[outcome] += 1


PATIENT = [Clients.whole, Clients.streamed]
UNRULY = [*PATIENT * 3, Clients.slow, Clients.leaving, Clients.impatient, Clients.bad]


async def _read_stream(session, order, next_stall_s):
    reply = Reply()
    async with session.post(order.path, json=order.body(stream=True)) as response:
        await _check_accepted(response)
        rest = b""
        async for data in response.content.iter_any():  # a scored prompt makes a very long line
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                reply.add_line(line)
            await asyncio.sleep(next_stall_s())
    assert reply.done, "the stream was cut"
    return reply


async def _check_accepted(response, status=200):
    if response.status == 429:
        assert "Retry-After" in response.headers, "429 came without Retry-After"
        raise Overloaded
    if response.status != status:
        raise AssertionError(f"{response.status} for {status}: {await response.text()}")

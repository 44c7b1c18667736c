"""Waking a model, with a handle whose calls the test answers."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError

from serve_app import ModelConfig
from serve_app.api.metrics import Recorder
from serve_app.api.status import ModelStatus
from serve_app.deployments.discovery import Discovery
from serve_app.deployments.pool import Pool
from tests.serving.synthetic import until


class Call(asyncio.Future):
    def cancel(self, msg=None):
        """Like a `DeploymentResponse` that was never given to a replica."""
        if self.done() and not self.cancelled():
            self.result()
        return super().cancel(msg)


@pytest.mark.parametrize("replica_dies", [False, True])
def test_a_call_waits_in_serve_even_if_a_stopping_replica_took_the_first(replica_dies):
    calls = []

    def remote(*arguments):
        calls.append(Call())
        return calls[-1]

    async def diagnose():
        return ModelStatus("model", "starting")

    async def main():
        pool = Pool(ModelConfig(replicas="0:1"), Recorder(), max_queued=1)
        handle = SimpleNamespace(connect=SimpleNamespace(remote=remote))
        discovery = Discovery(handle, pool, None, "language")
        discovery.diagnose = diagnose
        attending = asyncio.create_task(discovery._attend_to_waiting())
        request = asyncio.create_task(pool.capabilities())
        await until(lambda: calls)
        if replica_dies:
            calls[0].set_exception(ActorDiedError())
        else:
            calls[0].set_result(None)
        await until(lambda: len(calls) == 2)
        assert not calls[1].done()

        request.cancel()  # or the model would be woken for no one
        await until(calls[1].cancelled)
        assert not attending.done()

    asyncio.run(main())

"""Applications on the tests' Ray, behind Serve's proxy."""

import time

from ray import serve

from serve_app import AppConfig, ModelConfig, build
from tests.server import START_TIMEOUT_S, Endpoint, wait_for

ADMIN_KEY = "for-admins"


class Application(Endpoint):
    def __init__(self, name, port, *models, ingress_replicas=1):
        super().__init__(f"http://127.0.0.1:{port}/{name}")
        self.name, self.ingress_replicas = name, ingress_replicas
        self.deploy(*models)

    def deploy(self, *models):
        self.models = models
        config = AppConfig(
            models=models, ingress_replicas=self.ingress_replicas, admin_key=ADMIN_KEY
        )
        self.handle = serve.run(build(config), name=self.name, route_prefix=f"/{self.name}")
        for model in models:
            if least := model.replica_range.min:
                self.wait_for_replicas(model.name, least)

    def wait_for_replicas(self, model, count):
        def has_them():
            return len(self.replicas(model)) == count

        wait_for(has_them, START_TIMEOUT_S, period_s=0.5)
        time.sleep(0.5 * (self.ingress_replicas - 1))  # for the ingress that did not answer

    def __enter__(self):
        return self

    def __exit__(self, *error):
        serve.delete(self.name)


class Fleet(Application):
    """Two ingresses before two replicas of `tiny`, and `elastic`, which starts with none."""

    def __init__(self, model, port, adapter_dir):
        self.adapter_dir = adapter_dir
        self.tiny = ModelConfig(
            model=model,
            served_model_name="tiny",
            replicas=2,
            max_batch_size=64,
            kv_cache_tokens=65536,
            adapter_dir=str(adapter_dir),
        )
        self.elastic = ModelConfig(
            model=model,
            served_model_name="elastic",
            replicas="0:3",
            max_batch_size=2,
            # On two cores the ingresses and the clients are the limit, so however many clients
            # there are, two replicas may hold just four sequences. That must still ask for a third.
            autoscaling={"target_sequences": 1, "upscale_delay_s": 0, "downscale_delay_s": 2},
        )
        super().__init__("beamline", port, self.tiny, self.elastic, ingress_replicas=2)

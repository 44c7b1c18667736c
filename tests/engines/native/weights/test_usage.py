from serve_app.executor.events import Finished
from serve_app.executor.request import Request
from tests.checkpoints import save_tiny_model
from tests.engine import start


def test_the_step_that_ends_the_last_request_has_counted_all_its_experts(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    engine = start(save_tiny_model(tmp_path, "qwen3_moe", **sizes), like_gpu=True)
    before = engine.stats().expert_passes
    engine.add(0, Request((5, 6, 7), 3))
    while not any(isinstance(event, Finished) for event in engine.step()):
        pass
    assert engine.stats().expert_passes - before == 3 * 2  # steps and layers

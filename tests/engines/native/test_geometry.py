from types import SimpleNamespace

import pytest

from serve_app.config import ModelConfig
from serve_app.engines.native.runner.geometry import Geometry


@pytest.mark.parametrize(("wanted", "padded"), [(3, 8), (9, 16), (333, 384), (700, 704)])
def test_a_step_that_scores_a_prompt_has_a_rehearsed_number_of_outputs(wanted, padded):
    geometry = Geometry.choose(ModelConfig(max_batch_size=8), accelerated=True)
    rows = SimpleNamespace(
        num_tokens=700, chunk_sizes=[700], shared_prefixes=[], output_tokens=[699], has_lora=False
    )
    assert geometry.shape_of(rows, wanted).outputs == padded

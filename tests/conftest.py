import pytest
from hypothesis import settings

from tests import checkpoints

pytest_plugins = ["tests.server"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a Ray, a server or an engine go to the same worker."""
    for item in items:
        folder = item.path.parent.name
        # Side by side, two clusters under load starve each other's replicas as they start.
        group = {"kernels": item.path.stem, "cluster": "deployments"}.get(folder, folder)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with a byte-level tokenizer and a chat template."""
    return checkpoints.save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def smollm():
    return checkpoints.real_model(checkpoints.SMOLLM)

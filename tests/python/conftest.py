import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """New for each run. Compiling takes most of the time on a GPU, so the workers of `pytest -n` share it."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASKL_CACHE_DIR", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Tests that need a GPU narrow this with `on_gpu`, so that `-k cuda` selects them too."""
    if request.param == "cuda" and not torch.cuda.is_available():
        if os.environ.get("MASKL_REQUIRE_GPU") == "1":
            pytest.fail("MASKL_REQUIRE_GPU=1, but torch finds no GPU")
        pytest.skip("no GPU")
    return request.param

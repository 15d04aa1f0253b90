"""These tests need vLLM: tools/vllm/run.sh python -m pytest tests/vllm. With its --gpu they run on a GPU."""

import os

import pytest

assert os.environ.get("VLLM_NO_USAGE_STATS") == "1", "run these tests through tools/vllm/run.sh"


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        for name in ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", *({"MASKL_CACHE_DIR"} - set(os.environ))):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        yield

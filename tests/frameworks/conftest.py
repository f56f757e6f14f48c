import multiprocessing
import os

import pytest

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
multiprocessing.set_forkserver_preload(
    ["pytest", "transformers.models.llama.modeling_llama", "transformers.trainer", "peft"]
)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """Folders that hold a tiny Llama, by whether its embeddings are tied."""
    from tests.frameworks.models import llama, tokenizer

    folders = {tied: str(tmp_path_factory.mktemp("llama")) for tied in (False, True)}
    for tied, folder in folders.items():
        llama(tied).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    return folders


@pytest.fixture
def base(bases):
    return bases[False]

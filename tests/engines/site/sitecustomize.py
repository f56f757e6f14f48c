"""Lets the published wheels of vLLM and SGLang start on any CPU. Their processes run this first."""

import importlib.machinery
import os
import sys
import time
from unittest import mock

from anyshard.runtime.imports import after_import


def widen_vllms_platform(module):
    """Later releases have a runner without Triton only for CPUs other than x86."""
    module.CpuPlatform.is_sleep_mode_available = lambda _: True
    if hasattr(module.CpuPlatform, "uses_standalone_cpu_model_runner"):
        module.CpuPlatform.get_cpu_architecture = classmethod(lambda _: module.CpuArchEnum.OTHER)


def share_memory_nodes(module):
    """Later releases want a NUMA node for each data-parallel engine."""
    if hasattr(module, "get_worker_memory_nodes"):
        module.get_worker_memory_nodes = lambda *_, **__: module.get_visible_memory_node()[:1]


class EmptyPackages:
    """Packages that SGLang imports, and that a text model on a CPU doesn't call."""

    names = (
        "sglang.srt.multimodal.exact_gpu_image_preprocess",
        "sgl_kernel",
        "torchvision",
        "soundfile",
        "IPython",
    )

    def find_spec(self, name, path=None, target=None):
        if name.startswith(self.names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def stand_in_for_sglang(module):
    import torch
    import transformers.modeling_utils  # noqa: F401  # which must see that there is no torchvision

    sys.meta_path.insert(0, EmptyPackages())
    torch.ops.sgl_kernel.init_cpu_threads_env = torch.ops.sgl_kernel.initialize = lambda *_: None


def linger_after_replies(module):
    """The client's next request then arrives before the scheduler has put its batch away."""
    reply = module.Scheduler.process_batch_result

    def process_batch_result(*args):
        reply(*args)
        time.sleep(0.05)

    module.Scheduler.process_batch_result = process_batch_result


if os.environ.get("TEST_SGLANG_LINGERS"):
    after_import("sglang.srt.managers.scheduler", linger_after_replies)
after_import("vllm.platforms.cpu", widen_vllms_platform)
after_import("vllm.utils.cpu_resource_utils", share_memory_nodes)
after_import("sglang", stand_in_for_sglang)

"""Every change that anyshard makes to the whole process, in one list.

anyshard is a guest in the user's process. It sets nothing on `Tensor`, `Parameter`, `Module`,
`DTensor` or the dispatcher, and importing it changes nothing. Each patch below is installed by the
feature that needs it, which passes in the code to run. The manual's table and `anyshard doctor` are
made from `ALL`, and a test keeps such changes out of every other file.
"""

from anyshard.patches.kinds import (
    ExitCallbacks,
    ForkCallbacks,
    InPlaceWrapper,
    ListEntries,
    OptimizerHooks,
    Patch,
    Wrappers,
)

_STATE_DICT = "torch.distributed.checkpoint.state_dict"

# For ShardedTensors.

SAFE_GLOBAL = Patch(
    "one of anyshard's functions joins the safe globals of `torch.load`",
    "have `torch.load` open saved ShardedTensors",
    "from the first ShardedTensor, or use of the name `anyshard.ShardedTensor`",
    ["torch.serialization:safe_globals"],
)
FOREACH_TYPES = ListEntries(
    "`ShardedTensor` joins the types that may use `foreach` operators",
    "speed up optimizers and clipping",
    "from the first ShardedTensor",
    [
        "torch.optim.optimizer:_foreach_supported_types",
        "torch.utils._foreach_utils:_foreach_supported_types",
    ],
)
TRUNC_NORMAL = Wrappers(
    "the function behind `nn.init.trunc_normal_` is wrapped",
    "draw the same truncated normal values under every sharding",
    "from the first ShardedTensor",
    ["torch.nn.init:_no_grad_trunc_normal_"],
)
TOTAL_NORM = Wrappers(
    "the function that gives `clip_grad_norm_` its norm is wrapped",
    "clip ShardedTensors with one all-reduce",
    "from the first ShardedTensor on an accelerator",
    ["torch.nn.utils.clip_grad:_get_total_norm"],
)
DISTRIBUTE_TENSOR = InPlaceWrapper(
    "PyTorch's `distribute_tensor` is wrapped",
    "have PyTorch's `distribute_tensor` take anyshard's meshes and placements",
    "from the first ShardedTensor or `anyshard.fully_shard`, once the program has imported DTensor",
    ["torch.distributed.tensor:distribute_tensor"],
)
DTENSOR_FACTORIES = Wrappers(
    "the function behind DTensor's `zeros`, `randn` and the like is wrapped",
    "have DTensor's factories take anyshard's placements",
    "with the wrapper of `distribute_tensor`",
    ["torch.distributed.tensor._api:_dtensor_init_helper"],
)
SAFETENSORS_WRITER = Wrappers(
    "`HuggingFaceStorageWriter.write_data` is wrapped",
    "refuse boxes that `HuggingFaceStorageWriter` would drop",
    "once PyTorch's checkpoints save a ShardedTensor with several boxes on one rank",
    ["torch.distributed.checkpoint:HuggingFaceStorageWriter.write_data"],
)
STATE_DICT_START = Wrappers(
    "the first step of PyTorch's `get_state_dict`, `set_state_dict` and their kin is wrapped",
    "reshard a model for PyTorch's `get_state_dict` and its kin",
    "from the first `fully_shard`, or a ShardedTensor once the program has imported those",
    [f"{_STATE_DICT}:_verify_options"],
)
FULL_STATE_DICTS = Wrappers(
    "four more steps of `get_state_dict` and its kin are wrapped",
    "gather and shard ShardedTensors and scalar DTensors for PyTorch's full state dicts",
    "from the first such call for a full state dict that has one of those",
    [
        f"{_STATE_DICT}:_gather_state_dict",
        f"{_STATE_DICT}:_broadcast_state_dict",
        "torch.distributed._state_dict_utils:_distribute_tensors",
        f"{_STATE_DICT}:_distribute_state_dict",
    ],
)
SCALAR_STAGING = Wrappers(
    "a step of `torch.distributed.checkpoint.async_save` is wrapped",
    "have PyTorch's `async_save` copy scalar DTensors, as it does any other",
    "from the first parameter with no dims that is sharded as a DTensor",
    ["torch.distributed.checkpoint.staging:_create_cpu_state_dict"],
)

# For training.

OPTIMIZER_HOOKS = OptimizerHooks(
    "a hook runs before every optimizer's step, and another after it",
    "drop unsharded parameters that a step makes stale, refuse a step after an abort, and "
    "order a step after a snapshot's copy",
    "while a sharded model exists, and from the first collective or snapshot on an accelerator",
    [
        "torch.optim.optimizer:register_optimizer_step_pre_hook",
        "torch.optim.optimizer:register_optimizer_step_post_hook",
        "torch.compiler:disable",
    ],
)
COMPILE_CACHE_TAG = Patch(
    "the rank is added to `torch.compiler.config.cache_key_tag`",
    "keep a compiled optimizer from being given another rank's shapes by the cache",
    "from the first DTensor parameter whose shard on this rank is shorter than the first rank's",
    ["torch.compiler.config:cache_key_tag"],
)
FSDP2_FUNCTIONS = Patch(
    "PyTorch's `fully_shard` and its two companions are anyshard's, in every module",
    "train with anyshard inside a framework",
    "from `patch_fsdp()` until it is undone",
)
FALLBACK_WARNINGS = Wrappers(
    "the constructors of FSDP1 and DDP are wrapped",
    "warn when a framework passes `fully_shard` by",
    "from `patch_fsdp()` until it is undone",
    [
        "torch.distributed.fsdp:FullyShardedDataParallel.__init__",
        "torch.nn.parallel:DistributedDataParallel.__init__",
    ],
)

# For signals, forks and the end of the process.

CTRL_C = Patch(
    "a handler for SIGINT takes the place of Python's default one, and never of yours",
    "keep ranks from pairing different calls after Ctrl-C",
    "while the process is in a job of several ranks",
)
STOP_SIGNALS = Patch(
    "a handler stands in front of yours for SIGTERM, or for the signals that you choose",
    "let a run save before it ends",
    "while a `CheckpointManager` is open",
)
LOADER_WORKER_SIGNALS = Wrappers(
    "a forked `DataLoader` worker ignores those signals",
    "keep a worker's death from ending the run before it has saved",
    "in the worker, while its parent's `CheckpointManager` is open",
    ["torch.utils.data._utils.signal_handling:_set_worker_signal_handlers"],
)
AFTER_FORK = ForkCallbacks(
    "a function runs in each forked child",
    "drop the parent's sockets, folder locks, pending saves, snapshots and RPC worker there",
    "from the first of those",
)
AT_EXIT = ExitCallbacks(
    "functions run at exit",
    "wait for background calls, collectives and snapshots, and shut down publishers, relays "
    "and RPC",
    "from the first of those",
)

# For RPC, weight sync and inference engines.

DDP_FORWARD = Wrappers(
    "the method that begins DDP's forward is wrapped",
    "know which gradients of distributed autograd DDP must average",
    "from `init_rpc` until `shutdown`",
    ["torch.nn.parallel:DistributedDataParallel._pre_forward"],
)
NESTED_BACKWARD = Wrappers(
    "the function that starts autograd's engine is wrapped",
    "refuse a `backward()` within a distributed backward pass",
    "from the first such pass until RPC is shut down",
    ["torch.autograd:_engine_run_backward"],
)
SWAP_TENSORS = Wrappers(
    "`torch.utils.swap_tensors` is wrapped",
    "notice a loader that swaps tensors",
    "while a pull traces a `loader=`",
    ["torch.utils:swap_tensors"],
)
MODULE_ASSIGNMENTS = Patch(
    "the classes of the target's modules get a `__setattr__`; `nn.Module` itself never does",
    "notice what a loader assigns",
    "while a pull traces a `loader=`",
)
IMPORT_FINDER = Patch(
    "a finder stands first in `sys.meta_path`",
    "register anyshard's backend once vLLM or SGLang has imported its own",
    "in their processes, until they have imported those modules",
)
VLLM_ENGINE = Wrappers(
    "one step of the start of vLLM's `EngineCore` is wrapped",
    "reset caches after an update, and fail requests while weights are half written",
    "in vLLM's processes; it gives three wrappers to an engine with anyshard's backend, and none "
    "to any other",
    ["vllm.v1.engine.core:EngineCore._initialize_kv_caches"],
)
SGLANG_UPDATES = Wrappers(
    "the method behind SGLang's `plugin_weight_update` is wrapped",
    "take updates in SGLang",
    "in SGLang's processes, with no effect on other handlers",
    [
        "sglang.srt.managers.scheduler_components.weight_updater:"
        "SchedulerWeightUpdaterManager.plugin_weight_update"
    ],
)
SGLANG_FORMS = Wrappers(
    "the function by which SGLang finds the layers to repack is wrapped",
    "note the shapes that SGLang's weights have before they are repacked",
    "in SGLang's processes",
    ["sglang.srt.model_loader.loader:_modules_with_quant_method"],
)
TRL_GENERATION = Wrappers(
    "the start of TRL's `VLLMGeneration` is wrapped, and so are its `LLM` and its `VLLMClient`",
    "send TRL's weights to vLLM",
    "from `patch_trl()` until it is undone",
    [
        "trl.generation.vllm_generation:VLLMGeneration._init_vllm",
        "trl.generation.vllm_generation:LLM",
        "trl.generation.vllm_generation:VLLMClient",
    ],
)

ALL: list[Patch] = [value for value in list(globals().values()) if isinstance(value, Patch)]

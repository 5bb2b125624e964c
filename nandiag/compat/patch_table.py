"""Every attribute of torch or Python that nandiag replaces: which, when and why.

`--debug` logs each patch with its reason from here, and a test holds the code to this table.
Each patch is undone when its `ExitStack` closes.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

# "always" includes `nandiag.diagnose`, and "command" does not. "trace" is `run`, `replay --script`,
# `diagnose`, and `watch` while it runs a step again. "device" is `--device`, "go on" is
# `--on-fault skip` or `continue`, and "test" is `replay --script`. "again" is while a step runs
# a second time, which also has the patches of "test" but for `os.open`. "ranks" is `watch`,
# and `--on-fault skip`.
When = Literal[
    "command",
    "diagnose",
    "always",
    "again",
    "probe",
    "trace",
    "watch",
    "device",
    "go on",
    "test",
    "ranks",
]


class Patch(NamedTuple):
    when: When
    targets: tuple[str, ...]  # A module's attribute by its full name, a class's as "Class.name".
    reason: str


def _patch(when: When, targets: str, reason: str) -> Patch:
    return Patch(when, tuple(targets.split()), reason)


def _each(owner: str, names: str) -> str:
    return "".join(f" {owner}.{name} " for name in names.split())


_FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like
    empty_permuted empty_quantized empty_strided eye fft.fftfreq fft.rfftfreq fill full full_like
    hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like
    randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor
    sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor
    tensor tril_indices triu_indices vander zeros zeros_like"""
_NEW = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_CUDA_TYPES = """BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor
    IntTensor LongTensor ShortTensor"""
_CUDA_RUNTIME = """current_device current_stream default_stream get_device_capability
    get_device_name get_device_properties get_rng_state init ipc_collect is_bf16_supported
    mem_get_info memory_stats memory_summary nvtx.mark nvtx.range_pop nvtx.range_push
    reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached
    reset_peak_memory_stats set_device set_per_process_memory_fraction set_rng_state set_stream
    set_sync_debug_mode stream synchronize utilization"""
_GROUPS = "init_process_group new_group barrier"
_CLIPS = "clip_grad_norm_ clip_grad_value_"

PATCHES = (
    _patch(
        "command",
        """torch.distributed.init_process_group torch.distributed.device_mesh.init_process_group
        torch.distributed.distributed_c10d.init_process_group Optimizer.__init__""",
        "a process that the script started is followed once it shows that it trains",
    ),
    _patch("command", "torch.distributed.destroy_process_group", "a launcher may kill it next"),
    _patch("command", "torch.multiprocessing.spawn._wrap", "it hides a worker's error and exit"),
    _patch("command", "sys.exit os._exit", "where and with which status the script exits"),
    _patch("command", "threading.excepthook", "a training thread's error is the script's"),
    _patch(
        "command", "sys.excepthook warnings.formatwarning", "our frames stay out of what is printed"
    ),
    _patch("command", "Popen.__init__ BaseProcess.start", "a stop waits for the script's helpers"),
    _patch("command", "Popen.__init__ os.putenv os.unsetenv", "a child's PYTHONPATH must reach us"),
    _patch(
        "command",
        "Module.__call__ torch.autograd._engine_run_backward",
        "a worker that was handed its optimizer is followed once it trains",
    ),
    _patch("always", "sys.setrecursionlimit sys.getrecursionlimit", "our frames need room too"),
    _patch("always", "Optimizer.zero_grad Module.zero_grad", "the script may drop an update"),
    _patch("always", "gc.freeze", "it hides models and optimizers from the search for them"),
    _patch(
        "diagnose",
        "".join(
            _each(kind, "__init__ __setstate__") for kind in ("Module", "Optimizer", "GradScaler")
        ),
        "what is made inside the block counts, unlike a notebook's earlier models",
    ),
    _patch("go on", "Optimizer.profile_hook_step", "a hook can't keep `step` from running"),
    _patch(
        "test",
        """PyTorchFileWriter.__init__ ScriptModule.save ScriptModule._save_for_mobile
        ScriptFunction.save torch._C._save_jit_module profile.export_chrome_trace torch.from_file
        UntypedStorage.from_file safetensors.serialize_file Tokenizer.save""",
        "it writes a file with no audit event, and the file must be kept first",
    ),
    _patch("test", "Trainer.train Trainer.fit", "it gets the checkpoint for its own resume"),
    _patch("test", "os.open", "its audit event lacks dir_fd"),
    _patch("always", "torch.autograd._engine_run_backward", "every backward pass starts here"),
    _patch("always", "Variable._execution_engine", "Megatron calls the engine itself"),
    _patch(
        "ranks",
        """torch.distributed.init_process_group torch.distributed.device_mesh.init_process_group
        torch.distributed.distributed_c10d.init_process_group
        torch.distributed.distributed_c10d._canonicalize_group_rank""",
        "the ranks open a channel of their own, and must know with whom they exchange tensors",
    ),
    _patch("always", "GradScaler.scale GradScaler.step", "no hook fires for a skipped update"),
    _patch(
        "always",
        "torch.nn.utils.clip_grad._clip_grads_with_norm_ torch.nn.utils.clip_grads_with_norm_",
        "the gradient norm from before clipping",
    ),
    _patch("always", "CUDAGraph.capture_end CUDAGraph.replay", "a replay passes every hook"),
    _patch(
        "always",
        "torch.save torch.serialization.save Module.state_dict safetensors.torch.save_file",
        "state is checked before it is saved",
    ),
    _patch(
        "always",
        _each("_BaseDataLoaderIter", "__next__ _next_index _reset"),
        "each batch and its dataset indices",
    ),
    _patch("always", "inference_mode.__exit__", "it forgets that a mode has joined or left"),
    _patch("always", "torch.export.export", "an export would trace our hooks and modes"),
    _patch("trace", "torch.compile", "a dispatch mode can't see inside fused kernels"),
    _patch(
        "trace", "torch._dynamo.optimize", "within torch.compile, whose wrappers must still run"
    ),
    _patch("trace", "torch.fx.traceback.format_stack", "each autograd node gets its forward line"),
    _patch("trace", "torch.set_anomaly_enabled", "anomaly mode stays on, without its own check"),
    _patch("trace", "Module.__call__", "global hooks get no keyword arguments"),
    _patch("trace", "UntypedStorage.resize_", "FSDP frees weights with no op"),
    _patch(
        "trace",
        "_SingleLevelFunction.apply BackwardCFunction.apply"
        + _each("Tensor", "data_ptr numpy __dlpack__"),
        "the script's own kernels write memory with no op",
    ),
    _patch(
        "trace",
        "torch._library.simple_registry.find_torch_dispatch_rule",
        "its lookup costs every op as much as a small kernel",
    ),
    _patch(
        "always",
        "torch.jit.trace torch.jit.trace_module Tracer.trace",
        "they would record our checks, or fail under a mode",
    ),
    _patch("trace", "torch.tensor torch.as_tensor", "no op shows its cast of Python's numbers"),
    _patch("trace", "Tensor.tolist Tensor.numpy", "the script may give up over what it reads"),
    _patch("trace", "HigherOrderOperator.dispatch", "an older torch wants a rule for each mode"),
    _patch(
        "watch",
        """Module.__call__ torch.compile Function.apply Tensor.backward Optimizer.zero_grad
        Module.zero_grad GradScaler._unscale_grads_ FSDPModule.unshard FSDPModule.reshard"""
        + _each("torch.nn.utils", _CLIPS)
        + _each("torch.nn.utils.clip_grad", _CLIPS),
        "it is logged as one call, and what it calls is not",
    ),
    _patch(
        "probe",
        "torch._functorch.apis.vmap_impl torch._functorch.eager_transforms.grad_and_value_impl",
        "`probe` logs a transform as one call, which its trials can make again",
    ),
    _patch(
        "again",
        "builtins.open io.open torch.save Logger.callHandlers",
        "a step that runs again writes no file and no log",
    ),
    _patch("watch", "torch.load torch.serialization.load", "a rerun must not read the file again"),
    _patch("watch", "torch.utils.swap_tensors", "it refuses a tensor that the call log refers to"),
    _patch(
        "watch",
        "torch._C._nn.binary_cross_entropy torch.multinomial Tensor.multinomial",
        "on a NaN, its device-side assert would take the evidence with it",
    ),
    _patch(
        "watch",
        _each("torch._VF", "lstm gru rnn_tanh rnn_relu"),
        "a rerun needs cuDNN's own dropout state",
    ),
    _patch(
        "device",
        _each("torch", _FACTORIES)
        + _each("Tensor", f"{_NEW} to cuda xpu type pin_memory")
        + _each("torch.cuda", _CUDA_TYPES)
        + """Module.to Module.cuda Module.xpu UntypedStorage.cuda DeviceContext.__init__
        torch.Generator torch.set_default_tensor_type torch.jit.load
        torch.serialization.default_restore_location""",
        "a script can name a device here",
    ),
    _patch(
        "device",
        _each("torch.distributed", _GROUPS)
        + _each("torch.distributed.distributed_c10d", _GROUPS)
        + "DistributedDataParallel.__init__ DeviceMesh.__init__",
        "ranks get the backend and the devices that suit the target",
    ),
    _patch(
        "device",
        _each("torch.cuda", _CUDA_RUNTIME)
        + "Stream.__new__ Event.__new__ device.__init__ Tensor.record_stream",
        "it would raise without a GPU",
    ),
    _patch(
        "device",
        _each("autocast", "__init__ __enter__ __exit__")
        + "torch.amp.autocast_mode._cast GradScaler.__init__",
        "torch would switch mixed precision off, and the bug with it",
    ),
    _patch(
        "device",
        """Module.__call__ Optimizer.add_param_group DistributedDataParallel.__init__
        torch.autograd._engine_run_backward torch.cuda.set_device torch.xpu.set_device""",
        "a script that names no device is moved to an accelerator",
    ),
    _patch(
        "device",
        "torch.backends.mps.is_available"
        + _each("torch.mps", "is_available device_count")
        + _each("torch.xpu", "is_available device_count"),
        "--device cpu hides the accelerators",
    ),
)


def reasons_for(target: str) -> str:
    """Why a target is patched. Some have several reasons, each at its own time."""
    reasons = [f"{patch.reason} ({patch.when})" for patch in PATCHES if target in patch.targets]
    return "; ".join(reasons) or "not in the table of patches"

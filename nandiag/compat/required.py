"""The private names of torch that nandiag uses, and the check that this torch has them all.

Nothing else of nandiag's may import torch before that check. `tests/test_layout.py` holds the
source to these lists.
"""

from __future__ import annotations

import importlib
from types import FunctionType
from typing import Any

OLDEST_TORCH = (2, 6)

# By the module or class that has them. A class has an attribute if one of its methods uses it.
REQUIRED = {
    "torch": """_foreach_copy_ _foreach_norm _has_compatible_shallow_copy_type _neg_view _VF
        _make_per_channel_quantized_tensor _make_per_tensor_quantized_tensor""",
    "torch._C": """_AutoDispatchBelowAutograd _DisableAutocast _DisableFuncTorch
        _ExcludeDispatchKeyGuard _ImperativeEngine _TorchDispatchModeKey _current_autograd_node
        _dispatch_get_all_op_names _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key
        _dispatch_tls_set_dispatch_key_included
        _get_dispatch_mode _get_dispatch_stack_at _get_function_stack_at
        _get_privateuse1_backend_name _group_tensors_by_device_and_dtype _is_any_autocast_enabled
        _is_torch_function_mode_enabled _is_tracing _len_torch_dispatch_stack
        _len_torch_function_stack _pop_torch_dispatch_stack _pop_torch_function_stack
        _push_on_torch_dispatch_stack _push_on_torch_function_stack _set_conj _set_neg
        _get_deterministic_fill_uninitialized_memory _set_deterministic_algorithms
        _set_deterministic_fill_uninitialized_memory
        DisableTorchFunction DispatchKey DispatchKeySet StorageBase TensorBase""",
    "torch._C._FunctionBase": "_sequence_nr",
    "torch._C._dynamo": "eval_frame",
    "torch._C._functorch": """get_unwrapped is_functorch_wrapped_tensor is_legacy_batchedtensor
        peek_interpreter_stack""",
    "torch._C._nn": "binary_cross_entropy",
    "torch._functorch.apis": "vmap_impl",
    "torch._functorch.eager_transforms": "grad_and_value_impl",
    "torch._library.custom_ops.CustomOpDef": "_backward_fn _init_fn",
    "torch._library.simple_registry": "find_torch_dispatch_rule",
    "torch._ops": "HigherOrderOperator",
    "torch._ops.OpOverload": "_op _op_dk _schema",
    "torch.Tensor": """_backward_hooks _base _is_zerotensor _post_accumulate_grad_hooks _values
        _version""",
    "torch.amp.GradScaler": "_growth_tracker _scale _unscale_grads_",
    "torch.amp.autocast_mode": "_cast",
    "torch.amp.autocast_mode.autocast": "_enabled",
    "torch.autograd": "_engine_run_backward _get_sequence_nr",
    "torch.autograd.Variable": "_execution_engine",
    "torch.autograd.function": "_SingleLevelFunction",
    "torch.autograd.function.BackwardCFunction": "_forward_cls",
    "torch.cuda": "_initialized",
    "torch.jit._builtins": "_get_builtin_table",
    "torch.library.Library": "_destroy",
    "torch.multiprocessing.spawn": "_wrap",
    "torch.nn.Module": """_backward_hooks _buffers _compiled_call_impl _forward_hooks
        _forward_pre_hooks _is_replica _modules _non_persistent_buffers_set _parameters""",
    "torch.nn.parallel.DistributedDataParallel": "_run_ddp_forward",
    "torch.nn.utils.clip_grad": "_clip_grads_with_norm_",
    "torch.optim.Optimizer": """_optimizer_step_post_hooks _optimizer_step_pre_hooks
        profile_hook_step""",
    "torch.overrides": "_get_current_function_mode_stack",
    "torch.utils._device": "_device_constructors DeviceContext",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils.data.dataloader._BaseDataLoaderIter": """_auto_collation _collate_fn _dataset
        _index_sampler _next_index _num_yielded _reset""",
    "torch.utils.data._utils.fetch": "_MapDatasetFetcher",
}
# Only some builds of torch have these. The key is a test of the build.
REQUIRED_WITH = {
    "torch.backends.cuda.is_built": {"torch._C": "_cuda_getCurrentRawStream"},
    "torch.distributed.is_available": {
        "torch.distributed.distributed_c10d": "_canonicalize_group_rank _get_default_store _world",
        "torch.distributed.ProcessGroup": "_device_types _get_backend",
        "torch._C._distributed_c10d.Backend": "_get_sequence_number_for_group",
    },
}
# Used where they exist, or only compared with. Their absence breaks nothing.
OPTIONAL = """_FrameAction _FrameExecStrategy _checkpoint_wrapped_module _dataset_fetcher
    _fix_weakref _forward_module _fsdp_wrapped_module _in_order _lazy_call _local_tensor _module
    _optimizer _orig_mod _save_for_mobile _save_jit_module _saved_other _torchdynamo_disable"""


def unsupported() -> str | None:
    """Why nandiag cannot work on this torch, or None if it can."""
    version = _find("torch.__version__")
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TORCH:
        return f"nandiag needs torch {'.'.join(map(str, OLDEST_TORCH))} or newer; this is {version}"
    tables = [REQUIRED, *(table for test, table in REQUIRED_WITH.items() if _find(test)())]
    for path, names in (row for table in tables for row in table.items()):
        owner = _find(path)
        for name in names.split():
            if not _has(owner, name):
                return f"torch {version} lacks {path}.{name}, which nandiag needs. Update nandiag."
    return None


def _find(path: str) -> Any:
    """What a path names, a module first: `torch.multiprocessing.spawn` is also a function."""
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError:
        parent, _, name = path.rpartition(".")
        if not parent:
            raise
        return getattr(_find(parent), name, None)


def _has(owner: Any, name: str) -> bool:
    if hasattr(owner, name):
        return True
    members = vars(owner).values() if isinstance(owner, type) else ()
    methods = [member for member in members if isinstance(member, FunctionType)]
    methods += [method.__wrapped__ for method in methods if hasattr(method, "__wrapped__")]
    return any(name in method.__code__.co_names for method in methods)

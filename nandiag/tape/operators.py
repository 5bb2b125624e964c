"""What the tracer and the tape need to know about each operator."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nandiag.compat import schemas


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their results hold nothing but their operands' values, zeros and scalar arguments.
_MOVERS = _names("""
    abs cat clamp clamp_max clamp_min clone constant_pad_nd diag_embed embedding fill flip full
    full_like gather hardtanh index index_copy index_fill index_select masked_fill masked_scatter
    masked_select max_pool2d_with_indices maximum minimum neg new_full new_ones
    new_zeros ones ones_like relu repeat roll scalar_tensor select_backward select_scatter sigmoid
    sign slice_backward slice_scatter stack take tanh threshold threshold_backward tril triu where
    zero zeros zeros_like
""")
# An intended -inf keeps its meaning through these.
_CARRIERS = (_MOVERS - {"gather", "take"}) | _names("""
    _log_softmax _to_copy add addmm baddbmm copy div index_put lift_fresh mul scatter sub
""")
_FILLERS = _MOVERS | {"_to_copy", "copy", "index_put", "scatter"}
_GATHERS = _names("embedding gather index index_select masked_select take")
_BLANK = _names("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
# They write their first argument without reading it.
_OVERWRITERS = _names("bernoulli copy exponential fill normal random uniform zero")
_UNDECLARED_VIEWS = _names("""
    _efficientzerotensor _unsafe_view unsafe_chunk unsafe_split unsafe_split_with_sizes set resize
    resize_as record_stream is_pinned is_same_size is_contiguous dim size stride numel
    storage_offset sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous
""")
# Their schemas do not say that they update the running statistics.
_HIDDEN_WRITERS = _names("""
    native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index batch_norm
    instance_norm batch_norm_update_stats batch_norm_gather_stats
    batch_norm_gather_stats_with_counts
""")
# By op: how many of its results are for the script. The rest are side outputs, which only its
# backward reads. Kernels pad those with +Inf or leave parts unwritten, so they are never checked.
_MAIN_RESULTS = dict.fromkeys(
    _names("""
        _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
        _scaled_dot_product_cudnn_attention _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_fused_attention_overrideable _efficient_attention_forward
        _flash_attention_forward _cudnn_attention_forward _ctc_loss log_sigmoid_forward
        rrelu_with_noise
    """),
    1,
) | dict.fromkeys(_names("_cudnn_rnn miopen_rnn _lstm_mps"), 3)
# The arguments that hold such side outputs, for an op to fill or for its backward to read.
_SIDE_INPUTS = _names("""
    logsumexp log_alpha buffer noise weight_buf z_state cell_state_fwd layersOutputs
""")
# They draw other numbers in another dtype.
_GENERATORS = _names("""
    bernoulli cauchy exponential geometric log_normal multinomial normal rand rand_like randn
    randn_like uniform
""")
_BOUNDS = _names("clamp clamp_max clamp_min hardtanh nan_to_num")
_ORDERS = _names("p ord")
# On an accelerator these fail by a device-side assert: the first on a NaN, the rest on an index.
_ASSERT_ON_NAN = _names("bernoulli binary_cross_entropy multinomial poisson")
_CAN_ASSERT = _ASSERT_ON_NAN | _names("""
    _assert_async _embedding_bag _embedding_bag_forward_only embedding gather index index_add
    index_copy index_fill index_put _index_put_impl index_reduce index_select masked_scatter
    max_unpool2d max_unpool3d multi_margin_loss multilabel_margin_loss_forward nll_loss_forward
    nll_loss2d_forward put repeat_interleave scatter scatter_add scatter_reduce take
""")
# cuDNN keeps the random state of its dropout in this argument, and each call moves it on.
_RECURRENT = _names("_cudnn_rnn miopen_rnn")
# They reach outside their operands: files, the terminal, or memory beyond a tensor's bounds.
_REFUSED = re.compile(
    "from_file|from_blob|^save$|print|^warn$|^set(_|$)|as_strided|resize|unsafe|reshape_alias|"
    "sparse|nested|lift|seed$|^_cufft|^_test|^_foobar|^_make_|_flatten_weight|"
    "^_backward$|^_copy_from|_batch_dim$|^requires_grad|^retain_grad|pin_memory|^_sobol"
)
_COLLECTIVES = _names("c10d _c10d_functional c10d_functional _c10d_functional_autograd _dtensor")


@dataclass(frozen=True, slots=True, eq=False)
class OpTraits:
    """The facts about one operator, worked out once from its schema and its name."""

    op: Any
    name: str  # "aten._foreach_div_.Scalar"
    base: str  # "div"
    run: Callable[..., Any]
    is_aten: bool  # Any other op may call back into Python.
    silent: bool  # It computes nothing: a view, or bookkeeping.
    composite: bool
    writes: tuple[tuple[int, str], ...]  # The arguments that it writes, by position and name.
    unread: frozenset[str]  # Those of them whose old values it ignores.
    side_inputs: tuple[int, ...]  # The positions of arguments that hold another op's side outputs.
    main_results: int | None  # How many results come before its side outputs, if it has any.
    orders: frozenset[int | str]  # Its norm's order, by position and name. Inf there means "max".
    moves: bool
    fills: bool
    carries: bool
    gathers: bool
    pointwise: bool
    blank: bool
    random: bool
    draws_by_dtype: bool
    bounds: bool  # It can make an Inf finite again, as a clamp does.
    collective: bool
    can_assert: bool  # On an accelerator it can fail in a way that ends all work there.
    asserts_on_nan: bool
    shape_only: bool  # It takes nothing from its operand but the shape, dtype and device.
    replayable: bool  # It may stand on a tape.
    per_tensor: bool  # It treats the items of its lists separately.
    special: bool  # It needs more than the tracer's plainest path.

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The tensors that a call writes, or whatever stands for them in `args`."""
        found: list[Any] = []
        for index, name in self.writes:
            value = args[index] if index < len(args) else kwargs.get(name)
            if type(value) is list:
                found += flatten(value)
            elif value is not None:
                found.append(value)
        return found

    def side_operands(self, args: Sequence[Any]) -> list[Any]:
        """The side outputs among a call's arguments, or whatever stands for them in `args`."""
        return list(flatten(args[index] for index in self.side_inputs if index < len(args)))

    def side_outputs(self, args: Sequence[Any], results: list[Any]) -> list[Any]:
        """The side outputs that a call filled or returned."""
        if self.main_results is None:
            return []
        return self.side_operands(args) + results[self.main_results :]

    def has_nonfinite_scalar(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a call is given a NaN or an Inf as a number to compute with."""
        values = [*args, *kwargs.values()]
        if self.orders:
            values = [v for key, v in (*enumerate(args), *kwargs.items()) if key not in self.orders]
        for value in values:
            if isinstance(value, float) and not math.isfinite(value):
                return True
            if type(value) is list and self.has_nonfinite_scalar(value, {}):
                return True
        return False


def is_refused(packet: str) -> bool:
    return bool(_REFUSED.search(packet))


def flatten(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) is list:
            yield from flatten(value)
        else:
            yield value


def substitute(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """An op's arguments, with every `kind` among them changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is list:
        return [substitute(item, kind, change) for item in value]
    if type(value) is dict:
        return {key: substitute(item, kind, change) for key, item in value.items()}
    return value


def results(value: Any) -> list[Any]:
    """What an op returned, as a flat list."""
    if not isinstance(value, (list, tuple)):
        return [value]
    flat: list[Any] = []
    for item in value:
        flat += results(item) if isinstance(item, (list, tuple)) else (item,)
    return flat


@functools.cache
def traits_of(op: Any) -> OpTraits:
    name = schemas.name(op)
    namespace, packet = name.split(".")[:2]
    aten = namespace == "aten"
    base = packet.removeprefix("_foreach_").removesuffix("_") if aten else name
    arguments = schemas.arguments(op)
    hidden: tuple[str, ...] = ("running_mean", "running_var") if base in _HIDDEN_WRITERS else ()
    hidden += ("dropout_state",) if base in _RECURRENT else ()
    writes = tuple((i, a.name) for i, a in enumerate(arguments) if a.written or a.name in hidden)
    unread = {argument.name for argument in arguments if argument.is_out}
    if base in _OVERWRITERS and writes:
        unread.add("self")
    tags = getattr(op, "tags", ())
    composite = schemas.is_composite(op)
    view = getattr(op, "is_view", False) or torch.Tag.inplace_view in tags
    # A composite "view" such as `to` or `reshape` may well copy and convert.
    silent = (view and not composite and base != "lift_fresh") or base in _UNDECLARED_VIEWS
    silent = silent or namespace in ("profiler", "prim")
    replayable = aten and not silent and not is_refused(packet)
    random = torch.Tag.nondeterministic_seeded in tags
    per_tensor = packet.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"))
    per_tensor = per_tensor and packet.endswith("_")
    return OpTraits(
        op=op,
        name=name,
        base=base,
        run=schemas.direct(op),
        is_aten=aten,
        silent=silent,
        composite=composite,
        writes=writes,
        unread=frozenset(unread),
        side_inputs=tuple(i for i, a in enumerate(arguments) if aten and a.name in _SIDE_INPUTS),
        main_results=_MAIN_RESULTS.get(base),
        orders=frozenset(
            key for i, a in enumerate(arguments) if a.name in _ORDERS for key in (i, a.name)
        ),
        moves=base in _MOVERS,
        fills=base in _FILLERS,
        carries=base in _CARRIERS,
        gathers=base in _GATHERS,
        pointwise=torch.Tag.pointwise in tags,
        blank=base in _BLANK,
        random=random,
        draws_by_dtype=base in _GENERATORS,
        bounds=base in _BOUNDS,
        collective=namespace in _COLLECTIVES,
        replayable=replayable,
        can_assert=base in _CAN_ASSERT,
        asserts_on_nan=base in _ASSERT_ON_NAN,
        shape_only=aten and (base.endswith("_like") or base.startswith("new_")),
        per_tensor=per_tensor,
        special=not replayable
        or composite
        or per_tensor
        or base in _ASSERT_ON_NAN | {"zero", "_local_scalar_dense"},
    )


@functools.cache
def traits_of_kernel(name: str) -> OpTraits:
    """The traits of code that torch does not see. Like `mul`, it may compute or carry a mask."""
    product = traits_of(torch.ops.aten.mul.Tensor)
    return replace(product, op=None, name=name, base=name, pointwise=False, replayable=False)

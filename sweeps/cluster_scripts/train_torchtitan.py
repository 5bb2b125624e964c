"""Trains two layers of torchtitan's Llama 3 debug model with its Trainer and FSDP2, under torchrun.

torchtitan raises an error at a non-finite loss. With --no-assert it does not check.
"""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from common import FAULTY, STEPS, Record, leave
from torch.distributed import pipelining
from torchtitan.tools import utils

# torchtitan is written for torch 2.15. It imports these two, but needs them only for its MoE.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, object)

# torchtitan takes CUDA if it finds no accelerator. Its other modules read these two on import.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    current_device=lambda: 0,
    device_count=lambda: 1,
    empty_cache=lambda: None,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    set_device=lambda device: None,
    synchronize=lambda: None,
)

from torchtitan.components import loss, optim  # noqa: E402
from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.components.tokenizer import BaseTokenizer  # noqa: E402
from torchtitan.config.configs import DebugConfig, TrainingConfig  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention.attention import InnerAttention  # noqa: E402
from torchtitan.models.llama3 import build_model_config  # noqa: E402
from torchtitan.observability.metrics import MetricsProcessor  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

LENGTH = 16


class CausalAttention(InnerAttention):
    """torchtitan's own kernels, FlexAttention and varlen, have no backward pass on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q, k, v, *, attention_metadata, **options):
        heads = [tensor.transpose(0, 1) for tensor in (q, k, v)]
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, **options)
        return mixed.transpose(0, 1)


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, **unused):
        super().__init__()


class RandomTokens(BaseDataLoader):
    """Only the faulty batch has the token 0."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    state_dict = load_state_dict = None

    def __init__(self, config, *, dp_rank, **unused):
        self.rank = dp_rank

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.rank)
        for step in range(STEPS):
            tokens = torch.randint(2, 2048, (LENGTH + 1,), generator=generator)
            if FAULTY and (step, self.rank) == (3, 1):
                tokens[5] = 0
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1],
                labels=tokens[1:],
                positions=torch.arange(LENGTH),
                padding_mask=torch.zeros(LENGTH, dtype=torch.bool),
                loss_token_counts=torch.tensor(LENGTH),
                routing_token_counts=torch.tensor([LENGTH]),
            )


class RecordingTrainer(Trainer):
    def train_step(self, batches):
        super().train_step(batches)
        record.end_step(self.engine.num_completed_steps - 1)


def scale_embeddings(layer, inputs, embeddings):
    variance = (inputs[0] - 1).clamp(max=1).to(embeddings.dtype)
    deviation = variance.sqrt()  # The fault.
    return embeddings / deviation[:, None]


def make_policy(param_dtype_override_fn, **options):
    """torch 2.14 can't give single parameters their own dtype."""
    return torch.distributed.fsdp.MixedPrecisionPolicy(**options)


fsdp.MixedPrecisionPolicy = make_policy
if "--no-assert" in sys.argv:
    torch._assert_async = lambda *args: None

parallelism = ParallelismConfig(data_parallel_shard_degree=2)
llama = build_model_config("debugmodel", parallelism=parallelism, seq_len=LENGTH)
llama.layers = llama.layers[:2]
llama.local_compile_regions = []
for layer in llama.layers:
    layer.attention.inner_attention = CausalAttention.Config()
adamw = optim.AdamW.Config(pattern=".*", lr=0.001)
trainer = RecordingTrainer(
    Trainer.Config(
        model=llama,
        parallelism=parallelism,
        tokenizer=NoTokenizer.Config(),
        dataloader=RandomTokens.Config(),
        loss=loss.ChunkedLossWrapper.Config(
            loss_fn=loss.CrossEntropyLoss.Config(global_vocab_size=llama.vocab_size)
        ),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(optimizers=[adamw]),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=1, min_lr_factor=0.5),
        ),
        training=TrainingConfig(
            steps=STEPS,
            max_context_length=LENGTH,
            num_tokens_per_microbatch_per_dp_rank=LENGTH,
            disable_cuda_graphs=True,
        ),
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed=0),
    )
)
(model,) = trainer.engine.model_parts
for module in model.modules():
    if isinstance(module, torch.distributed.fsdp.FSDPModule):
        module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM.
model.tok_embeddings.register_forward_hook(scale_embeddings, prepend=True)
record = Record(model.parameters)
trainer.train()
record.write()
trainer.close()
leave()

"""Trains with Megatron-Core's DDP, optimizer and schedules in bfloat16, under torchrun."""

import argparse
import functools

import torch
from common import STEPS, Record, batch, leave
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch.nn.functional import mse_loss

MICRO_BATCHES = 2

parser = argparse.ArgumentParser()
parser.add_argument("--layout", choices=["ddp", "zero", "pipeline", "tensor"], required=True)
layout = parser.parse_known_args()[0].layout


def stand_in_for_cuda():
    """Megatron names CUDA where it makes its buffers, and checks tensors by their type's name."""

    def on_cpu(make):
        @functools.wraps(make)
        def make_on_cpu(*args, **options):
            if options.get("device") == "cuda":
                options["device"] = "cpu"
            return make(*args, **options)

        return make_on_cpu

    def type_on_cuda(tensor, *args, get_type=torch.Tensor.type, **options):
        result = get_type(tensor, *args, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.zeros, torch.tensor = on_cpu(torch.zeros), on_cpu(torch.tensor)
    torch.Tensor.type = type_on_cuda
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None


class Stage(MegatronModule):
    """A residual MLP of Megatron's parallel layers. A pipeline has one on each rank."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config):
        super().__init__(config)
        options = {"config": config, "init_method": config.init_method, "bias": True}
        self.up = tensor_parallel.ColumnParallelLinear(8, 16, **options)
        self.down = tensor_parallel.RowParallelLinear(
            16, 8, input_is_parallel=True, skip_bias_add=False, **options
        )
        self.pre_process = parallel_state.is_pipeline_first_stage()
        self.received = None

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, x, variance):
        x = x if self.pre_process else self.received
        hidden = self.up(x)[0].tanh()
        deviation = variance.sqrt()  # The fault.
        return x + self.down(hidden / deviation)[0]


def forward_step(micro_batches, model):
    x, variance, target = next(micro_batches)

    def get_loss(output):
        loss = mse_loss(output[..., :2].float(), target)
        return loss, {"loss": loss.detach().clone()}

    return model(x.bfloat16(), variance.bfloat16()), get_loss


stand_in_for_cuda()
torch.distributed.init_process_group("gloo")
sizes = {
    "pipeline_model_parallel_size": 2 if layout == "pipeline" else 1,
    "tensor_model_parallel_size": 2 if layout == "tensor" else 1,
}
parallel_state.initialize_model_parallel(**sizes)
torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
config = TransformerConfig(
    num_layers=2,
    hidden_size=8,
    num_attention_heads=2,
    bf16=True,
    params_dtype=torch.bfloat16,
    pipeline_dtype=torch.bfloat16,
    use_cpu_initialization=True,
    deallocate_pipeline_outputs=True,
    finalize_model_grads_func=finalize_model_grads,
    **sizes,
)
is_sharded = layout == "zero"
ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=is_sharded)
model = DistributedDataParallel(config, ddp, Stage(config))
config.no_sync_func = model.no_sync
adam = OptimizerConfig(
    lr=0.01,
    bf16=True,
    params_dtype=torch.bfloat16,
    clip_grad=1.0,
    use_distributed_optimizer=is_sharded,
)
optimizer = get_megatron_optimizer(adam, [model])

record = Record(model.parameters)
for step in range(STEPS):
    # The ranks that share a model get the same samples. The variance is each rank's own.
    x, _, target = batch(step, parallel_state.get_data_parallel_rank())
    _, variance, _ = batch(step, torch.distributed.get_rank())
    fields = [field[:, None].chunk(MICRO_BATCHES) for field in (x, variance, target)]
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=zip(*fields),
        model=[model],
        num_microbatches=MICRO_BATCHES,
        seq_length=len(x) // MICRO_BATCHES,
        micro_batch_size=1,
    )
    optimizer.step()
    record.end_step(step)
record.write()
leave()

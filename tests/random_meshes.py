"""Four ranks train one seeded job after another, and write down what their collectives gave.

    python random_meshes.py FIRST_SEED LAST_SEED healthy|faulty|guarded

"guarded" has the fault too, and leaves its update out on the ranks that share the model.
"""

import gc
import os
import random
import sys
import warnings
from datetime import timedelta
from typing import NamedTuple

import rank_exit
import torch
import torch._dynamo  # Or each rank would import it.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

RANKS, STEPS = 4, 5
KINDS = ("ddp", "fsdp1", "fsdp2", "gathers", "averages", "pipeline")


class Plan(NamedTuple):
    kind: str
    replicas: int  # Of each model or stage. The mesh's other axis has the rest.
    extra_updates: list  # For each row of the mesh, in each step.
    micro_batches: int
    rank: int
    step: int
    fault: str
    breaks_off: int  # The rank whose forward pass can't run twice, or -1.


def plan_of(seed):
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    replicas = draw.choice([1, 2] if kind == "pipeline" else [2, 4])
    extra = [draw.randrange(3) for _ in range(RANKS // replicas)]
    where = draw.randrange(RANKS), draw.randrange(1, STEPS)
    fault = draw.choice(["forward", "backward", "loss"])
    breaks_off = draw.choice([-1, draw.randrange(RANKS)])
    return Plan(kind, replicas, extra, draw.choice([1, 3]), *where, fault, breaks_off)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shard, group):
        ctx.group, parts = group, [torch.empty_like(shard) for _ in range(group.size())]
        dist.all_gather(parts, shard, group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.clone()
        dist.all_reduce(total, group=ctx.group)
        return total.chunk(ctx.group.size())[ctx.group.rank()], None


class Sharded(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group, self.shard = group, nn.Parameter(torch.randn(4 // group.size(), 4) / 2)

    def forward(self, x):
        return x @ Gather.apply(self.shard, self.group)


class Net(nn.Module):
    def __init__(self, layer, stream):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.first, self.second, self.stream = layer(), layer(), stream

    def forward(self, x, fault):
        x = self.first(x).tanh()
        if self.stream:
            next(self.stream)
        x = (x - 9).log() if fault == "forward" else x
        # Only the first element gets a bad gradient, and so only one shard.
        root = (self.scale[0].abs() * (fault != "backward")).sqrt()
        return self.second(x) + root


def wrapped(plan, mesh, rank):
    group = mesh.get_group()
    layer = (lambda: Sharded(group)) if plan.kind == "gathers" else (lambda: nn.Linear(4, 4))
    net = Net(layer, (n for n in range(999)) if rank == plan.breaks_off else None)
    if plan.kind == "ddp":
        return nn.parallel.DistributedDataParallel(net, process_group=group)
    if plan.kind == "fsdp1":
        options = {"process_group": group, "device_id": torch.device("cpu")}
        net.second = FullyShardedDataParallel(net.second, use_orig_params=True, **options)
        return FullyShardedDataParallel(net, use_orig_params=True, **options)
    for part in (net.first, net.second, net) if plan.kind == "fsdp2" else ():
        fully_shard(part, mesh=mesh)
    return net


def one_pass(plan, model, stages, fault):
    """A pipeline's stage gets its input from the stage before, and its gradient from the next."""
    is_stage = plan.kind == "pipeline"
    place, last = (stages.rank(), stages.size() - 1) if is_stage else (0, 0)
    x = torch.randn(8, 4)
    if place > 0:
        x = torch.empty(8, 4)
        dist.recv(x, group=stages, group_src=place - 1)
        x.requires_grad_()
    if plan.kind == "fsdp2" and plan.micro_batches == 1:
        model.second.unshard()  # As torchtitan does for its loss.
    y = model(x, fault)
    if place < last:
        gradient = torch.empty(8, 4)
        dist.send(y.detach(), group=stages, group_dst=place + 1)
        dist.recv(gradient, group=stages, group_src=place + 1)
        y.backward(gradient)
    else:
        (y.square().mean() + torch.tensor(float(fault != "loss")).log()).backward()
    if place > 0:
        dist.send(x.grad, group=stages, group_dst=place - 1)


def train(seed, rank, mode, note):
    plan = plan_of(seed)
    shape = (RANKS // plan.replicas, plan.replicas)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("rows", "replicas"))
    row, is_pipeline = rank // plan.replicas, plan.kind == "pipeline"
    if is_pipeline and plan.fault == "loss":
        plan = plan._replace(rank=RANKS - 1)
    torch.manual_seed(seed)
    model = wrapped(plan, mesh["replicas"], rank)
    weights = list(model.parameters())
    # A stage has its own number of optimizers, and any other row its own number of updates.
    parts = 1 + plan.extra_updates[row] * is_pipeline
    optimizers = [torch.optim.AdamW(weights[part::parts], 0.01) for part in range(parts)]
    torch.manual_seed(rank)
    for step in range(STEPS):
        for update in range(1 + plan.extra_updates[row] * (not is_pipeline)):
            is_bad = mode != "healthy" and (step, update) == (plan.step, 0)
            for number in range(plan.micro_batches):
                fault = plan.fault if is_bad and (rank, number) == (plan.rank, 0) else None
                one_pass(plan, model, mesh.get_group("rows"), fault)
            for weight in weights if plan.kind in ("averages", "pipeline") else ():
                dist.all_reduce(weight.grad, group=mesh.get_group("replicas"))
            shares_fault = is_bad and (is_pipeline or row == plan.rank // plan.replicas)
            for optimizer in optimizers:
                if not (mode == "guarded" and shares_fault):
                    optimizer.step()
            model.zero_grad()
        local = [getattr(weight, "to_local", weight.detach)().flatten() for weight in weights]
        total = torch.cat(local).detach().double().sum()
        own = total.item()
        dist.all_reduce(total)
        note(f"{seed} {plan.kind} step {step}: {own!r}, all ranks {total.item()!r}")
    if mode == "healthy":
        groups = (dist.group.WORLD, *mesh.get_all_groups())
        note(f"{seed} collectives: {[group._get_sequence_number_for_group() for group in groups]}")


def main(rank, seeds, mode, store):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), RANKS, rank)
    with open(f"{rank}.txt", "w", buffering=1) as file:
        for seed in seeds:
            train(seed, rank, mode, lambda text: print(text, file=file))
            gc.collect()
    dist.barrier()
    rank_exit.leave()


if __name__ == "__main__":
    gc.freeze()
    given = range(int(sys.argv[1]), int(sys.argv[2]) + 1), sys.argv[3]
    store = os.path.abspath(f"store-{os.getpid()}")
    torch.multiprocessing.start_processes(main, (*given, store), RANKS, start_method="fork")

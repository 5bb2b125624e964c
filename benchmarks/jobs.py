"""Train one of the usual GPU jobs for eight steps: jobs.py NAME DEVICE [--large] [--fault PHASE].

A name is a function below, then its variations, as in `gpt_compiled_graphs`. A fault comes at step
5, in the layer `trip`. `overhead.py` can time all but those that a trainer runs.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from workloads import Block, Workload

FAULT_STEP, STEPS = 5, 8


class Trip(nn.Module):
    """Makes a NaN in the forward or the backward pass while its gate is 0."""

    def __init__(self, phase: str) -> None:
        super().__init__()
        self.phase = phase
        self.register_buffer("gate", torch.ones(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.phase == "forward":
            return x * self.gate / self.gate
        return x + 1e-3 * ((x.sin() + 2) * self.gate).sqrt()


class Job:
    """A job's settings, and the pieces that all jobs share."""

    def __init__(self, name: str, device: str, large: bool, fault: str | None = None) -> None:
        self.kind, *self.variations = name.split("_")
        self.device, self.large = device, large
        self.trip = Trip(fault).to(device) if fault else None

    def plant(self, parent: nn.Module, name: str) -> None:
        """Put the fault, if there is one, after this child."""
        if self.trip:
            both = nn.Sequential(getattr(parent, name))
            both.add_module("trip", self.trip)
            setattr(parent, name, both)

    def begin_step(self, step: int) -> None:
        if self.trip:
            self.trip.gate.fill_(float(step != FAULT_STEP))

    def tokens(self, words: int, rows: int = 8) -> torch.Tensor:
        return torch.randint(words, (rows, 1024) if self.large else (2, 128), device=self.device)

    def training(
        self,
        model: nn.Module,
        loss_of: Callable[[], torch.Tensor],
        optimizers: list[torch.optim.Optimizer] | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Workload:
        """Build a step with autocast and clipping, and with a GradScaler for float16."""
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizers = optimizers or [torch.optim.AdamW(trained, 1e-4, fused=True)]
        scaler = torch.amp.GradScaler(self.device, 256.0, enabled=dtype == torch.float16)

        def step() -> torch.Tensor:
            with torch.autocast(self.device, dtype, enabled=dtype != torch.float32):
                loss = loss_of()
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(trained, 1.0)
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
            return loss.detach()

        return Workload(model, step)

    def workload(self) -> Workload:
        return LOOPS[self.kind](self)

    def train(self) -> float:
        """Train to the end, and return a loss."""
        if self.kind in TRAINERS:
            return TRAINERS[self.kind](self)
        workload = self.workload()
        for step in range(STEPS):
            self.begin_step(step)
            loss = workload.step().item()
        return loss


class GPT(nn.Module):
    """GPT-2-small's shape if the job is large. It returns its loss."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.words, width, heads, depth = (50304, 768, 12, 12) if job.large else (512, 128, 2, 3)
        self.embed = nn.Embedding(self.words, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, self.words, bias=False)
        for block in self.blocks:
            block.mlp.append(nn.Dropout(0.1))
        job.plant(self.blocks[1], "mlp")

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.norm(self.blocks(self.embed(tokens))))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def gpt(job: Job) -> Workload:
    """Train a GPT. Its variations are flex, fsdp, ddp, compiled, graphs, muon and fp16."""
    model = call = GPT(job).to(job.device)
    optimizers = None
    if "flex" in job.variations:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        length = job.tokens(model.words).shape[1]
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length, job.device)
        for block in model.blocks:
            block.attend = functools.partial(torch.compile(flex_attention), block_mask=mask)
    if {"fsdp", "ddp"} & set(job.variations):
        backend, store = "gloo" if job.device == "cpu" else "nccl", torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    if "fsdp" in job.variations:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = torch.distributed.init_device_mesh(job.device, (1,))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for part in [*model.blocks, model]:
            fully_shard(part, mesh=mesh, mp_policy=policy)
    if "ddp" in job.variations:
        call = nn.parallel.DistributedDataParallel(model)
    if "compiled" in job.variations:
        call = torch.compile(call, mode="reduce-overhead" if "graphs" in job.variations else None)
    if "muon" in job.variations:
        matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
        rest = [p for p in model.parameters() if all(p is not m for m in matrices)]
        optimizers = [torch.optim.Muon(matrices, 1e-3), torch.optim.AdamW(rest, 1e-4)]
    dtype = torch.float16 if "fp16" in job.variations else torch.bfloat16
    return job.training(model, lambda: call(job.tokens(model.words)), optimizers, dtype)


def _llama(job: Job) -> nn.Module:
    """Build a Llama, with 1.1 billion parameters if the job is large."""
    import transformers

    sizes = {
        "vocab_size": (512, 32000),
        "hidden_size": (128, 2048),
        "intermediate_size": (256, 5632),
        "num_hidden_layers": (3, 22),
        "num_attention_heads": (2, 32),
        "num_key_value_heads": (1, 4),
    }
    family = transformers.MixtralConfig if "moe" in job.variations else transformers.LlamaConfig
    config = family(**{key: pair[job.large] for key, pair in sizes.items()}, use_cache=False)
    dtype = torch.bfloat16 if {"lora", "moe"} & set(job.variations) else torch.float32
    with torch.device(job.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    job.plant(model.model.layers[1], "post_attention_layernorm")
    if "lora" in job.variations:
        import peft

        model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], lora_dropout=0.05)
        model = peft.get_peft_model(model, lora)
    return model.train()


def llama(job: Job) -> Workload:
    """Train a Llama on batches with left padding. Its variations are lora and moe."""
    model = _llama(job)

    def loss() -> torch.Tensor:
        ids = job.tokens(model.config.vocab_size, rows=4)
        mask = torch.ones_like(ids)
        mask[0, :40] = 0
        labels = ids.masked_fill(mask == 0, -100)
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    return job.training(model, loss)


def resnet(job: Job) -> Workload:
    """Train a ResNet with channels last, in float16 on a GPU."""
    import torchvision

    model = torchvision.models.resnet50() if job.large else torchvision.models.resnet18()
    job.plant(model, "layer2")
    model = model.to(job.device, memory_format=torch.channels_last)
    rows, side = (128, 224) if job.large else (8, 32)
    images = torch.randn(rows, 3, side, side).to(job.device, memory_format=torch.channels_last)
    labels = torch.randint(1000, (rows,), device=job.device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    dtype = torch.float32 if job.device == "cpu" else torch.float16
    return job.training(model, lambda: F.cross_entropy(model(images), labels), [optimizer], dtype)


class Speech(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.front, self.head = nn.Linear(40, 64), nn.Linear(128, 20)
        self.lstm = nn.LSTM(64, 64, 2, dropout=0.2, bidirectional=True)
        job.plant(self, "front")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.front(x))[0]).log_softmax(-1)


def speech(job: Job) -> Workload:
    """Train an LSTM with CTC, on pinned batches from a DataLoader's workers."""
    model = Speech(job).to(job.device)
    data = torch.utils.data.TensorDataset(torch.randn(256, 50, 40), torch.randint(1, 20, (256, 7)))
    pinned = job.device != "cpu"
    loader = torch.utils.data.DataLoader(data, 8, shuffle=True, num_workers=2, pin_memory=pinned)
    batches = (batch for _ in itertools.count() for batch in loader)

    def loss() -> torch.Tensor:
        x, y = (tensor.to(job.device, non_blocking=True) for tensor in next(batches))
        return F.ctc_loss(model(x.transpose(0, 1)), y, [50] * 8, [7] * 8)

    return job.training(model, loss, dtype=torch.float32)


def trainer(job: Job) -> float:
    """Train a Llama under Hugging Face's Trainer, which accumulates gradients and saves."""
    import transformers

    class BeginStep(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            job.begin_step(state.global_step)

    model = _llama(job)
    rows = torch.randint(model.config.vocab_size, (64, 128))
    args = transformers.TrainingArguments(
        "trainer-out",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=4,
        use_cpu=job.device == "cpu",
        bf16=job.device != "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in rows]
    fitting = transformers.Trainer(model, args, train_dataset=data, callbacks=[BeginStep()])
    return fitting.train().training_loss


def lightning(job: Job) -> float:
    """Train a GPT under Lightning, in mixed precision."""
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.gpt = GPT(job)

        def training_step(self, batch, index):
            job.begin_step(index)
            loss = self.gpt(batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4)

    options = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "logger": False}
    fitting = Trainer(accelerator=job.device, devices=1, max_epochs=1, **options)
    fitting.fit(Module(), torch.utils.data.DataLoader(torch.randint(512, (2 * STEPS, 128)), 2))
    return fitting.callback_metrics["loss"].item()


LOOPS = {make.__name__: make for make in (gpt, llama, resnet, speech)}
TRAINERS = {train.__name__: train for train in (trainer, lightning)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--large", action="store_true", help="at its real size")
    parser.add_argument("--fault", choices=["forward", "backward"])
    torch.manual_seed(0)
    job = Job(**vars(parser.parse_args()))
    print("RESULT", job.train())
    if job.device == "cuda":
        print(f"PEAK {torch.cuda.max_memory_allocated() >> 20:,} MiB")


if __name__ == "__main__":
    main()

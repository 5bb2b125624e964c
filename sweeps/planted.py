"""Plant faults in real architectures, so that the answer is known by construction.

Each trial trains a model for a few steps. At a random step, a hook on a random layer makes a NaN or
an Inf in forward or in backward, or the learning rate turns NaN. `run` and `watch` must each name
that step, layer and phase; without the plant they must raise no alarm.
"""

from __future__ import annotations

import argparse
import collections
import gc
import math
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import nn

from nandiag.diagnosis import Diagnosis
from nandiag.engine.block import Block
from nandiag.protocol import ScriptRequest
from sweeps.architectures import ARCHITECTURES, Built

STEPS = 4


@dataclass(frozen=True)
class Plant:
    step: int
    phase: str
    layer: str | None
    kind: str

    def spoil(self, output: torch.Tensor) -> torch.Tensor:
        """Honest arithmetic on finite values: no constant NaN or Inf is written."""
        zero = output * 0
        if self.phase == "forward":
            return output + ((zero - 1).log() if self.kind == "nan" else (zero + 1e3).exp())
        return output + (zero.square().sqrt() if self.kind == "nan" else zero.sqrt())


def first_tensor(output: Any) -> torch.Tensor | None:
    first = output[0] if type(output) is tuple and output else output
    return first if isinstance(first, torch.Tensor) and first.requires_grad else None


def layers_that_matter(model: nn.Module, loss_of: Callable[[], torch.Tensor]) -> list[str]:
    """The layers whose output gets a gradient: a plant anywhere else harms nothing."""
    found: dict[str, None] = {}

    def hook(name: str) -> Callable[..., None]:
        def note(module: nn.Module, inputs: Any, output: Any) -> None:
            if (tensor := first_tensor(output)) is not None:
                tensor.register_hook(
                    lambda g: found.update({name: None}) if g is not None and g.any() else None
                )

        return note

    handles = [m.register_forward_hook(hook(name)) for name, m in model.named_modules() if name]
    loss_of().backward()
    model.zero_grad()
    for handle in handles:
        handle.remove()
    return list(found)


def arm(model: nn.Module, plant: Plant | None, step: Callable[[], int]) -> None:
    if plant is None or plant.layer is None:
        return
    module = model.get_submodule(plant.layer)
    forward = module.forward

    def spoiled(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if step() != plant.step or (tensor := first_tensor(output)) is None:
            return output
        return (plant.spoil(tensor), *output[1:]) if type(output) is tuple else plant.spoil(tensor)

    module.forward = spoiled


def train_in_a_loop(name: str, seed: int, plant: Plant | None, block: Block) -> None:
    torch.manual_seed(seed)
    model, loss_of = ARCHITECTURES[name]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    step = 0
    arm(model, plant, lambda: step)
    with block:
        for step in range(STEPS):
            loss = loss_of()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if plant and plant.phase == "optimizer" and step == plant.step:
                optimizer.param_groups[0]["lr"] = math.nan
            optimizer.step()


def pretrained() -> tuple[nn.Module, list[dict[str, torch.Tensor]]]:
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    return model, [{"input_ids": row, "labels": row} for row in torch.randint(50000, (STEPS, 8))]


def pretrained_with_loss() -> Built:
    model, data = pretrained()
    return model, lambda: model(**{key: row[None] for key, row in data[0].items()}).loss


def train_under_trainer(name: str, seed: int, plant: Plant | None, block: Block) -> None:
    torch.manual_seed(seed)
    model, data = pretrained()

    class SpoilRate(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            if plant and plant.phase == "optimizer" and state.global_step == plant.step:
                more["optimizer"].param_groups[0]["lr"] = math.nan

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        arguments = hf.TrainingArguments(
            folder, per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, **quiet
        )
        trainer = hf.Trainer(model, arguments, train_dataset=data, callbacks=[SpoilRate()])
        trainer.remove_callback(hf.PrinterCallback)
        arm(model, plant, lambda: trainer.state.global_step)
        with block:
            trainer.train()


def diagnose(name: str, command: Any, seed: int, plant: Plant | None) -> Diagnosis:
    block = Block(ScriptRequest(command))
    gc.freeze()  # The search for models need not wade through the libraries' objects.
    try:
        (train_under_trainer if name == "distilgpt2" else train_in_a_loop)(name, seed, plant, block)
    finally:
        gc.unfreeze()
    return block.answer.diagnosis


def choose_plant(layers: list[str], draw: random.Random) -> Plant:
    phase = draw.choices(["forward", "backward", "optimizer"], [5, 5, 1])[0]
    layer = None if phase == "optimizer" else draw.choice(layers)
    return Plant(draw.randrange(STEPS), phase, layer, draw.choice(["nan", "inf"]))


def sweep(names: list[str], trials: int, seed: int) -> collections.Counter[str]:
    """`trials` for each architecture. Prints each miss."""
    counts: collections.Counter[str] = collections.Counter()
    for name in names:
        draw = random.Random(f"{seed} {name}")
        torch.manual_seed(seed)
        layers = layers_that_matter(*ARCHITECTURES.get(name, pretrained_with_loss)())
        plants = [None, *(choose_plant(layers, draw) for _ in range(trials))]
        for index, plant in enumerate(plants):
            for command in ("run", "watch"):
                found = diagnose(name, command, seed + index, plant)
                origin = found.fault and found.fault.origin
                answer = origin and (origin.step, origin.phase, origin.layer)
                right = (
                    answer == (plant.step, plant.phase, plant.layer)
                    if plant
                    else found.verdict == "clean"
                )
                kind = "planted" if plant else "unplanted"
                counts[f"{command}, {kind}: {'right' if right else 'WRONG'}"] += 1
                if not right:
                    print(
                        f"{name} {command} {plant}: {found.verdict} {answer} {found.notes}",
                        flush=True,
                    )
        gc.collect()
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--trials", type=int, default=40, help="for each small architecture")
    parser.add_argument("--pretrained", type=int, default=6, help="trials on distilgpt2")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    counts = sweep(options.names, options.trials, options.seed)
    if options.pretrained:
        counts += sweep(["distilgpt2"], options.pretrained, options.seed)
    for line, count in sorted(counts.items()):
        print(f"{line}: {count}")
    return int(any("WRONG" in line for line in counts))


if __name__ == "__main__":
    sys.exit(main())

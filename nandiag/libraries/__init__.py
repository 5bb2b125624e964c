"""What nandiag knows about single libraries. The rest asks these questions, and names none."""

from nandiag.libraries.deepspeed import loss_scale, skipped_steps, takes_gradients
from nandiag.libraries.keras import is_whole_path, named_children, only_infers_shapes
from nandiag.libraries.megatron import moved_gradient
from nandiag.libraries.trainers import (
    batches_done,
    caveat_of_resume,
    global_step,
    resume_from,
    trainer_classes,
)
from nandiag.libraries.transformers import setting_for

__all__ = [
    "batches_done",
    "caveat_of_resume",
    "global_step",
    "is_whole_path",
    "loss_scale",
    "moved_gradient",
    "named_children",
    "only_infers_shapes",
    "resume_from",
    "setting_for",
    "skipped_steps",
    "takes_gradients",
    "trainer_classes",
]

"""What the model calls since the last backward pass were for."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


class ForwardPass:
    """Tells a loss in evaluation from one in training, and an empty batch from a real one."""

    def __init__(self) -> None:
        self.begin_anew()

    def begin_anew(self) -> None:
        self.trains = False
        self.evaluating = False  # What runs now works on the results of a model in evaluation.
        self.on_unwritten_memory = False  # The latest model call was, as to infer shapes.
        self._evaluates = self._has_rows = self._has_no_rows = False

    @property
    def is_empty(self) -> bool:
        """Whether no model that trains was given a single row."""
        return self._has_no_rows and not self._has_rows

    @property
    def is_evaluation(self) -> bool:
        """Whether models were called, and none to train it, as for a saliency map."""
        return self._evaluates and not self.trains

    def training_call_begins(self, inputs: Sequence[Tensor], on_unwritten_memory: bool) -> None:
        self.trains, self.evaluating, self.on_unwritten_memory = True, False, on_unwritten_memory
        if self._has_rows:
            return
        sizes = [tensor.numel() for tensor in inputs if tensor.dim()]
        self._has_rows = any(sizes)
        self._has_no_rows |= bool(sizes)

    def evaluation_call_begins(self, on_unwritten_memory: bool) -> None:
        self.evaluating, self.on_unwritten_memory = False, on_unwritten_memory
        self._evaluates = True

    def evaluation_call_ended(self) -> None:
        """A teacher or a target network that runs in the middle of training is no evaluation."""
        self.evaluating = not (self.trains or self.on_unwritten_memory)

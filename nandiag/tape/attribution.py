"""Follow every non-finite element through a tape, to see which origin really does the harm.

No op's indexing is modelled here. An op whose operands hold several origins is simply run again,
with all but one of them patched to a finite value.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from nandiag import harm
from nandiag.diagnosis import Event, Kind
from nandiag.tape.interpreter import Interpreter, Unrunnable
from nandiag.tape.ops import Carried, Check, Leaf, Op, Tape
from nandiag.tape.owners import Owners
from nandiag.tape.provenance import Origin, Provenance, earliest, start
from nandiag.tape.refs import TensorRef
from nandiag.tape.trials import Trials
from nandiag.tensors import stats
from nandiag.tensors.stats import INEXACT, bad_elements, first_true

_MOST_RIVALS = 8
_SECONDS = 20.0  # After this, the earliest origin is blamed without proof.


@dataclass(frozen=True)
class Trail:
    """One op on an origin's way, linked to the one before."""

    entry: int
    output: int
    kind: Kind
    element: tuple[int, ...]  # The first that is this origin's, and of this kind.
    bad: int
    size: tuple[int, ...]
    rows: tuple[int, ...] | None  # Of its first dimension, if that is as long as the batch.
    met: frozenset[Origin]
    before: Trail | None


@dataclass(frozen=True)
class Hit:
    mark: Check
    names: tuple[str, ...]
    provenances: list[Provenance]
    trails: dict[Origin, Trail]


class Attribution:
    """Runs a tape, and keeps the origin of every non-finite element on the way."""

    def __init__(self, tape: Tape, interpreter: Interpreter) -> None:
        self.hits: list[Hit] = []
        self.doubted: set[Origin] = set()  # Blamed somewhere without proof.
        self.leaf_of: dict[Origin, Leaf] = {}
        self._tape, self._interpreter, self._owners = tape, interpreter, Owners()
        self._trails: dict[int, dict[Origin, Trail]] = {}
        self._origins: dict[int, Origin] = {}
        self._carried: dict[object, Origin] = {}
        self._seen: set[TensorRef] = set()
        self._deadline = time.monotonic() + _SECONDS

    def run(self) -> None:
        for index, entry in enumerate(self._tape.entries):
            side = entry.traits.side_operands(entry.args) if type(entry) is Op else []
            for view in entry.reads:
                if view not in side:
                    self._take_in(view, index)
            if isinstance(entry, Check):
                self._check(entry)
            else:
                self._step(index, entry)
            for storage in self._interpreter.release(index):
                self._owners.release(storage)
                self._trails.pop(storage, None)

    def _take_in(self, view: TensorRef, index: int) -> None:
        """Give an owner to the non-finite values that a leaf brings along."""
        leaf = self._tape.leaves.get(view.storage)
        if leaf is None or view in self._seen or view.dtype not in INEXACT:
            return
        self._seen.add(view)
        tensor = self._interpreter.tensor(view)
        kind = stats.kind_of(tensor)
        if kind is None or leaf.literal:
            return
        unowned = bad_elements(tensor) & (self._owners.of(view, tensor) == 0)
        if not unowned.any():
            return
        carried = next((c for c in leaf.carried if c.view == view), None)
        if carried and carried.nature != "arrived":
            provenance = self._carry(carried, index)
        else:
            meant = harm.looks_written(tensor, kind)
            site = carried.origin if carried else leaf.arrival
            provenance = start(
                Origin(2 * index - 1, site, kind, "written" if meant else "arrived", None, view)
            )
            if carried and carried.dated:
                provenance = replace(provenance, entered=site.step)
        if provenance is None:  # Its origin ran again and stayed finite, so these values are stale.
            view.once(tensor).nan_to_num_(0.0, 0.0, 0.0)
            return
        self.leaf_of.setdefault(provenance.origin, leaf)
        self._owners.assign(view, tensor, unowned, provenance)

    def _carry(self, carried: Carried, index: int) -> Provenance | None:
        def origin_at(event: Event, serial: int) -> Origin:
            new = Origin(serial, event, event.kind, carried.nature, event.op, carried.view)
            return self._carried.setdefault(event, new)

        origin: Origin | None = origin_at(carried.origin, index - len(self._tape.entries))
        if carried.made_by is not None and carried.made_by < index:
            origin = self._origins.get(carried.made_by)
        if origin is None:
            return None
        if carried.rivals:
            self.doubted.add(origin)
        first_nan = origin if origin.kind == "nan" else None
        if carried.first_nan and not first_nan:
            first_nan = origin_at(carried.first_nan, 2 * index - 1)
        return Provenance(origin, first_nan, entered=carried.origin.step if carried.dated else None)

    def _step(self, index: int, op: Op) -> None:
        interpreter, owners = self._interpreter, self._owners
        written = {view.storage for view in op.written}
        tainted = {}
        for view in op.reads:
            if view.dtype in INEXACT and owners.has(view.storage):
                owner = owners.of(view, interpreter.tensor(view))
                if owner.any():
                    tainted[view] = owner.clone() if view.storage in written else owner
        before = {
            v: interpreter.tensor(v).clone() for v in op.reads if tainted and v.storage in written
        }
        outputs = interpreter.step(op)
        traits = op.traits
        side = traits.side_outputs(op.args, op.results)
        kinds = [None if v in side else stats.kind_of(t) for v, t in zip(op.outputs, outputs)]
        for view, output in zip(op.outputs, outputs):
            owners.clear(view, output)
        if not any(kinds):
            return
        incoming = earliest(p for owner in tainted.values() for p in owners.provenances(owner))
        kind: Kind = "nan" if "nan" in kinds else "inf"
        literal = any(self._is_bad_literal(view) for view in op.reads)
        constant = not incoming and (literal or traits.has_nonfinite_scalar(op.args, op.kwargs))
        nature = harm.nature_of(
            kind, from_constant=constant, fills=traits.fills, in_optimizer=bool(op.optimizer)
        )
        origin = Origin(2 * index, op.site, kind, nature, op.name)
        if self._floods(index, op, incoming, tainted, outputs, origin):
            return
        trials = Trials(interpreter, owners, op, tainted, before, outputs)
        for position, (view, output) in enumerate(zip(op.outputs, outputs)):
            if kinds[position]:
                provenances = self._divide(op, origin, incoming, trials, position, view, output)
                self._extend_trails(index, op, position, output, provenances, incoming)
                if any(p.origin is origin for p in provenances):
                    self._origins[index] = origin

    def _floods(
        self,
        index: int,
        op: Op,
        incoming: list[Provenance],
        tainted: dict[TensorRef, Tensor],
        outputs: list[Tensor],
        origin: Origin,
    ) -> bool:
        """Take a shortcut if the whole output is NaN from one origin. Returns whether it did."""
        is_from_one_nan = len(incoming) == 1 and incoming[0].first_nan
        if not is_from_one_nan or len(outputs) != 1:
            return False
        (view,), (output,) = op.outputs, outputs
        if not any(owner.all() for owner in tainted.values()) or not output.isnan().all():
            return False
        provenance = _passed(incoming[0], op, origin)
        self._owners.assign(view, output, None, provenance)
        before = self._trails_of(op.reads).get(provenance.origin)
        met = before.met if before else frozenset({provenance.origin})
        rows = tuple(range(len(output))) if view.size[:1] == (self._tape.batch_size,) else None
        first = (0,) * output.dim()
        trail = Trail(index, 0, "nan", first, output.numel(), view.size, rows, met, before)
        self._trails.setdefault(view.storage, {})[provenance.origin] = trail
        return True

    def _is_bad_literal(self, view: TensorRef) -> bool:
        leaf = self._tape.leaves.get(view.storage)
        return bool(leaf and leaf.literal and stats.kind_of(leaf.data))

    def _divide(
        self,
        op: Op,
        origin: Origin,
        incoming: list[Provenance],
        trials: Trials,
        position: int,
        view: TensorRef,
        output: Tensor,
    ) -> list[Provenance]:
        """Share the output's bad elements out among the incoming provenances and the op itself."""
        left, nan = bad_elements(output), bad_elements(output, "nan")
        given: list[Provenance] = []

        def claim(mask: Tensor | None, provenance: Provenance) -> None:
            nonlocal left
            mask = left if mask is None else mask & left
            for part, own in ((mask & nan, provenance.turned(origin)), (mask & ~nan, provenance)):
                if part.any():
                    own = _passed(own, op, origin)
                    self._owners.assign(view, output, part, own)
                    given.append(own)
            left = left & ~mask

        real = [p for p in incoming if not p.intended]
        meant = [p for p in incoming if p.intended]
        proven = len(real) <= _MOST_RIVALS and time.monotonic() < self._deadline
        if incoming and proven:
            try:
                bare = bad_elements(trials.keeping(())[position])
                if (bare & left).any():
                    claim(bare & ~bad_elements(trials.only_bad(real)[position]), start(origin))
                base = trials.keeping(meant)[position]
                alone = [
                    trials.keeping([provenance, *meant])[position] if len(real) > 1 else output
                    for provenance in real
                ]
                for provenance, result in zip(real, alone):
                    claim(bad_elements(result, "nan") & ~bad_elements(base, "nan"), provenance)
                for provenance, result in zip(real, alone):
                    claim(bad_elements(result) & ~bad_elements(base), provenance)
                if meant:
                    claim(bad_elements(base) & ~bare, meant[0])
            except (Unrunnable, RuntimeError, TypeError):
                proven = False
        if not proven and len({p.origin for p in real}) > 1:
            self.doubted.add(real[0].origin)
        claim(None, incoming[0] if incoming else start(origin))
        return given

    def _extend_trails(
        self,
        index: int,
        op: Op,
        position: int,
        output: Tensor,
        provenances: list[Provenance],
        incoming: list[Provenance],
    ) -> None:
        view = op.outputs[position]
        origins = {p.origin for p in provenances if not p.intended}
        met = frozenset(p.origin for p in incoming if not p.intended) | origins
        earlier = self._trails_of(op.reads)
        for origin in origins:
            own = self._owners.owned(view, output, [p for p in provenances if p.origin is origin])
            rows = None
            if own.dim() and len(own) == self._tape.batch_size:
                rows = tuple(own.reshape(len(own), -1).any(1).nonzero().flatten().tolist())
            before = earlier.get(origin)
            rivals = met | before.met if before else met
            kind: Kind = (
                "nan" if any(p.first_nan for p in provenances if p.origin is origin) else "inf"
            )
            first, bad = first_true(own & bad_elements(output, kind)), int(own.sum())
            trail = Trail(index, position, kind, first, bad, view.size, rows, rivals, before)
            self._trails.setdefault(view.storage, {})[origin] = trail

    def _trails_of(self, views: Iterable[TensorRef]) -> dict[Origin, Trail]:
        found: dict[Origin, Trail] = {}
        for view in views:
            found = self._trails.get(view.storage, {}) | found
        return found

    def _check(self, mark: Check) -> None:
        names, provenances, views = [], [], []
        for name, view in mark.tensors:
            tensor = self._interpreter.tensor(view)
            kind = stats.kind_of(tensor)
            if kind and mark.only in (None, kind):
                owner = self._owners.of(view, tensor)
                provenances += self._owners.provenances(
                    owner * bad_elements(tensor, "nan") if mark.only else owner
                )
                names.append(name)
                views.append(view)
        if names:
            names = list(dict.fromkeys(names))
            self.hits.append(Hit(mark, tuple(names), earliest(provenances), self._trails_of(views)))


def _passed(provenance: Provenance, op: Op, origin: Origin) -> Provenance:
    return provenance.through(origin, op.traits, op.site.step)

"""Follow every non-finite element through a tape, to see which birth really does the harm.

No op's indexing is modelled here. An op whose operands hold several births is simply run again,
with all but one of them patched to a finite value.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from nandiag.diagnosis import Event, Kind
from nandiag.tape.interpreter import Interpreter, Unrunnable, traits_named
from nandiag.tape.ops import Carried, Check, Leaf, Op, Tape, TensorRef
from nandiag.tape.owners import Owners
from nandiag.tape.provenance import Origin, Provenance, earliest, nature_of, start
from nandiag.tape.trials import Trials
from nandiag.tensors import stats
from nandiag.tensors.stats import INEXACT, bad_elements, first_true

_MOST_RIVALS = 8
_SECONDS = 20.0  # After this, the earliest birth is blamed without proof.


@dataclass(frozen=True)
class Trail:
    """One op on a birth's way, linked to the one before."""

    entry: int
    output: int
    kind: Kind
    element: tuple[int, ...]  # The first that is this birth's, and of this kind.
    bad: int
    size: tuple[int, ...]
    rows: tuple[int, ...] | None  # Of its first dimension, if that is as long as the batch.
    met: frozenset[Origin]
    before: Trail | None


@dataclass(frozen=True)
class Hit:
    mark: Check
    names: tuple[str, ...]
    chains: list[Provenance]
    trails: dict[Origin, Trail]


class Attribution:
    def __init__(self, tape: Tape, interpreter: Interpreter) -> None:
        self.hits: list[Hit] = []
        self.doubted: set[Origin] = set()  # Blamed somewhere without proof.
        self.leaf_of: dict[Origin, Leaf] = {}
        self._tape, self._interpreter, self._owners = tape, interpreter, Owners()
        self._trails: dict[int, dict[Origin, Trail]] = {}
        self._births: dict[int, Origin] = {}
        self._carried: dict[object, Origin] = {}
        self._seen: set[TensorRef] = set()
        self._deadline = time.monotonic() + _SECONDS

    def run(self) -> None:
        for index, entry in enumerate(self._tape.entries):
            side = traits_named(entry.name).side_operands(entry.args) if type(entry) is Op else []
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
            chain = self._carry(carried, index)
        else:
            meant = kind == "inf" and stats.is_sentinel(tensor)
            site = carried.origin if carried else leaf.arrival
            chain = start(
                Origin(2 * index - 1, site, kind, "written" if meant else "arrived", None, view)
            )
            if carried and carried.dated:
                chain = replace(chain, entered=site.step)
        if chain is None:  # Its birth ran again and stayed finite, so these values are stale.
            self._owners.once(view, tensor).nan_to_num_(0.0, 0.0, 0.0)
            return
        self.leaf_of.setdefault(chain.origin, leaf)
        self._owners.assign(view, tensor, unowned, chain)

    def _carry(self, carried: Carried, index: int) -> Provenance | None:
        def birth(event: Event, serial: int) -> Origin:
            new = Origin(serial, event, event.kind, carried.nature, event.op, carried.view)
            return self._carried.setdefault(event, new)

        origin: Origin | None = birth(carried.origin, index - len(self._tape.entries))
        if carried.made_by is not None and carried.made_by < index:
            origin = self._births.get(carried.made_by)
        if origin is None:
            return None
        if carried.rivals:
            self.doubted.add(origin)
        first_nan = origin if origin.kind == "nan" else None
        if carried.first_nan and not first_nan:
            first_nan = birth(carried.first_nan, 2 * index - 1)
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
        traits = traits_named(op.name)
        side = traits.side_outputs(op.args, op.results)
        kinds = [None if v in side else stats.kind_of(t) for v, t in zip(op.outputs, outputs)]
        for view, output in zip(op.outputs, outputs):
            owners.clear(view, output)
        if not any(kinds):
            return
        incoming = earliest(chain for owner in tainted.values() for chain in owners.chains(owner))
        kind: Kind = "nan" if "nan" in kinds else "inf"
        literal = any(self._is_bad_literal(view) for view in op.reads)
        constant = not incoming and (literal or traits.has_nonfinite_scalar(op.args, op.kwargs))
        nature = nature_of(traits, kind, constant, op.optimizer)
        birth = Origin(2 * index, op.site, kind, nature, op.name)
        if self._floods(index, op, incoming, tainted, outputs, birth):
            return
        trials = Trials(interpreter, owners, op, tainted, before, outputs)
        for position, (view, output) in enumerate(zip(op.outputs, outputs)):
            if kinds[position]:
                chains = self._divide(op, birth, incoming, trials, position, view, output)
                self._extend_trails(index, op, position, output, chains, incoming)
                if any(chain.origin is birth for chain in chains):
                    self._births[index] = birth

    def _floods(
        self,
        index: int,
        op: Op,
        incoming: list[Provenance],
        tainted: dict[TensorRef, Tensor],
        outputs: list[Tensor],
        birth: Origin,
    ) -> bool:
        """Downstream of a NaN, whole tensors are soon that one birth's, and nothing is in doubt."""
        if len(incoming) != 1 or not incoming[0].first_nan or len(outputs) != 1:
            return False
        (view,), (output,) = op.outputs, outputs
        if not any(owner.all() for owner in tainted.values()) or not output.isnan().all():
            return False
        chain = _passed(incoming[0], op, birth)
        self._owners.assign(view, output, None, chain)
        before = self._trails_of(op.reads).get(chain.origin)
        met = before.met if before else frozenset({chain.origin})
        rows = tuple(range(len(output))) if view.size[:1] == (self._tape.batch_size,) else None
        first = (0,) * output.dim()
        trail = Trail(index, 0, "nan", first, output.numel(), view.size, rows, met, before)
        self._trails.setdefault(view.storage, {})[chain.origin] = trail
        return True

    def _is_bad_literal(self, view: TensorRef) -> bool:
        leaf = self._tape.leaves.get(view.storage)
        return bool(leaf and leaf.literal and stats.kind_of(leaf.data))

    def _divide(
        self,
        op: Op,
        birth: Origin,
        incoming: list[Provenance],
        trials: Trials,
        position: int,
        view: TensorRef,
        output: Tensor,
    ) -> list[Provenance]:
        """Share the output's bad elements out among the incoming chains and the op itself."""
        left, nan = bad_elements(output), bad_elements(output, "nan")
        given: list[Provenance] = []

        def claim(mask: Tensor | None, chain: Provenance) -> None:
            nonlocal left
            mask = left if mask is None else mask & left
            for part, own in ((mask & nan, chain.turned(birth)), (mask & ~nan, chain)):
                if part.any():
                    own = _passed(own, op, birth)
                    self._owners.assign(view, output, part, own)
                    given.append(own)
            left = left & ~mask

        real = [chain for chain in incoming if not chain.intended]
        meant = [chain for chain in incoming if chain.intended]
        proven = len(real) <= _MOST_RIVALS and time.monotonic() < self._deadline
        if incoming and proven:
            try:
                bare = bad_elements(trials.keeping(())[position])
                if (bare & left).any():
                    claim(bare & ~bad_elements(trials.only_bad(real)[position]), start(birth))
                base = trials.keeping(meant)[position]
                alone = [
                    trials.keeping([chain, *meant])[position] if len(real) > 1 else output
                    for chain in real
                ]
                for chain, result in zip(real, alone):
                    claim(bad_elements(result, "nan") & ~bad_elements(base, "nan"), chain)
                for chain, result in zip(real, alone):
                    claim(bad_elements(result) & ~bad_elements(base), chain)
                if meant:
                    claim(bad_elements(base) & ~bare, meant[0])
            except (Unrunnable, RuntimeError, TypeError):
                proven = False
        if not proven and len({chain.origin for chain in real}) > 1:
            self.doubted.add(real[0].origin)
        claim(None, incoming[0] if incoming else start(birth))
        return given

    def _extend_trails(
        self,
        index: int,
        op: Op,
        position: int,
        output: Tensor,
        chains: list[Provenance],
        incoming: list[Provenance],
    ) -> None:
        view = op.outputs[position]
        origins = {chain.origin for chain in chains if not chain.intended}
        met = frozenset(chain.origin for chain in incoming if not chain.intended) | origins
        earlier = self._trails_of(op.reads)
        for origin in origins:
            own = self._owners.owned(view, output, [c for c in chains if c.origin is origin])
            rows = None
            if own.dim() and len(own) == self._tape.batch_size:
                rows = tuple(own.reshape(len(own), -1).any(1).nonzero().flatten().tolist())
            before = earlier.get(origin)
            rivals = met | before.met if before else met
            kind: Kind = "nan" if any(c.first_nan for c in chains if c.origin is origin) else "inf"
            first, bad = first_true(own & bad_elements(output, kind)), int(own.sum())
            trail = Trail(index, position, kind, first, bad, view.size, rows, rivals, before)
            self._trails.setdefault(view.storage, {})[origin] = trail

    def _trails_of(self, views: Iterable[TensorRef]) -> dict[Origin, Trail]:
        found: dict[Origin, Trail] = {}
        for view in views:
            found = self._trails.get(view.storage, {}) | found
        return found

    def _check(self, mark: Check) -> None:
        names, chains, views = [], [], []
        for name, view in mark.tensors:
            tensor = self._interpreter.tensor(view)
            kind = stats.kind_of(tensor)
            if kind and mark.only in (None, kind):
                owner = self._owners.of(view, tensor)
                chains += self._owners.chains(
                    owner * bad_elements(tensor, "nan") if mark.only else owner
                )
                names.append(name)
                views.append(view)
        if names:
            names = list(dict.fromkeys(names))
            self.hits.append(Hit(mark, tuple(names), earliest(chains), self._trails_of(views)))


def _passed(chain: Provenance, op: Op, birth: Origin) -> Provenance:
    return chain.through(birth, traits_named(op.name), op.site.step)

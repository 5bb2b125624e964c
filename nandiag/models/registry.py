"""Find the script's models and optimizers, and name their layers and tensors."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from nandiag import frames, libraries
from nandiag.compat import names
from nandiag.compat.tensors import dense_parts, is_freed
from nandiag.harm import Role
from nandiag.models.layer_names import class_name, named_layers, tensor_name
from nandiag.models.scope import Scope
from nandiag.tape.snapshot import LOOSE
from nandiag.tensors.stats import INEXACT

_FREE_SEARCHES = 8
_NO_STATE: Mapping[Any, Any] = {}


class Layer(NamedTuple):
    model: str
    path: str
    kind: str  # The module's class.


class StateTensor(NamedTuple):
    """A tensor that lasts from step to step."""

    role: Role
    name: str
    layer: Layer | None
    tensor: Tensor

    @property
    def model_name(self) -> str:
        return self.layer.model if self.layer else LOOSE


@dataclass
class Model:
    """A root module. It holds the modules' tables of tensors, never a module."""

    name: str
    root: weakref.ref[nn.Module]
    members: list[int] = field(default_factory=list)
    parameters: list[tuple[str, Layer, dict[str, Any], str]] = field(default_factory=list)
    buffers: list[tuple[str, Layer, dict[str, Any], str]] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    buffer_tables: list[dict[str, Any]] = field(default_factory=list)  # One for each layer.
    buffer_count: int = 0  # In those tables, when they were last listed.
    replica_keys: list[int] = field(default_factory=list)
    borrowed: set[Layer] = field(default_factory=set)  # Its layers whose tensors others list.
    lenders: list[Model] = field(default_factory=list)  # The models that list them.
    called: bool = False
    trained: bool = False  # It has been called in training mode.
    writes_inputs: bool | None = None  # In place. None until `watch` has seen a call.

    @property
    def has_state(self) -> bool:
        """False for `resnet[:-1]`, whose calls count as those of `resnet`, its one lender."""
        return bool(self.parameters or self.buffers) or len(self.lenders) > 1


def _is_stateful(module: nn.Module) -> bool:
    """Whether it has a place for a tensor, which its first call may fill."""
    return any(names.own_parameters(m) or names.own_buffers(m) for m in names.modules_in(module))


def _variables() -> dict[int, str]:
    """What the user's code on the stack calls its objects; outer frames have the last word."""
    return {id(v): k for k, v in frames.user_variables() if k != "self" and str(k)[:1] != "_"}


def _on_the_heap() -> list[Any]:
    """By type: `isinstance` would wake lazy proxies through their `__class__`."""
    wanted, todo = set(), [nn.Module, Optimizer, GradScaler, *libraries.trainer_classes()]
    while todo:
        wanted.add(id(kind := todo.pop()))
        subclasses: list[Any] = type.__subclasses__(kind)
        todo += [own for own in subclasses if id(own) not in wanted]
    everything = gc.get_objects()
    return list(compress(everything, map(wanted.__contains__, map(id, map(type, everything)))))


class ModelRegistry:
    """Knows the script's models, optimizers and scalers, and the tensors that they hold.

    It asks the garbage collector for them, since Lightning never calls its root, and a copied
    model never runs `__init__`.
    """

    def __init__(self) -> None:
        self.models: dict[int, Model] = {}
        self.generation = 0  # Grows whenever the answer to "which tensors are there" changes.
        self._layers: dict[int, tuple[weakref.ref[nn.Module], Layer, Model]] = {}
        self._originals: dict[int, Layer] = {}  # By the key that their replicas share.
        self._families: dict[int, list[weakref.ref[nn.Module]]] = {}
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._scalers: list[weakref.ref[GradScaler]] = []
        self.trainers: list[weakref.ref[Any]] = []  # Hugging Face's and Lightning's.
        self._loose: dict[str, weakref.ref[Tensor]] = {}
        self._strangers = 0
        self.scope = Scope()
        self._frozen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def before_freezing(self) -> None:
        """`gc.freeze` is about to hide everything that exists from later searches."""
        self._frozen.update((id(thing), thing) for thing in _on_the_heap())

    def wake(self, thing: object) -> None:
        """It has been used."""
        self.generation += self.scope.used(thing)

    def older_models(self) -> set[str]:
        """The names of the models that were made before the run, and used in it."""
        return {model.name for key, model in self._listed() if key in self.scope.older}

    def _listed(self) -> Iterable[tuple[int, Model]]:
        """A copy to loop over, since the garbage collector may remove a model at any moment."""
        return self.models.copy().items()

    def find(self, module: nn.Module, outermost: bool) -> tuple[Layer, Model] | None:
        """The module's name, and the model whose tensors it uses.

        None for a module that is made on the spot inside another, and belongs to no model.
        """
        known = self._layers.get(id(module))
        if known is None or known[0]() is not module:
            if _is_stateful(module) if outermost else names.holds_tensors(module):
                self.search_sparingly()
            known = self._layers.get(id(module))
            if known is None or known[0]() is not module:
                if not outermost:
                    return None
                self._add(module, type(module).__name__)
                known = self._layers[id(module)]
        _, layer, model = known
        if not model.lenders:
            return layer, model
        root = model.root()
        if root is not None and any(lender.root() is None for lender in model.lenders):
            self._list_layers(model, root)
        return layer, model if model.has_state else next(iter(model.lenders), model)

    def layer_of_replica(self, replica: nn.Module) -> Layer | None:
        """DataParallel's copies of a module go by its name."""
        return self._originals.get(names.replica_key(replica))

    def tables(self, module: nn.Module) -> list[dict[str, Any]]:
        """The live attributes and parameters of a module and of all those inside it."""
        family = self._families.get(id(module))
        if family is None or family[0]() is not module:
            family = self._families[id(module)] = list(map(weakref.ref, names.modules_in(module)))
        return names.module_tables(family)

    def search_sparingly(self) -> None:
        """A search takes tens of milliseconds, and some scripts copy their model every step."""
        self._strangers += 1
        if self._strangers <= _FREE_SEARCHES or self._strangers.bit_count() == 1:
            self.search()

    def search(self) -> None:
        found = list({**self._frozen, **{id(thing): thing for thing in _on_the_heap()}}.values())
        modules = [m for m in found if isinstance(m, nn.Module) and names.is_built(m)]
        modules = [module for module in modules if not names.is_replica(module)]
        inner = {id(child) for module in modules for _, child in libraries.named_children(module)}
        roots = [module for module in modules if id(module) not in inner]
        variables = _variables()
        self._families.clear()
        self._originals.clear()
        before, self.models, self._layers = self.models, {}, {}
        # A module that is in two models goes by the name that it has in the larger.
        for root in sorted(
            roots, key=lambda root: (-len([*names.modules_in(root)]), id(root) not in variables)
        ):
            old = before.get(id(root))
            old = old if old and old.root() is root else None
            name = old.name if old else variables.get(id(root), class_name(root, True))
            model = self._add(root, name)
            # A model that has been wrapped since, as by DDP, is still the one that was called.
            earlier = [before[key] for key in model.members if key in before]
            model.called = any(own.called for own in earlier)
            model.trained = any(own.trained for own in earlier)
        for thing in found:
            if isinstance(thing, Optimizer) and vars(thing).get("param_groups") is not None:
                self.add_optimizer(thing)
        self._scalers = [weakref.ref(s) for s in found if isinstance(s, GradScaler)]
        kinds = libraries.trainer_classes()
        self.trainers = [weakref.ref(t) for t in found if isinstance(t, kinds)]
        self.generation += 1

    def _add(self, root: nn.Module, name: str) -> Model:
        taken = {m.name for key, m in self._listed() if m.called or not self.scope.overlooks(key)}
        unique = next(n for i in range(1, 1 << 30) if (n := _numbered(name, i)) not in taken)
        key = id(root)
        model = Model(unique, weakref.ref(root, lambda _: self._forget(key)))
        self._list_layers(model, root)
        self.models[key] = model
        return model

    def _list_layers(self, model: Model, root: nn.Module) -> None:
        """Give it those of its layers that no model lists yet, and note who lists the others."""
        seen = {id(names.entry(table, key)) for *_, table, key in model.parameters + model.buffers}
        lenders, model.borrowed = {}, set()
        for path, module in named_layers(root):
            known = self._layers.get(id(module))
            if known and known[0]() is module:
                _, layer, owner = known
                is_anothers = owner is not model and owner.has_state
                if is_anothers and _is_stateful(module):
                    lenders[id(owner)] = owner
                    model.borrowed.add(layer)
                continue
            layer = Layer(model.name, path, class_name(module, not path))
            self._layers[id(module)] = (weakref.ref(module), layer, model)
            self._originals[names.replica_key(module)] = layer
            model.replica_keys.append(names.replica_key(module))
            model.members.append(id(module))
            model.layers.append(layer)
            model.buffer_tables.append(names.own_buffers(module))
            for listing, table in (
                (model.parameters, names.own_parameters(module)),
                (model.buffers, names.own_buffers(module)),
            ):
                for own_name, tensor in table.items():
                    if tensor is None or id(tensor) not in seen:  # Tied weights go by one name.
                        seen.add(id(tensor))
                        listing.append((tensor_name(layer.path, own_name), layer, table, own_name))
        model.buffer_count = sum(map(len, model.buffer_tables))
        model.lenders = list(lenders.values())
        self.generation += model.has_state

    def list_new_buffers(self) -> bool:
        """Add those that were registered after their model was found, as in its first call.

        Returns whether there were any.
        """
        found = False
        for _, model in self._listed():
            before, model.buffer_count = model.buffer_count, sum(map(len, model.buffer_tables))
            if model.buffer_count > before:
                self._list_buffers(model)
                found = True
        return found

    def _list_buffers(self, model: Model) -> None:
        listed = {(id(table), key) for *_, table, key in model.buffers}
        seen = {id(tracked.tensor) for tracked in _listed("buffer", model.buffers)}
        for layer, table in zip(model.layers, model.buffer_tables):
            for key, tensor in table.items():
                if (id(table), key) not in listed and id(tensor) not in seen:
                    model.buffers.append((tensor_name(layer.path, key), layer, table, key))

    def _forget(self, key: int) -> None:
        model = self.models.pop(key, None)
        for member in model.members if model else ():
            if member in self._layers and self._layers[member][2] is model:
                del self._layers[member]
                self._families.pop(member, None)
        for key in model.replica_keys if model else ():
            self._originals.pop(key, None)

    def add_optimizer(self, optimizer: Optimizer) -> bool:
        """Returns whether it is new."""
        if any(known() is optimizer for known in self._optimizers):
            return False
        self._optimizers = [known for known in self._optimizers if known() is not None]
        self._optimizers.append(weakref.ref(optimizer))
        self.generation += 1
        return True

    def add_loose(self, leaves: Iterable[Tensor]) -> None:
        """Tensors that are trained without a module or an optimizer."""
        known = {id(tracked.tensor) for tracked in self.parameters()}
        new = [leaf for leaf in leaves if id(leaf) not in known]
        variables = _variables() if new else {}
        for leaf in new:
            name = variables.get(id(leaf), f"parameter {len(self._loose)}")
            self._loose[name] = weakref.ref(leaf)
            self.generation += 1

    @property
    def optimizers(self) -> list[Optimizer]:
        """Without wrappers: those share their inner optimizer's list of groups."""
        by_groups = {}
        for known in self._optimizers:
            optimizer = known()
            if optimizer is not None and not self.scope.overlooks(id(optimizer)):
                by_groups[id(optimizer.param_groups)] = optimizer
        return list(by_groups.values())

    @property
    def scalers(self) -> list[GradScaler]:
        alive = (scaler for known in self._scalers if (scaler := known()) is not None)
        return [s for s in alive if not self.scope.overlooks(id(s)) and s.is_enabled()]

    @property
    def stateful(self) -> list[Model]:
        awake = (m for key, m in self._listed() if not self.scope.overlooks(key))
        return [model for model in awake if model.has_state]

    def roots(self) -> list[nn.Module]:
        return [root for model in self.stateful if (root := model.root()) is not None]

    def is_in_use(self, tracked: StateTensor) -> bool:
        layer, called = tracked.layer, (model for model in self.stateful if model.called)
        return layer is None or any(m.name == layer.model or layer in m.borrowed for m in called)

    def note_called(self, model: Model) -> None:
        model.called = True
        self.generation += 1
        for owner in (model, *model.lenders):
            self.wake(owner.root())
        own = {id(tracked.tensor) for tracked in _listed("parameter", model.parameters)}
        for known in self._optimizers:
            optimizer = known()
            if optimizer is not None and own.intersection(map(id, parameters_of(optimizer))):
                self.wake(optimizer)

    def loose(self) -> list[StateTensor]:
        alive = ((name, names.revive(known())) for name, known in self._loose.items())
        return [StateTensor("parameter", name, None, t) for name, t in alive if t is not None]

    def parameters(self) -> list[StateTensor]:
        found = [tracked for m in self.stateful for tracked in _listed("parameter", m.parameters)]
        found += self.loose()
        seen = {id(tracked.tensor) for tracked in found}
        for optimizer in self.optimizers:
            for index, tensor in enumerate(parameters_of(optimizer)):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    found.append(StateTensor("parameter", f"parameter {index}", None, tensor))
        return found

    def buffers(self) -> list[StateTensor]:
        return [tracked for m in self.stateful for tracked in _listed("buffer", m.buffers)]

    def optimizer_state(self) -> list[StateTensor]:
        owners = {id(tracked.tensor): tracked for tracked in self.parameters()}
        return [
            StateTensor("optimizer_state", f"{key} of {owner.name}", owner.layer, value)
            for optimizer in self.optimizers
            for parameter, state in list(state_of(optimizer).items())
            if (owner := owners.get(id(parameter))) and isinstance(state, dict)
            for key, value in state.items()
            if isinstance(value, Tensor)
        ]

    def everything(self) -> list[StateTensor]:
        return self.parameters() + self.buffers() + self.optimizer_state()

    def label(self, tracked: StateTensor) -> str:
        """The tensor's name, with its model's if there are several."""
        several = sum(bool(model.parameters) for model in self.stateful) > 1
        return (
            f"{tracked.name} ({tracked.layer.model})" if several and tracked.layer else tracked.name
        )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group.get("params", ())
    return parameters


def by_optimizer() -> MutableMapping[Optimizer, Any]:
    """A table that keeps no optimizer alive, and takes one that can't be hashed."""
    return WeakIdKeyDictionary()


def state_of(optimizer: Optimizer) -> Mapping[Any, Any]:
    """Its state by parameter. A wrapper may have none, and a script's own may keep a list."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, Mapping) else _NO_STATE


def floats_of(state: Iterable[StateTensor]) -> list[tuple[StateTensor, Tensor]]:
    """The dense floating-point parts of these tensors, each after the tensor that it is of."""
    parts = ((tracked, part) for tracked in state for part in dense_parts(tracked.tensor))
    return [
        (tracked, part) for tracked, part in parts if part.dtype in INEXACT and not is_freed(part)
    ]


def _listed(
    role: Role, listing: list[tuple[str, Layer, dict[str, Any], str]]
) -> Iterator[StateTensor]:
    for name, layer, table, key in listing:
        if (tensor := names.entry(table, key)) is not None:
            yield StateTensor(role, name, layer, tensor)


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name} #{number}"

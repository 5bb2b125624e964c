"""Loading a checkpoint into the script's own models and optimizers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nandiag.errors import UsageError
from nandiag.saved import load_into, open_saved


@pytest.fixture
def saved(tmp_path):
    def save_and_open(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pt"
        torch.save(content, path)
        return open_saved(path)

    return save_and_open


def net(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(8.0).view(4, 2)).square().mean().backward()
    optimizer.step()


def assert_same(model, expected):
    values, expected = model.state_dict().values(), expected.state_dict().values()
    assert_close(list(values), list(expected), rtol=0, atol=0)


WRAP = {
    "bare": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    "attribute": lambda model: nn.ModuleDict({"model": model}),
}


@pytest.mark.parametrize("in_file", WRAP)
@pytest.mark.parametrize("in_script", WRAP)
def test_wrappers_on_either_side(saved, in_file, in_script):
    old, new = net(), net()
    weight = new[0].weight
    load_into(saved(WRAP[in_file](old).state_dict()), [nn.MSELoss(), WRAP[in_script](new)], [])
    assert_same(new, old)
    assert new[0].weight is weight


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("algorithm", [torch.optim.AdamW, torch.optim.RMSprop])
def test_training_continues_identically(saved, algorithm, pickled):
    old, new = net(), net()
    old_optimizer, optimizer = algorithm(old.parameters(), lr=0.5), algorithm(new.parameters())
    step(old, old_optimizer)
    content = {"model": old, "optimizer": old_optimizer}
    file = saved(content if pickled else {k: v.state_dict() for k, v in content.items()})
    group = optimizer.param_groups[0]
    old_optimizer.param_groups[0]["lr"] = group["lr"]
    load_into(file, [new], [optimizer])
    assert optimizer.param_groups[0] is group
    file.path.write_bytes(b"")  # Nothing that was loaded still maps the file.
    step(old, old_optimizer)
    step(new, optimizer)
    assert_same(new, old)


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda model: torch.optim.SGD(model.parameters()), "another algorithm"),
        (lambda model: torch.optim.Adam(model.parameters(), amsgrad=True), "another algorithm"),
        (lambda model: torch.optim.Adam(model[0].parameters()), "[6] parameters in the file"),
        (lambda model: torch.optim.Adam([*model.parameters()][::-1]), "parameter 0 is (3, 2)"),
    ],
)
def test_another_optimizer_starts_afresh(saved, build, why):
    old, new = net(), net()
    old_optimizer, optimizer = torch.optim.Adam(old.parameters()), build(new)
    step(old, old_optimizer)
    file = saved({"model": old.state_dict(), "optimizer": old_optimizer.state_dict()})
    assert why in load_into(file, [new], [optimizer])[-1]
    assert not optimizer.state
    assert_same(new, old)


def test_several_models_and_their_average(saved):
    old = {"ema": net(), "generator": net(), "critic": net(5)}
    new = {name: net(5 if name == "critic" else 3) for name in old}
    file = saved({name: model.state_dict() for name, model in old.items()})
    optimizers = [torch.optim.SGD(new[name].parameters()) for name in ("generator", "critic")]
    load_into(file, [nn.BCELoss(torch.ones(1)), *new.values()], optimizers)
    for name in old:
        assert_same(new[name], old[name])
    parent = nn.ModuleDict({name: net(5 if name == "critic" else 3) for name in old})
    load_into(file, [parent], [])
    assert_same(parent, nn.ModuleDict(old))


def test_what_is_left_over_is_noted(saved):
    old, new, frozen = net(), net(), net().requires_grad_(False)
    before = copy.deepcopy(frozen)
    state = nn.ModuleDict({"model": old, "probe": nn.Linear(1, 1, bias=False)}).state_dict()
    assert load_into(saved(state), [frozen, new], []) == (
        "Loaded 'model' into Sequential.",
        "The file has no weights for Sequential.",
        "Not loaded, since no model takes them: probe.weight.",
    )
    assert_same(new, old)
    assert_same(frozen, before)


def test_tied_weight_saved_once(saved):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    for key in ("0.weight", "1.weight"):
        weight = torch.randn(3, 2)
        load_into(saved({key: weight}), [model], [])
        assert model[1].weight is model[0].weight
        assert torch.equal(model[0].weight, weight)


def test_lazy_layers_and_other_dtypes(saved):
    old, new = nn.Linear(4, 2).double(), nn.LazyLinear(2)
    load_into(saved(old.state_dict()), [new], [torch.optim.SGD(new.parameters())])
    assert_same(new, old.float())


def test_mismatch_names_the_keys_and_changes_nothing(saved):
    models = [net(), net(5)]
    before = copy.deepcopy(models)
    critic = net(5).state_dict()
    critic["head.bias"], critic["0.weight"] = critic.pop("2.bias"), torch.ones(5, 7)
    with pytest.raises(UsageError) as caught:
        load_into(saved({"generator": net().state_dict(), "critic": critic}), models, [])
    assert str(caught.value).splitlines()[1:] == [
        "Missing from the file: 2.bias.",
        "Not in the model: head.bias.",
        "Shapes differ: 0.weight is (5, 7) in the file and (5, 2) in the model.",
    ]
    for model, expected in zip(models, before):
        assert_same(model, expected)


@pytest.mark.parametrize(
    ("content", "models", "expected"),
    [
        (net().state_dict(), [nn.Linear(2, 3)], "Missing from the file: weight, bias"),
        (nn.Linear(2, 3).state_dict(), [net()], "Not in the model: weight, bias"),
        (net().state_dict(), [net()[:2]], "Not in the model: 2.weight, 2.bias"),
        (net().state_dict(), [nn.MSELoss()], "no model with parameters"),
        ({"epoch": 1}, [net()], "no weights"),
    ],
)
def test_a_part_is_not_taken_for_the_whole(saved, content, models, expected):
    with pytest.raises(UsageError, match=expected):
        load_into(saved(content), models, [])


def test_a_frozen_copy_does_not_hide_a_mismatch(saved):
    models = [net().requires_grad_(False), net(5)]
    with pytest.raises(UsageError, match="Shapes differ"):
        load_into(saved(net().state_dict()), models, [])


def test_file_that_the_script_overwrote(saved):
    file = saved(net().state_dict())
    file.path.write_bytes(b"")
    with pytest.raises(UsageError, match="overwritten"):
        load_into(file, [net()], [])

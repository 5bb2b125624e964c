"""Scanning checkpoints: what is a fault, what is intended, and what it is called."""

import pytest
import torch
from torch import nn

from nandiag.diagnosis import TensorSummary
from nandiag.render import terminal
from nandiag.saved import open_saved, scan

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def scanned(tmp_path):
    def save_and_scan(content, trust=False, **options):
        torch.save(content, tmp_path / "saved.pt", **options)
        return scan(open_saved(tmp_path / "saved.pt", trust=trust))

    return save_and_scan


def trained(named=False):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.named_parameters() if named else model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_clean_state_dict(scanned):
    result = scanned(trained()[0].state_dict())
    assert (result.verdict, result.command, result.fault) == ("clean", "replay", None)
    assert (result.scan.layout, result.scan.tensors) == ("state dict", 9)
    assert "--script" in result.notes[-1]


def test_bad_weight_is_named_and_counted(scanned):
    model, optimizer = trained()
    model[2].weight.data = torch.tensor([[NAN, INF], [-INF, -3.0]])
    state = nn.DataParallel(model).state_dict()
    result = scanned({"model": state, "optimizer": optimizer.state_dict(), "step": 7})
    assert (result.exit_code, result.scan.layout) == (1, "nested dict")
    assert result.scan.nonfinite == (TensorSummary("2.weight", (2, 2), "float32", 1, 2, 3.0),)
    fault, origin = result.fault, result.fault.origin
    assert (fault.step, fault.reached, fault.harmed) == (7, "parameter", ("2.weight",))
    assert (origin.step, origin.phase, origin.kind) == (7, "state", "nan")
    assert (origin.layer, origin.tensor, origin.cause) == ("2", "2.weight", "nonfinite_state")


def test_the_report_of_a_scan_claims_no_tracing(scanned):
    text = terminal.text(scanned({"weight": torch.tensor([NAN, 1.0])}))
    assert "already held NaN" in text and "Traced" not in text


def test_running_statistics_are_a_buffer(scanned):
    model, _ = trained()
    model[1].running_var[0] = INF
    fault = scanned(model.state_dict()).fault
    assert (fault.reached, fault.origin.kind, fault.origin.layer) == ("buffer", "inf", "1")
    assert fault.first_nan is None


def test_optimizer_state_is_named_by_parameter(scanned):
    model, optimizer = trained()
    optimizer.state[model[2].bias]["exp_avg_sq"][0] = INF
    for content in (
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        {"model": model, "optimizer": optimizer},
    ):
        fault = scanned(content).fault
        assert (fault.reached, fault.harmed) == ("optimizer_state", ("exp_avg_sq of 2.bias",))
        assert fault.origin.layer == "2"
    alone = scanned(optimizer.state_dict()).fault
    assert (alone.harmed, alone.origin.layer) == (("exp_avg_sq of parameter 5",), None)


def test_optimizer_names_are_read_and_never_guessed(scanned):
    model, optimizer = trained(named=True)
    optimizer.state[model[0].bias]["exp_avg"][0] = NAN
    assert scanned(optimizer.state_dict()).fault.harmed == ("exp_avg of 0.bias",)
    optimizer = torch.optim.Adam([{"params": model[i].parameters()} for i in (2, 1, 0)])
    optimizer.step()
    optimizer.state[model[2].weight]["exp_avg"][0] = NAN
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert scanned(content).fault.harmed == ("exp_avg of parameter 0",)


def test_several_models_are_told_apart(scanned):
    good, bad = trained()[0], trained()[0]
    bad[0].bias.data[0] = NAN
    origin = scanned({"generator": good.state_dict(), "critic": bad.state_dict()}).fault.origin
    assert (origin.tensor, origin.model, origin.layer) == ("critic.0.bias", "critic", "0")


@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"trust": True}]
)
def test_pickled_model_has_its_state_dict_names(scanned, options):
    model, _ = trained()
    model[1].running_mean[1] = NAN
    model[0].last_output = torch.tensor([NAN, NAN])
    model[0].parent = [model]
    result = scanned(model, **options)
    assert result.scan.layout == "pickled model"
    assert (result.fault.reached, result.fault.harmed) == ("buffer", ("1.running_mean",))


def test_intended_values_are_only_noted(scanned):
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    state = {
        "fc.weight": torch.ones(2),
        "attn.bias": causal,
        "attn.blocked": causal.nan_to_num(),
        "observer.min_val": torch.tensor(INF),
    }
    result = scanned({"model": state, "best": torch.tensor(INF), "losses": torch.full((2,), NAN)})
    assert (result.verdict, result.scan.nonfinite, result.scan.near_overflow) == ("clean", (), ())
    assert result.notes[0].endswith("attn.bias, observer.min_val, best, losses.")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("fc.bias", [0, -INF]),
        ("max_pool.weight", [1, INF]),
        ("observer.min_val", NAN),
        ("loss.log_sigma", NAN),
        ("logit_scale", INF),
        ("attn.mask", [0, NAN]),
        ("norm.running_var", [INF, INF]),
        ("memory.distances", [INF, 1]),
    ],
)
def test_lookalikes_are_faults(scanned, name, values):
    assert scanned({name: torch.tensor(values)}).fault.harmed == (name,)


@pytest.mark.parametrize("end", [INF, -INF])
def test_a_buffer_of_one_infinity_is_a_sentinel(scanned, end):
    state = {"fc.weight": torch.ones(2), "memory.distances": torch.full((3,), end)}
    assert scanned(state).verdict == "clean"


@pytest.mark.parametrize("beside", [[], ["pytorch_model.bin"]])
def test_a_folder_is_scanned_with_its_subfolders(tmp_path, beside):
    (tmp_path / "ema/last").mkdir(parents=True)
    for name in (*beside, "ema/first.pt"):
        torch.save({"fc.weight": torch.ones(2)}, tmp_path / name)
    torch.save({"fc.weight": torch.tensor([1, NAN])}, tmp_path / "ema/last/weights.pt")
    (tmp_path / "ema/tokens.bin").write_bytes(bytes(64))
    result = scan(open_saved(tmp_path, whole=True))
    (harmed,) = result.fault.harmed
    assert "ema/last/weights.pt" in harmed and harmed.endswith("fc.weight")
    assert "Not opened: ema/tokens.bin." in result.notes


def test_hand_written_parameters(scanned):
    assert scanned({"w": torch.tensor([1, NAN]), "step": 3}).fault.harmed == ("w",)
    assert scanned([torch.ones(2), torch.tensor([1, NAN])]).fault.harmed == ("1",)


def test_near_overflow_depends_on_the_dtype(scanned):
    weights = torch.tensor([1.0, -60000.0])
    result = scanned({"half": weights.half(), "single": weights, "huge": torch.tensor([2.0**100])})
    assert result.verdict == "clean"
    near = [(tensor.name, tensor.largest) for tensor in result.scan.near_overflow]
    assert near == [("half", 60000), ("huge", 2.0**100)]


def test_large_tensor_is_counted_across_pieces(scanned):
    weight = torch.zeros(3, 2**21, dtype=torch.half)
    weight[0, 0], weight[2, -1], weight[1, 5] = NAN, NAN, 7
    (summary,) = scanned({"weight": weight.t()}).scan.nonfinite
    assert (summary.nan, summary.inf, summary.largest) == (2, 0, 7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trust", [False, True])
def test_odd_tensors(scanned, trust):
    bad = torch.tensor([[NAN, 0.0], [0.0, 1.0]])
    broken = {
        "float8": bad.to(torch.float8_e4m3fn),
        "coo": bad.to_sparse(),
        "csr": bad.to_sparse_csr(),
        "complex": torch.complex(torch.ones(2, 2), bad).conj(),
        "nested": torch.nested.nested_tensor([bad[0], bad[1, :1]]),
    }
    fine = {
        "meta": torch.empty(10**6, 10**6, device="meta"),
        "empty": torch.empty(0),
        "unsigned": torch.ones(2, dtype=torch.uint16),
    }
    result = scanned(broken | fine, trust=trust)
    counts = {tensor.name.split(".")[0]: tensor.nan for tensor in result.scan.nonfinite}
    assert counts == dict.fromkeys(broken, 1)
    assert "Not checked, because their values cannot be read: meta." in result.notes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128])
def test_a_complex_number_counts_once(scanned, dtype):
    weight = torch.tensor([complex(NAN, NAN), complex(INF, -INF), 3 + 4j]).to(dtype)
    (found,) = scanned({"weight": weight}).scan.nonfinite
    assert (found.nan, found.inf, found.largest) == (1, 1, 5)


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors(tmp_path):
    values, scales = torch.tensor([[1.0], [2.0]]), torch.tensor([0.5, 0.25])
    content = [
        torch.quantize_per_tensor(values, 0.5, 3, torch.quint8),
        torch.quantize_per_channel(values, scales, torch.tensor([0, 1]), 0, torch.qint8),
    ]
    torch.save(content, tmp_path / "saved.pt")
    saved = open_saved(tmp_path / "saved.pt")
    assert [tensor.dequantize().tolist() for tensor in saved.content] == [[[1], [2]]] * 2
    assert (scan(saved).verdict, scan(saved).scan.tensors) == ("clean", 2)


def test_no_tensors_is_inconclusive(scanned):
    result = scanned({"epoch": 3})
    assert result.verdict == "inconclusive"
    assert "no tensors" in result.message

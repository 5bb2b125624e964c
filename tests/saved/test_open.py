"""Opening checkpoints: the same data as torch.load, no code run, and clear errors."""

import argparse
import contextlib
import json
import pickle
import random
import struct
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from nandiag.errors import UsageError
from nandiag.saved import load_into, open_saved, scan

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.pt"


def refusal(path, **options):
    with pytest.raises(UsageError) as caught:
        open_saved(path, **options)
    message = str(caught.value)
    assert path.name in message
    assert len(message.splitlines()) <= 2
    return message


class Reduces:
    """Pickles as the call `function(*args)`."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@both_formats
def test_plain_data_comes_back_exactly(path, zipped):
    plain = {
        "numbers": [1, -(2**70), 0.5, float("inf"), 2j, True, None],
        "text": ("é", b"\x00\xff", b"", bytearray(b"ab")),
        "containers": [{1, 2}, frozenset("a"), OrderedDict(a=1), Counter("aab"), slice(1, 2)],
        "torch": [torch.bfloat16, torch.Size([2]), torch.device("cuda:1"), torch.sparse_coo],
    }
    torch.save(plain, path, _use_new_zipfile_serialization=zipped)
    saved = open_saved(path)
    assert repr(saved.content) == repr(plain)
    assert saved.notes == ()


@both_formats
@pytest.mark.filterwarnings("ignore")
def test_tensors_equal_those_of_torch_load(path, zipped):
    base = torch.arange(12.0)
    dtypes = (torch.bool, torch.uint8, torch.int16, torch.half, torch.bfloat16, torch.double)
    tensors = [
        *(base[:3].to(dtype) for dtype in dtypes),
        base,
        base[2:8].view(2, 3).t(),
        base[:1].expand(4, 5),
        torch.tensor(3),
        torch.empty(0, 3),
        torch.empty(0, dtype=torch.long),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.eye(3).to_sparse(),
        torch.eye(3).to_sparse_csr(),
        nn.Parameter(torch.ones(2)),
    ]
    if zipped:
        tensors.append(base.to(torch.float8_e4m3fn))
    torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    ours = open_saved(path).content
    for got, expected in zip(ours, torch.load(path, weights_only=False), strict=True):
        strided = expected.layout == torch.strided
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=strided)
        assert (type(got), got.requires_grad) == (type(expected), expected.requires_grad)
    ours[6][2] = -1
    assert ours[7][0, 0] == -1  # Views still share their storage,
    assert open_saved(path).content[6][2] == 2  # and the file is never written.


@both_formats
def test_code_runs_only_with_trust(path, tmp_path, zipped):
    marker = tmp_path / "ran"
    content = {
        "weight": torch.ones(2),
        "hook": Reduces(exec, f"open({str(marker)!r}, 'w').close()"),
    }
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    saved = open_saved(path)
    assert not marker.exists()
    assert saved.content["weight"].tolist() == [1, 1]
    assert "builtins.exec" in saved.notes[0]
    assert "--trust-pickle" in saved.notes[0]
    assert open_saved(path, trust=True).notes == ()
    assert marker.exists()


def test_trust_falls_back_when_a_class_is_missing(path):
    torch.save({"weight": torch.ones(2), "x": Reduces(exec, "import a_missing_module")}, path)
    saved = open_saved(path, trust=True)
    assert saved.content["weight"].tolist() == [1, 1]
    assert "a_missing_module" in saved.notes[0]


@pytest.mark.parametrize("protocol", [2, 5])
def test_companions_do_not_block(path, protocol):
    np = pytest.importorskip("numpy")
    content = {
        "model": nn.Linear(2, 2).state_dict(),
        "args": argparse.Namespace(out=Path("runs"), lr=np.float32(0.5)),
        "rng": [np.random.RandomState(0), np.random.default_rng(0), np.zeros((2, 2)), np.True_],
        "step": np.int64(12),
    }
    torch.save(content, path, pickle_protocol=protocol)
    saved = open_saved(path)
    assert saved.content["step"] == 12
    assert scan(saved).verdict == "clean"


def test_repacked_archive_and_one_without_checksums(path, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.arange(3), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert open_saved(path).content.tolist() == [0, 1, 2]
    torch.save(torch.arange(3), path)
    packed = tmp_path / "packed.pt"
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert open_saved(packed).content.tolist() == [0, 1, 2]


def test_safetensors_equal_those_written(path):
    safetensors = pytest.importorskip("safetensors.torch")
    dtypes = (torch.bool, torch.int64, torch.half, torch.bfloat16, torch.float8_e5m2, torch.double)
    tensors = {str(dtype): torch.arange(6).view(2, 3).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 2)}
    safetensors.save_file(tensors, path, metadata={"format": "pt"})
    saved = open_saved(path)
    assert saved.layout == "safetensors"
    torch.testing.assert_close(saved.content, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"print('hello')\n", "not a checkpoint"),
        (pickle.dumps({"a": 1}), "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 and no more", "truncated"),
        (struct.pack("<Q", 2**31) + b"{}", "header is cut short"),
    ],
)
def test_foreign_files(path, data, expected):
    if data is not None:
        path.write_bytes(data)
    assert expected in refusal(path)
    assert expected in refusal(path, trust=True)


def test_foreign_archive_and_folder(path, tmp_path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("photos/cat.txt", "cat")
    assert "torch.save did not write" in refusal(path)
    (tmp_path / "checkpoint-5").mkdir()
    assert "checkpoint-5, saved.pt" in refusal(tmp_path)


def test_damaged_tensor_data_is_not_taken_for_a_nan(path):
    torch.save(torch.full((4,), 1.5), path)
    path.write_bytes(path.read_bytes().replace(struct.pack("<f", 1.5), b"\xff" * 4, 1))
    assert "checksum" in refusal(path)


def test_absurd_sizes_are_refused(path):
    one = torch.ones(1)
    torch.save(one.expand(10**6, 10**6), path)
    assert "more elements than it stores" in refusal(path)
    rebuild, (storage, *_) = one.__reduce_ex__(2)
    torch.save(Reduces(rebuild, storage, 0, (10**12,), (1,), False, {}), path)
    assert "beyond its data" in refusal(path)
    torch.save(Reduces(bytearray, 10**12), path)
    refusal(path)
    header = json.dumps({"w": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode())
    assert "cut short" in refusal(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("saved/data.pkl", b"\x80\x02Nr\xff\xff\xff\x7f.")  # Memo slot 2**31.
    assert "malformed" in refusal(path)


def test_endless_containers_are_refused(path):
    loop, doubling = [], []
    loop.append({"again": loop})
    for _ in range(60):
        doubling = [doubling, doubling]
    for content in (loop, doubling):
        torch.save(content, path)
        assert "contain themselves" in refusal(path)


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_truncated_and_mutated_files(tmp_path, path, kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    if kind == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(model.state_dict(), path)
    else:
        content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        content["args"] = argparse.Namespace(lr=0.1)
        torch.save(content, path, _use_new_zipfile_serialization=kind == "zip")
    whole, rng = path.read_bytes(), random.Random(0)
    for number in range(150):
        damaged = tmp_path / f"{number}.pt"
        if number < 40:
            damaged.write_bytes(whole[: rng.randrange(len(whole))])
            refusal(damaged)
            continue
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        damaged.write_bytes(data)
        with contextlib.suppress(UsageError):  # Not every change can be noticed.
            saved = open_saved(damaged)
            scan(saved)
            load_into(saved, [model], [optimizer])

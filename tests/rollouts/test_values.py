"""Rows come back as the kind that was put, also when a batch draws on several puts."""

import datetime

import ml_dtypes
import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import DataLoader

from baton.rollouts import RolloutDataset

RAGGED = [torch.arange(length) for length in (2, 0, 5)]
VALUES = {
    "ints": np.arange(12).reshape(3, 4),
    "strided": np.arange(18, dtype=">f4").reshape(6, 3).T[:, ::2],
    "bf16": np.ones((3, 2), ml_dtypes.bfloat16),
    "empty rows": np.zeros((3, 0), np.int16),
    "records": np.array([(1, 2.0)] * 3, [("a", "i1"), ("b", "f8")]),
    "strings": np.array(["a", "bcd", "é"]),
    "objects": np.array([{"a": 1}, None, "x"], object),
    "ragged arrays": [np.arange(length, dtype=np.int32) for length in (2, 0, 5)],
    "plain": [{"tool": [1, (2, 3)]}, b"\xff", datetime.date(2020, 1, 2)],
    "lists": [[1, 2], [], [3]],
    "tensor": torch.arange(6.0).reshape(2, 3).T,
    "torch bf16": torch.ones(3, 2, dtype=torch.bfloat16),
    "torch bool": torch.tensor([True, False, True]),
    "torch empty rows": torch.zeros(3, 0),
    "ragged tensors": RAGGED,
    "jagged": torch.nested.nested_tensor(RAGGED, layout=torch.jagged),
    "tensordict": TensorDict({"pixels": torch.rand(3, 2), "more": {"n": torch.arange(3)}}, [3]),
}


def plain(value):
    if isinstance(value, TensorDict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor | np.ndarray):
        items = [row.tolist() for row in value.unbind()] if getattr(value, "is_nested", False) else value.tolist()
        return type(value), value.dtype, items
    return type(value), value


@pytest.mark.parametrize("name", VALUES)
def test_each_kind_survives(queue, name):
    value = VALUES[name]
    first, second = queue.put("p", {"x": value}), queue.put("p", {"x": value})
    back = queue.get("p", [first[0], second[1], first[2]])["x"]
    assert type(back) is type(value)
    assert list(map(plain, back)) == list(map(plain, value)) if type(value) is list else plain(back) == plain(value)


def test_puts_of_different_widths_or_kinds_come_back_ragged(queue):
    for value in (np.ones((1, 3), np.int8), np.zeros((2, 1)), torch.ones(1, 2, requires_grad=True), ["text"]):
        queue.put("p", {"x": value})
    expected = [np.ones(3, np.int8), np.zeros(1), np.zeros(1), torch.ones(2), "text"]
    assert list(map(plain, queue.get("p")["x"])) == list(map(plain, expected))


def test_a_tensordict_comes_back_as_one(queue):
    table = TensorDict({"ids": VALUES["jagged"], "mask": torch.eye(3), "text": NonTensorStack("a", "b", "c")}, [3])
    queue.put("p", table)
    with queue.take("p", "t", ["ids", "mask", "text"], 2) as batch:
        assert isinstance(batch.data, TensorDict) and batch.data.batch_size == (2,)
        assert [row.tolist() for row in batch["ids"].unbind()] == [[0, 1], []]
        assert torch.equal(batch["mask"], torch.eye(3)[:2]) and list(batch["text"]) == ["a", "b"]


def test_a_batch_is_the_callers_own_memory(queue):
    data = np.zeros((2, 100_000))
    queue.put("p", {"x": data})
    data += 1
    queue.get("p")["x"][:] = 2
    assert not queue.get("p")["x"].any()


def test_a_large_batchs_memory_serves_again_only_when_no_view_of_it_is_left(queue):
    ones, twos = (queue.put("p", {"x": torch.full((1, 32 << 20), value, dtype=torch.uint8)}) for value in (1, 2))
    view = queue.get("p", ones)["x"][0, :8].numpy()[2:]
    second = queue.get("p", twos)["x"]
    assert view.tolist() == [1] * 6
    place = second.data_ptr()
    del second
    third = queue.get("p", ones)["x"]
    assert third.data_ptr() == place and third.max() == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_sees_each_row_once(queue, workers):
    queue.put("p", {"x": torch.arange(22)})
    dataset = RolloutDataset(queue, "p", "train", ["x"], 4, min_size=1, timeout=0)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
    assert sorted(torch.cat([batch["x"] for batch in batches]).tolist()) == list(range(22))
    assert queue.status()["partitions"]["p"]["tasks"]["train"]["consumed"] == 22


def test_leaving_a_dataset_early_gives_the_last_batch_back(queue):
    queue.put("p", {"x": [1, 2, 3]})
    dataset = RolloutDataset(queue, "p", "train", ["x"], 1, timeout=0)
    for batch in dataset:
        if batch["x"] == [2]:
            break
    assert [batch["x"] for batch in dataset] == [[2], [3]]


def test_a_jagged_tensor_keeps_its_ragged_axis_whichever_rows_are_read(queue):
    parts = [torch.rand(4, 3), torch.rand(4, 3), torch.rand(4, 5)]
    rows = queue.put("p", {"x": torch.nested.as_nested_tensor(parts, layout=torch.jagged)})
    for chosen, offsets in (([0, 1], [0, 3, 6]), ([2], [0, 5]), ([2, 0], [0, 5, 8])):
        back = queue.get("p", [rows[index] for index in chosen])["x"]
        assert back.shape[1] == 4 and back.offsets().tolist() == offsets
        assert all(torch.equal(row, parts[index]) for row, index in zip(back.unbind(), chosen, strict=True))
    other = queue.put("p", {"x": torch.nested.as_nested_tensor([parts[2], torch.rand(1, 5)], layout=torch.jagged)})
    assert [row.shape for row in queue.get("p", [rows[0], other[0]])["x"]] == [(4, 3), (4, 5)]

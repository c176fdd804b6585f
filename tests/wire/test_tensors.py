import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

from baton.wire import WireError, decode, encode

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|experimental|deprecated)")

DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
    },
    key=str,
)


def carried(value):
    return decode([bytes(frame) for frame in encode(value)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_every_shape(dtype):
    raw = torch.randint(0, 2, (600 * dtype.itemsize,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    flat, rows = raw.view(dtype), raw.reshape(600, dtype.itemsize)
    index = torch.arange(600)
    for view in (lambda x: x, lambda x: x[7], lambda x: x[:0].reshape(0, 3), lambda x: x.reshape(20, 30).T[::2]):
        got = carried(view(flat))
        assert (got.dtype, got.shape) == (dtype, view(index).shape)
        assert got.reshape(-1).view(torch.uint8).tolist() == rows[view(index)].flatten().tolist()


def test_views_with_odd_strides_or_lazy_signs():
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    for tensor in (numbers.conj(), numbers.conj().imag, torch.arange(9)[3::20], torch.ones(1).expand(500)):
        assert torch.equal(carried(tensor), tensor)


def test_a_large_tensor_is_not_copied():
    tensor = torch.ones(64, 64, dtype=torch.bfloat16)
    frames = encode(tensor)
    assert np.frombuffer(frames[1], np.uint8).ctypes.data == decode(frames).data_ptr() == tensor.data_ptr()


def test_grad_and_parameters():
    got = carried(torch.ones(3, requires_grad=True) * 2)
    assert (got.tolist(), got.requires_grad, got.is_leaf) == ([2, 2, 2], True, True)
    state = carried(dict(torch.nn.Linear(2, 2).named_parameters()))
    assert type(state["weight"]) is torch.nn.Parameter
    assert carried([torch.float16, torch.Size([1]), torch.device("cpu")]) == [torch.float16, (1,), torch.device("cpu")]


def test_devices():
    got = carried(torch.empty(2, 3, device="meta"))
    assert (got.is_meta, got.shape) == (True, (2, 3))
    # As if from a GPU that this process lacks. The two names have one length, so the header stays valid.
    [header] = encode(torch.ones(2))
    assert decode([header.replace(b"cpu", b"xla")]).device.type == "cpu"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_tensor_returns_to_its_gpu():
    got = carried(torch.arange(500, device="cuda"))
    assert (got.device.type, got.tolist()) == ("cuda", list(range(500)))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_nested_tensors(layout, requires_grad):
    parts = [torch.rand(length, 4).bfloat16() for length in (3, 0, 70)]
    got = carried(torch.nested.nested_tensor(parts, layout=layout, requires_grad=requires_grad))
    assert (got.is_nested, got.layout, got.requires_grad) == (True, layout, requires_grad)
    assert all(torch.equal(a, b) for a, b in zip(got.unbind(), parts, strict=True))


def test_jagged_views():
    holes = torch.nested.narrow(torch.rand(2, 9, 3), 1, torch.tensor([1, 2]), torch.tensor([3, 5]), layout=torch.jagged)
    turned = torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(4, 3)], layout=torch.jagged).transpose(1, 2)
    for tensor in (holes, turned):
        assert all(torch.equal(a, b) for a, b in zip(carried(tensor).unbind(), tensor.unbind(), strict=True))


def test_jagged_offsets_are_checked():
    [header] = encode(torch.nested.nested_tensor([torch.ones(2), torch.ones(5)], layout=torch.jagged))
    with pytest.raises(WireError, match="offsets lie outside"):
        decode([header.replace(np.int64([0, 2, 7]).tobytes(), np.int64([0, 2, 99]).tobytes())])


def test_nested_tensordicts():
    table = TensorDict(
        {
            "ids": torch.arange(600).reshape(2, 300),
            "ragged": torch.nested.nested_tensor([torch.ones(1), torch.ones(3)], layout=torch.jagged),
            "inner": TensorDict({"x": torch.ones(2, 3, 4)}, batch_size=[2, 3]),
            "note": NonTensorData(data={"k": (1, 2)}, batch_size=[2]),
            "texts": NonTensorStack("a", ["b", 1]),
        },
        batch_size=[2],
    )
    got = carried(table)
    assert (type(got), got.batch_size, got["inner"].batch_size) == (TensorDict, (2,), (2, 3))
    assert torch.equal(got["ids"], table["ids"])
    assert [len(row) for row in got["ragged"].unbind()] == [1, 3]
    assert (type(got.get("note")), got.get("note").batch_size, got["note"]) == (NonTensorData, (2,), {"k": (1, 2)})
    assert (type(got.get("texts")), got.get("texts").tolist()) == (NonTensorStack, ["a", ["b", 1]])


def test_tensordict_names_devices_and_stacks():
    named = carried(TensorDict({"a": torch.ones(2)}, batch_size=[2], names=["row"], device="cpu"))
    assert (named.names, named.device) == (["row"], torch.device("cpu"))
    assert carried(TensorDict({}, batch_size=[])).batch_size == ()
    stack = carried(lazy_stack([TensorDict({"a": torch.ones(n)}) for n in (1, 2)]))
    assert [len(row["a"]) for row in stack.tensordicts] == [1, 2]
    grid = NonTensorStack(NonTensorStack("a", "b"), NonTensorStack("c", None))
    assert carried(grid).tolist() == [["a", "b"], ["c", None]]


def test_sparse_tensors_are_refused_by_name():
    with pytest.raises(WireError, match="sparse"):
        encode(torch.eye(2).to_sparse())

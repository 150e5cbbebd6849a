import dataclasses
import io
import pickle

import pytest
import torch
from torch.distributed.utils import _to_kwargs
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_map

import torchrec_io as tio
from tests.support import FIXTURES, plain, python


@pytest.fixture
def rows():
    return tio.Ragged(torch.tensor([[1, 2], [3, 4], [5, 6]]), torch.tensor([0, 2, 2, 3]))


def test_rows_are_indexed_like_a_list(rows):
    expected = [[[1, 2], [3, 4]], [], [[5, 6]]]
    assert (len(rows), rows.lengths.tolist(), plain(rows)) == (3, [2, 0, 1], expected)
    for index in (0, -1, 1, slice(1, None), slice(2, 1)):
        assert plain(rows[index]) == expected[index]
    with pytest.raises(IndexError):
        rows[3]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16, torch.bfloat16])
def test_padding_follows_each_row(rows, dtype):
    padded = rows.to(dtype).to_padded(9)
    assert padded.dtype == dtype
    assert padded.tolist() == [[[1, 2], [3, 4]], [[9, 9], [9, 9]], [[5, 6], [9, 9]]]


def test_it_converts_to_torchs_own_layouts(rows):
    assert torch.equal(rows.to_sparse().to_dense(), rows.to_padded())
    assert plain(list(rows.to_nested().unbind())) == plain(rows)
    moved = rows.to("meta", torch.float32)
    assert (moved.values.dtype, moved.offsets.dtype, moved.offsets.is_meta) == (
        torch.float32,
        torch.int64,
        True,
    )


class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        table = torch.tensor([[1.0], [10.0], [100.0]])
        self.bag = torch.nn.EmbeddingBag.from_pretrained(
            table, mode="sum", include_last_offset=True
        )

    def forward(self, batch):
        ids = batch["ids"]
        return self.bag(ids.values, ids.offsets)[:, 0] + ids.lengths / 2


def bags(values, offsets):
    return {"ids": tio.Ragged(torch.tensor(values), torch.tensor(offsets))}


def test_tree_functions_reach_both_tensors(rows):
    moved = tree_map(lambda tensor: tensor.to("meta"), {"x": rows})["x"]
    assert (type(moved), moved.values.is_meta, moved.offsets.is_meta) == (tio.Ragged, True, True)
    assert plain(dataclasses.replace(rows, values=rows.values[:, 0])) == [[1, 3], [], [5]]


def test_ddp_moves_it_and_still_moves_a_packed_sequence(rows):
    inputs = ({"x": rows}, pack_sequence([torch.ones(2)]))
    ((batch, packed),), (named,) = _to_kwargs(inputs, {"y": rows}, torch.device("meta"), True)
    for moved in (batch["x"], named["y"]):
        assert (type(moved), moved.device.type, moved.offsets.is_meta) == (tio.Ragged, "meta", True)
    assert packed.data.is_meta


def test_it_compiles_without_a_graph_break():
    model = torch.compile(Bag(), backend="eager", fullgraph=True)
    assert model(bags([0, 1, 2], [0, 2, 3])).tolist() == [12, 100.5]
    assert model(bags([2, 2, 2, 1], [0, 0, 3, 4])).tolist() == [0, 301.5, 10.5]
    negate = torch.compile(
        lambda r: tio.Ragged(-r.values, r.offsets), backend="eager", fullgraph=True
    )
    assert plain(negate(bags([0, 1, 2], [0, 2, 3])["ids"])) == [[0, -1], [-2]]


def test_an_exported_program_is_saved_and_takes_other_sizes():
    example, sizes = bags([0, 1, 2, 2], [0, 2, 3, 4]), {0: torch.export.Dim.AUTO}
    program = torch.export.export(Bag(), (example,), dynamic_shapes=({"ids": [sizes, sizes]},))
    torch.export.save(program, saved := io.BytesIO())
    model = torch.export.load(io.BytesIO(saved.getvalue())).module()
    assert model(bags([2, 2, 2, 1, 0], [0, 0, 3, 4, 5])).tolist() == [0, 301.5, 10.5, 1.5]


def test_the_default_torch_load_opens_what_version_0_1_saved(rows):
    script = "import sys, torch, torchrec_io; print(list(torch.load(sys.argv[1])['x']))"
    assert python("-c", script, FIXTURES / "ragged.pt").stdout == "[tensor([1]), tensor([2, 3])]\n"
    assert plain(pickle.loads(pickle.dumps(rows))) == plain(rows)

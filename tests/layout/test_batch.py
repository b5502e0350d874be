import dataclasses
import pickle
from typing import NamedTuple

import pytest
import torch
from transformers import BatchEncoding

from lightning_seqpar import Field
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.batch import find_sequences
from lightning_seqpar.layout.tree import leaves
from lightning_seqpar.step.shard import Settings, Shard
from tests import fitting, ranks

IDS = torch.arange(10, 18)[None]


class Keeps(fitting.Base):
    def validation_step(self, batch, batch_idx):
        self.seen = batch, batch.layout.local_shape if hasattr(batch, "layout") else None


def seen_by_the_step(batch, spec="shard"):
    module = Keeps(batch_spec=spec, layer=torch.nn.Linear(1, 1))
    trainer = fitting.trainer({"layout": "zigzag"})
    trainer.validate(module, fitting.SizedBatches([batch], trainer), verbose=False)
    batch, shape = module.seen
    return (
        {".".join(map(str, path)): x.tolist() if torch.is_tensor(x) else x for path, x in leaves(batch)},
        shape,
        type(batch).__name__,
    )


def shards(batch, spec="shard"):
    return [values for values, _, _ in ranks.run(2, seen_by_the_step, batch, spec)]


def documents(**batch):
    (sequences,) = find_sequences({"input_ids": IDS, **batch}, "shard")
    return sequences.documents.numbers.tolist()


def test_labels_are_shifted_before_sharding_and_keep_their_meaning():
    first, second = shards({"input_ids": IDS, "labels": IDS})
    assert (first["shift_labels"], second["shift_labels"]) == ([[11, 12, 17, -100]], [[13, 14, 15, 16]])
    assert first["labels"] == first["input_ids"] == [[10, 11, 16, 17]]


def test_no_token_predicts_the_next_document():
    first, second = shards({"input_ids": IDS, "labels": IDS, "cu_seqlens": torch.tensor([0, 2, 5, 8])})
    assert (first["shift_labels"], second["shift_labels"]) == ([[11, -100, 17, -100]], [[13, 14, -100, 16]])
    assert (first["position_ids"], second["position_ids"]) == ([[0, 1, 1, 2]], [[0, 1, 2, 0]])


def test_labels_that_are_already_shifted_stay():
    assert shards({"input_ids": IDS, "shift_labels": IDS})[0]["shift_labels"] == [[10, 11, 16, 17]]


def test_global_positions_are_added():
    assert shards({"input_ids": torch.ones(1, 16).long()})[0]["position_ids"] == [[0, 1, 2, 3, 12, 13, 14, 15]]


def test_multimodal_positions_split_on_their_last_axis():
    positions = torch.tensor([[0, 1, 2, 2, 2, 2, 4, 5], [0, 1, 2, 2, 3, 3, 4, 5], [0, 1, 2, 3, 2, 3, 4, 5]])[:, None]
    assert shards({"input_ids": IDS, "position_ids": positions})[1]["position_ids"] == positions[..., 2:6].tolist()
    assert documents(position_ids=positions) == [[0] * 8]
    assert documents(position_ids=positions[..., :4].repeat(1, 1, 2)) == [[0] * 4 + [1] * 4]


def test_where_documents_come_from():
    assert documents(position_ids=IDS + 90) == [[0] * 8]
    assert documents(position_ids=torch.tensor([[0, 1, 6, 7, 0, 0, 1, 2]])) == [[0, 0, 0, 0, 1, 2, 2, 2]]
    assert documents(attention_mask=torch.tensor([[0, 1, 1, 2, 2, 2, 0, 0]])) == [[-1, 0, 0, 1, 1, 1, -1, -1]]
    assert documents(cu_seq_lens_q=[0, 3, 3, 6], cu_seq_lens_k=[0, 3, 3, 6]) == [[0, 0, 0, 1, 1, 1, -1, -1]]
    two_rows = {"input_ids": IDS.view(2, 4)}
    assert documents(**two_rows, cu_seqlens=torch.tensor([0, 1, 4, 7])) == [[0, 1, 1, 1], [2, 2, 2, -1]]
    assert documents(**two_rows, cu_seqlens=torch.tensor([[0, 1, 4], [0, 3, 3]])) == [[0, 1, 1, 1], [2, 2, 2, -1]]


def test_side_fields_follow_the_spec_and_not_their_width():
    values = torch.arange(1.0, 11).view(2, 5)
    batch = {"input_ids": values.long(), "weights": values, "feature": values, "advantages": values[:, 0]}
    first, second = shards(batch, {"weights": Field(shift=True)})
    assert (first["weights"], second["weights"]) == ([[2, 0, 0], [7, 0, 0]], [[3, 4, 5], [8, 9, 10]])
    assert first["feature"] == values.tolist() and first["advantages"] == [1, 6]
    with pytest.raises(ValueError, match=r"'weights'.*Field\(\)"):
        find_sequences(batch, "shard")


@dataclasses.dataclass(frozen=True)
class Frozen:
    input_ids: torch.Tensor
    name: str = "text"


@dataclasses.dataclass(slots=True)
class Slotted:
    input_ids: torch.Tensor


class Pair(NamedTuple):
    input_ids: torch.Tensor
    labels: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "key"),
    [
        (BatchEncoding({"input_ids": IDS}), "input_ids"),
        (Frozen(IDS), "input_ids"),
        (Slotted(IDS), "input_ids"),
        (Pair(IDS, IDS), "labels"),
        ((IDS.float(), IDS), "1"),
        ([{"input_ids": IDS}, ["a", "b"]], "0.input_ids"),
        ({"inputs": {"input_ids": IDS}, "labels": IDS}, "labels"),
    ],
)
def test_containers_keep_their_type_and_carry_the_layout(batch, key):
    if isinstance(batch, Frozen):
        # Lightning cannot move a frozen dataclass to a device, so this one is sharded by hand.
        assert fitting.Base().shard_batch(batch).layout.local_shape == (1, 8)
        return
    values, shape, kind = ranks.run(2, seen_by_the_step, batch)[1]
    assert (values[key], shape, kind) == ([[12, 13, 14, 15]], (1, 4), type(batch).__name__)


def test_a_sharded_batch_can_be_saved_and_the_original_is_untouched():
    batch = {"input_ids": IDS, "labels": IDS}
    assert pickle.loads(pickle.dumps(fitting.Base().shard_batch(batch))).keys() == {
        *batch,
        "position_ids",
        "shift_labels",
    }
    assert list(batch) == ["input_ids", "labels"]


def test_sets_of_sequences_get_a_layout_each():
    batch = {"chosen_input_ids": IDS, "chosen_labels": IDS, "rejected_input_ids": IDS[:, :4], "beta": torch.ones(1)}
    first, _ = shards(batch)
    assert first["chosen_shift_labels"] == [[11, 12, 17, -100]] and first["rejected_position_ids"] == [[0, 3]]
    assert {name: layout.length for name, layout in fitting.Base().shard_batch(batch).layouts.items()} == {
        "chosen": 8,
        "rejected": 4,
    }


def test_a_bare_tensor():
    assert fitting.Base().shard_batch(IDS).shape == (1, 8)


def test_strings_pass_through():
    assert shards({"prompts": ["a", "b"]})[0] == {"prompts": ["a", "b"]}


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 5, 3])}, "falls from 5 to 3"),
        ({"cu_seqlens": torch.tensor([0, 9])}, "ends at 9"),
        ({"cu_seqlens": torch.tensor([3, 8])}, "start at 0"),
        ({"input_ids": IDS.view(2, 4), "cu_seqlens": torch.tensor([0, 8])}, "start of each of the 2 rows"),
        ({"cu_seq_lens_q": [0, 8], "cu_seq_lens_k": [0, 4]}, "differ between queries and keys"),
        ({"input_ids": IDS[:, :0]}, "empty"),
        ({"input_ids": IDS[0]}, r"\[rows, length\] tensor"),
        ({"position_ids": IDS[:, :5]}, "'position_ids' has shape"),
        ({"attention_mask": IDS != 13}, "middle of row 0"),
        ({"attention_mask": IDS != 17, "labels": IDS}, "Set them to -100"),
        ({"input_ids": None, "x": IDS}, "no `input_ids`"),
    ],
)
def test_bad_batches_are_named(batch, message):
    with pytest.raises(ValueError, match=message):
        (sequences,) = find_sequences({"input_ids": IDS, **batch}, "shard")
        Shard(sequences.documents, Settings(), Mesh(), IDS.device, sequences.host, sequences).take_fields(
            adds_targets=True
        )

"""A user's own convolution and recurrence, named in the plan."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_seqpar import Convolution, Field, Recurrence
from tests import fitting, ranks, tiny

WIDTH, HEADS, LENGTHS = 12, 3, [37, 2, 21, 9]
_generator = torch.Generator().manual_seed(0)
BATCH = {name: torch.randn(1, sum(LENGTHS), WIDTH, generator=_generator) for name in "xy"}
BATCH["cu_seqlens"] = torch.tensor([0, *LENGTHS]).cumsum(0)


class Decaying(nn.Module):
    """On `[rows, heads, tokens, size]`. The gate has no heads."""

    def __init__(self, fault):
        super().__init__()
        self.decay, self.fault = nn.Parameter(torch.randn(HEADS)), fault

    def forward(self, x, gate, gain, starts=None):
        starts = [0] if starts is None or self.fault == "ignores offsets" else starts.tolist()
        x, states = x.flip(2) if self.fault == "looks ahead" else x, []
        for at in range(x.shape[2]):
            state = 0 if at in starts else states[-1] * self.decay.sigmoid()[:, None]
            states.append(state + x[:, :, at] * gate[:, None, :, at] * gain[:, None])
        out = torch.stack(states, 2)
        return out + (self.fault == "mixes heads") * out.mean(1, keepdim=True), states[-1]


class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=2 if fault == "centred" else 4, dilation=2, groups=WIDTH)
        self.starts = BATCH["cu_seqlens"][:3] if fault == "has offsets of its own" else None
        self.scan, self.gain, self.out = Decaying(fault), nn.Parameter(torch.randn(HEADS)), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        y = F.silu(self.conv(x.mT))[..., : x.shape[1]]
        y = self.scan(y.unflatten(1, (HEADS, -1)).mT, x[:, :, :4].sigmoid().mT, self.gain.exp(), self.starts)[0]
        return x + self.out(y.transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block(fault), Block(fault)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Regression(fitting.Base):
    def context_parallel_plan(self):
        return self.plan

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.model(batch["x"]), batch["y"])


class OnShards(Regression):
    batch_spec = {"x": Field(), "y": Field()}

    def training_step(self, batch, batch_idx):
        return self.token_mean((self.model(batch["x"]) - batch["y"]).square().mean(2))


def plan(width=None, **changes):
    scan = {"dim": 2, "head_dim": 1, "shared": ["gate"], "per_head": ["decay", "gain"], **changes}
    return {"model.blocks.*.conv": Convolution(width=width), "model.blocks.*.scan": Recurrence(**scan)}


def fit(entries, fault=None, module=OnShards, strategy=None):
    batch = BATCH if module is OnShards else {name: BATCH[name] for name in "xy"}
    return fitting.fit(module(Net(fault), plan=entries), [batch], strategy)


def reference(lengths):
    def alone(model, batch):
        return F.mse_loss(torch.cat([model(x) for x in batch["x"].split(lengths, 1)], 1), batch["y"])

    return tiny.train(Net(), [BATCH], alone)


@pytest.mark.parametrize(("world", "offsets"), [(1, "starts"), (2, "starts"), (4, None)])
def test_packed_documents_on_shards(world, offsets):
    tiny.assert_trained_alike(ranks.run(world, fit, plan(offsets=offsets)), reference(LENGTHS))


@pytest.mark.parametrize("strategy", [{}, {"activation_checkpointing": "lean", "tile_size": 16, "fsdp": True}])
def test_blocks_between_whole_tensors(strategy):
    tiny.assert_trained_alike(ranks.run(2, fit, plan(), None, Regression, strategy), reference(sum(LENGTHS)))


@pytest.mark.parametrize(
    ("entries", "fault", "message"),
    [
        (plan(), "centred", "reads later ones"),
        (plan(width=3), None, "one value for each token"),
        (plan(), "looks ahead", "reads later ones"),
        (plan(), "mixes heads", "some heads alone give other results"),
        (plan(per_head=["gain"]), None, "`per_head` lacks a name"),
        (plan(per_head=["gain", "decays"]), None, "no argument, parameter or buffer `decays`"),
        (plan(shared=[]), None, "without heads in `shared`"),
        (plan(offsets="starts"), "ignores offsets", "do not keep documents apart"),
        (plan(offsets="starts"), "has offsets of its own", "for 2 documents, but the batch shows 4"),
    ],
)
@pytest.mark.abridged
def test_a_wrong_description_is_named(entries, fault, message):
    for each in ranks.errors(2, fit, entries, fault):
        assert message in each


def test_a_description_that_cannot_be_right_fails_at_once():
    with pytest.raises(ValueError, match="three different dimensions"):
        Recurrence(dim=1, head_dim=1)
    with pytest.raises(TypeError, match="lists of names"):
        Recurrence(per_head="decay")

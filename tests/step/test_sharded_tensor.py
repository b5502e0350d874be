"""Whatever a step does with a model's results, it gets what it gets on one device."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from lightning_seqpar.step import placement
from tests import fitting, ranks, tiny

V = tiny.VOCABULARY
BATCH = tiny.collate(tiny.rows([23], [(23, 9)]))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].reshape(-1, V), labels[:, 1:].reshape(-1), **options)


def picked(x, ids):
    return x[:, :-1].gather(-1, ids[:, 1:, None]).squeeze(-1)


def in_pieces(logits, labels):
    pieces = zip(logits.reshape(-1, V).split(5), labels.flatten().split(5), strict=True)
    return torch.cat([F.cross_entropy(*piece, reduction="none") for piece in pieces])


# Of the logits z, the last hidden states h, the labels y and the ids i. None of these may gather z or h.
SHARDED = {
    "shifted loss": lambda z, h, y, i: shifted(z, y),
    "another ignore_index": lambda z, h, y, i: shifted(z, y.clamp(min=0), ignore_index=0, label_smoothing=0.1),
    "sum": lambda z, h, y, i: shifted(z.float() / 0.7, y, reduction="sum"),
    "per token": lambda z, h, y, i: F.cross_entropy(z[:, :-1].transpose(1, 2), y[:, 1:], reduction="none"),
    "contiguous": lambda z, h, y, i: torch.nn.CrossEntropyLoss()(
        z[..., :-1, :].contiguous().view(-1, V), y[..., 1:].flatten()
    ),
    "sequence first": lambda z, h, y, i: F.cross_entropy(z.transpose(0, 1).flatten(0, 1), y.T.flatten()),
    "class weights": lambda z, h, y, i: shifted(z, y, weight=torch.linspace(1, 2, V, device=y.device)),
    "selected tokens": lambda z, h, y, i: F.cross_entropy(z[y > 50], y[y > 50]),
    "cropped vocabulary": lambda z, h, y, i: F.cross_entropy(z[..., :90].flatten(0, 1), (i % 90).flatten()),
    "soft cap": lambda z, h, y, i: shifted(3 * torch.tanh(z / 3), y),
    "nll_loss": lambda z, h, y, i: F.nll_loss(F.log_softmax(z, dim=-1).view(-1, V), y.view(-1)),
    "pieces": lambda z, h, y, i: in_pieces(z, y).sum(),
    "pieces, read": lambda z, h, y, i: in_pieces(z, y) * 2,
    "log_softmax and gather": lambda z, h, y, i: picked(z.log_softmax(-1), i),
    "gather and logsumexp": lambda z, h, y, i: picked(z, i) - torch.logsumexp(z[:, :-1], dim=-1),
    "entropy": lambda z, h, y, i: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "accuracy": lambda z, h, y, i: (z.detach().argmax(-1) == i).float().mean() + z.max(-1).values.mean(),
    "top k": lambda z, h, y, i: z.topk(2).values.sum(2),
    "two classes": lambda z, h, y, i: z[..., 5] - z[..., [6, 7]].mean(-1),
    "last token": lambda z, h, y, i: z[:, -1],
    "each row's own token": lambda z, h, y, i: h[torch.arange(2), torch.tensor([4, 20])].tanh(),
    "a norm": lambda z, h, y, i: (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-3)).amax(-1),
    "modulation": lambda z, h, y, i: (F.layer_norm(h, (64,)) * i[:, :1, None] + i[..., None]).amax(dim=-1),
    "heads": lambda z, h, y, i: h.view(2, -1, 8, 8).transpose(1, 2).softmax(-1).transpose(1, 2).flatten(2).std(-1),
    "a tied head": lambda z, h, y, i: shifted(h @ torch.arange(64.0 * V, device=y.device).view(64, V).sin(), y),
    "in place": lambda z, h, y, i: shifted(z.mul(1.5).div_(2), y),
    "checkpoint": lambda z, h, y, i: checkpoint(shifted, z, y, use_reentrant=False),
}


def assigned(z, h, y, i):
    early = h[:, :9]
    h[:, 3] = 0
    h[:, 5:12] *= 2
    early.add_(1)
    return h.sum(1) + early.sum(1)


def with_hook(z, h, y, i):
    h = h * 1
    h.register_hook(lambda gradient: gradient * gradient.abs().mean())
    return h.sin().sum(-1)


GATHERED = {
    "pooling": lambda z, h, y, i: h.mean(1) + h.amax(1),
    "a shift": lambda z, h, y, i: (h[:, 1:] - h[:, :-1]).square().cumsum(1),
    "soft targets": lambda z, h, y, i: F.cross_entropy(z.mT, z.detach().flip(1).softmax(-1).mT),
    "joined": lambda z, h, y, i: torch.cat([h, h.flip(0)], 1) @ h.mT,
    "a custom function": lambda z, h, y, i: Doubled.apply(h).sum(-1) + h.sum(-1),
    "a custom function on logits": lambda z, h, y, i: shifted(Doubled.apply(z), y) + shifted(z, y),
    "reentrant checkpoint": lambda z, h, y, i: checkpoint(lambda x: x.tanh().mean(1), h, use_reentrant=True),
    "assignment": lambda z, h, y, i: assigned(z, h * 1, y, i),
    "a hook": with_hook,
    "copies": lambda z, h, y, i: h.clone() + pickle.loads(pickle.dumps(h.detach())) * copy.deepcopy(h.detach()),
    "numpy": lambda z, h, y, i: h.sum(-1) * float(z.detach().cpu().numpy().std()) * len(list(h)),
}


def objective(name, model, batch):
    output = model(batch["input_ids"], output_hidden_states=True)
    result = (SHARDED | GATHERED)[name](output.logits, output.hidden_states[-1], batch["labels"], batch["input_ids"])
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    return (result * (2 + weights)).mean()


class Reads(fitting.Base):
    def training_step(self, batch, batch_idx):
        return objective(self.name, self.model, batch)


def fit(name):
    sizes, gather = [0], placement.Placement.gather

    def noting(self, local, purpose):
        sizes.append(self.index.size * local.shape[1:].numel())
        return gather(self, local, purpose)

    with mock.patch.object(placement.Placement, "gather", noting):
        model = {"num_hidden_layers": 1}
        result = fitting.fit_tiny([BATCH], model=model, module=Reads, attributes={"name": name, "loss_chunk_size": 4})
    return result | {"largest": max(sizes)}


@pytest.mark.parametrize("name", SHARDED | GATHERED)
def test_it_equals_an_ordinary_tensor(name):
    expected = tiny.train(tiny.model(num_hidden_layers=1), [BATCH], lambda model, batch: objective(name, model, batch))
    for world in (1, 3):
        results = ranks.run(world, fit, name)
        tiny.assert_trained_alike(results, expected)
        assert name in GATHERED or all(result["largest"] <= 2 * V for result in results)


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["class weights", "selected tokens", "pieces", "modulation", "assignment"])
def test_on_an_accelerator(name):
    expected = tiny.train(tiny.model(num_hidden_layers=1), [BATCH], lambda model, batch: objective(name, model, batch))
    tiny.assert_trained_alike(ranks.run(2, fit, name), expected)


PADDED = tiny.collate(tiny.rows([23], [11]))
AT_PADDING = {
    "cross-entropy": lambda z, h, i, mask: shifted(z, i),
    "log-probabilities": lambda z, h, i, mask: picked(z.log_softmax(-1), i).mean(),
    "pooling": lambda z, h, i, mask: h.mean(1).square().mean(),
}
MASKED = {
    "log-probabilities": lambda z, h, i, mask: (picked(z.log_softmax(-1), i) * mask[:, 1:]).mean(),
    "per-token losses": lambda z, h, i, mask: (F.cross_entropy(z.mT, i, reduction="none") * mask).mean(),
    "pooling": lambda z, h, i, mask: (h * mask[..., None]).sum(1).square().mean(),
}


def padded_objective(model, batch, name, is_masked):
    output = model(batch["input_ids"], attention_mask=batch["attention_mask"], output_hidden_states=True)
    return (MASKED if is_masked else AT_PADDING)[name](
        output.logits, output.hidden_states[-1], batch["input_ids"], batch["attention_mask"]
    )


class ReadsPadded(fitting.Base):
    def training_step(self, batch, batch_idx):
        return padded_objective(self.model, batch, *self.form)


@pytest.mark.parametrize("name", AT_PADDING)
@pytest.mark.parametrize("world", [1, 2])
def test_a_loss_that_reads_padding_raises(world, name):
    messages = ranks.errors(world, fitting.fit_tiny, [PADDED], module=ReadsPadded, attributes={"form": (name, False)})
    assert all("reads the model's output at padding" in each for each in messages)


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("remove_padding", [False, True])
def test_one_that_masks_it_afterwards_does_not(name, remove_padding):
    expected = tiny.train(tiny.model(), [PADDED], lambda model, batch: padded_objective(model, batch, name, True))
    options = {"module": ReadsPadded, "attributes": {"form": (name, True)}}
    tiny.assert_trained_alike(
        ranks.run(2, fitting.fit_tiny, [PADDED], {"remove_padding": remove_padding}, **options), expected
    )


class ReadsAlone(fitting.Base):
    def training_step(self, batch, batch_idx):
        output, self.errors = self.model(**batch), []
        shared = output.logits.clone()
        for read in (
            lambda: self.model(**batch),
            lambda: output.logits[:, 2:].argmax(-1),
            shared.sum,
            output.logits.sum,
        ):
            try:
                assert self.global_rank or read() is not None
            except RuntimeError as error:
                self.errors.append(str(error))
        return output.loss


def read_alone():
    module = ReadsAlone(tiny.model())
    return fitting.fit(module, [BATCH]) | {"errors": module.errors}


def test_a_read_on_one_rank_works_or_raises_and_the_others_go_on():
    results = ranks.run(2, read_alone, timeout=30)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [BATCH], lambda model, batch: model(**batch).loss))
    model_call, read = results[0]["errors"]
    assert "LlamaForCausalLM" in model_call and "`argmax`" in read and "has gone on without it" in read


def gather_too_much():
    with mock.patch.object(placement, "_host_memory", lambda: 2**16):
        fit("soft targets")


def test_a_gather_that_cannot_fit_names_the_operation():
    assert all("no room for `flip`" in each and "(2, 23, 97)" in each for each in ranks.errors(2, gather_too_much))

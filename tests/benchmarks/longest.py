"""Activation checkpointing beside DeepSpeed's long-sequence recipe: memory, FLOPs, traffic and time."""

import types
from contextlib import suppress
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lightning_seqpar.distributed import transfer
from tests import fitting, ranks, tiny
from tests.benchmarks.harness import agree, log_normal_documents, medians, show, show_times
from tests.benchmarks.training import WithDeepSpeed, quiet
from tests.memory import LiveBytes

# Llama-3-8B's proportions.
LLAMA = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 8, "num_key_value_heads": 2}
LLAMA |= {"num_hidden_layers": 2, "vocab_size": 1024, "attention": "sdpa", "max_position_embeddings": 2**17}
LLAMA |= {"initializer_range": 0.02}
WIDER = {**LLAMA, "family": "qwen3", "hidden_size": 512, "intermediate_size": 1536, "head_dim": 64}
WHOLE = 2**30


class Recipe(WithDeepSpeed):
    """Ulysses, a checkpoint around each block, `TiledMLP` and the tiled loss, with tiles of `tile` tokens."""

    def __init__(self, model, tile, is_reentrant):
        from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

        super().__init__(model)
        fitting.enable_checkpointing(model, is_reentrant)
        self.tile, self.tiled_loss = tile, TiledFusedLogitsLoss.apply

        def tiled(mlp, x):
            return TiledMLP.apply(type(mlp).forward, mlp, x, -(-x.shape[1] // tile), list(mlp.parameters()))

        for layer in model.model.layers:
            layer.mlp.forward = types.MethodType(tiled, layer.mlp)

    def scaled_loss(self, hidden, targets, scale):
        def on_tile(head, x, y):
            return F.cross_entropy(head(x).float(), y, reduction="sum") * scale

        head, tiles = self.model.lm_head, -(-hidden.shape[1] // self.tile)
        return self.tiled_loss(on_tile, head, hidden, targets, None, tiles, list(head.parameters()), "sum")

    def training_step(self, batch, batch_idx):
        transformers.AttentionInterface.register("ulysses", self.attention)
        return super().training_step(batch, batch_idx)


def contender(name, sizes, loss_token_budget=512):
    """A module and its strategy."""
    model = tiny.model(**sizes)
    kind, *options = name.split(", ")
    tile = next((int(each.split()[-1]) for each in options if each.startswith("tiles of")), "auto")
    if kind == "DeepSpeed":
        return Recipe(model, tile, "reentrant" in options), "ddp"
    strategy = {"attention": "ulysses" if "Ulysses" in options else "ring", "activation_offload": "offload" in options}
    if kind == "the model's own":
        fitting.enable_checkpointing(model)
    else:
        strategy |= {"activation_checkpointing": kind, "tile_size": WHOLE if "no tiles" in options else tile}
    return fitting.LanguageModel(model, loss_token_budget=loss_token_budget), strategy


def batch_of(documents):
    batch = tiny.collate(tiny.rows(documents))
    return {"position_ids": torch.arange(sum(documents))[None], **batch}


def with_steps(names, sizes, body, steps=None):
    """Start each contender's `fit` inside the one before, and give `body` their forward and backward passes."""
    if not names:
        return body(steps)
    quiet()
    (module, strategy), result = contender(names[0], sizes), []

    def step(batch):
        module.zero_grad()
        loss = module.training_step(batch, 0)
        loss.backward()
        return loss.detach(), module.model.model.layers[0].self_attn.k_proj.weight.grad

    class Inside(L.Callback):
        def on_train_batch_start(self, *_):
            result.append(with_steps(names[1:], sizes, body, {**(steps or {}), names[0]: step}))
            raise TimeoutError

    # DDP's own hooks would average the peer's gradients, which ours leave out here.
    trainer = fitting.trainer(strategy, callbacks=[Inside()])
    trainer.strategy.configure_ddp = lambda: None
    with suppress(TimeoutError):
        trainer.fit(module, iter([batch_of([64])]))
    return result[0]


def on_worst_rank(value):
    dist.all_reduce(value := torch.tensor(float(value)), dist.ReduceOp.MAX)
    return float(value)


def peak_bytes(run):
    """Of live tensors. The profiler would miss what gloo's threads free."""
    with LiveBytes() as memory:
        run()
    return memory.peak


def peaks(lengths, steps):
    found = {}
    for name, step in steps.items():
        # The check runs in the first step at a length, and here once for all of them.
        step(batch_of([max(lengths)]))
        found[name] = [on_worst_rank(peak_bytes(partial(step, batch_of([length])))) for length in lengths]
    return found


def main():
    peer_forms = ["DeepSpeed, tiles of 128", "DeepSpeed, tiles of 128, reentrant"]
    names, lengths = (
        ["lean", "lean, tiles of 512", "lean, Ulysses", "fast", "the model's own", *peer_forms],
        (16384, 32768),
    )
    found = ranks.run(2, with_steps, names, LLAMA, partial(peaks, lengths), timeout=3000)[0]
    vector = 4 * LLAMA["hidden_size"] / 2
    growth = {name: (high - low) / (lengths[1] - lengths[0]) / vector for name, (low, high) in found.items()}
    print(
        f"\nA step's peak on 2 ranks, in hidden vectors for each local token: at {lengths[1]:,} tokens, and its growth"
    )
    for name in names:
        print(f"  {name}: {found[name][1] / lengths[1] / vector:.1f}, {growth[name]:.1f}")
    for name in names[:2]:
        show(
            f"{name}: tokens a byte over DeepSpeed's",
            min(found[x][1] for x in peer_forms) / found[name][1],
            at_least=1.5,
        )
        show(f"{name}: the same by growth", min(growth[x] for x in peer_forms) / growth[name], at_least=1.5)


class Flops(TorchDispatchMode):
    """torch's own counter follows modules with hooks, which DeepSpeed's tiles break, and leaves out CPU attention."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket
        result = function(*args, **kwargs)
        if "flash_attention_for_cpu" in name.__name__:
            is_backward = name.__name__.endswith("backward")
            (_, heads, queries, size), keys = args[is_backward].shape, args[is_backward + 1].shape[2]
            is_causal = any(each is True for each in (*args, *kwargs.values()))
            pairs = queries * keys - is_causal * keys * (keys - 1) // 2
            self.total += (10 if is_backward else 4) * heads * size * pairs
        elif name in flop_registry:
            self.total += flop_registry[name](*args, **kwargs, out_val=result)
        return result


def bytes_sent():
    """By all ranks."""
    dist.all_reduce(total := torch.tensor(sum(each.bytes_sent for each in transfer._TRAFFIC.values())))
    return int(total)


def costs(documents, repeats, steps):
    batch, found = batch_of(documents), {"flops": {}, "bytes": {}}
    results = {name: [x.clone() for x in step(batch)] for name, step in steps.items()}
    for name, step in steps.items():
        for x in results[name]:
            dist.all_reduce(x)
        agree(name, results[name], next(iter(results.values())), 1e-4)
        before = bytes_sent()
        with Flops() as counter:
            step(batch)
        found["flops"][name] = on_worst_rank(counter.total)
        found["bytes"][name] = bytes_sent() - before
    return found | {"seconds": medians({name: partial(step, batch) for name, step in steps.items()}, repeats)}


def speed():
    peer_forms = ["DeepSpeed, tiles of 512", "DeepSpeed, tiles of 2048"]
    names = ["fast", "fast, no tiles", "lean", "lean, no tiles", "the model's own", *peer_forms]
    packed = log_normal_documents(8192, 6, 1, 0)
    for title, sizes, documents, repeats in (
        ("Llama, one document", LLAMA, [8192], 7),
        ("Llama, packed", LLAMA, packed, 9),
        ("Qwen3 of width 512, packed", WIDER, packed, 3),
    ):
        found = ranks.run(2, with_steps, names, sizes, partial(costs, documents, repeats), timeout=3000)[0]
        seconds, flops, sent = found["seconds"], found["flops"], found["bytes"]
        show_times(f"{title}, 8,192 tokens on 2 ranks", seconds)
        targets = len(documents) == 1
        show(
            "fast: DeepSpeed's FLOPs over ours", flops[peer_forms[0]] / flops["fast"], at_least=1.2 if targets else None
        )
        show("fast: times DeepSpeed", min(seconds[name] for name in peer_forms) / seconds["fast"], at_least=1)
        show("lean: times DeepSpeed", min(seconds[name] for name in peer_forms) / seconds["lean"])
        if targets:
            show("fast: traffic over that of the model's own", sent["fast"] / sent["the model's own"], at_most=0.75)
        for kind in ("fast", "lean"):
            show(f"{kind}: time lost to tiles, %", 100 * (seconds[kind] / seconds[f"{kind}, no tiles"] - 1), at_most=5)

"""Small stock models, data, and one-process references. Nothing here uses the library."""

import torch
import torch.nn.functional as F
import transformers

VOCABULARY, LEARNING_RATE = 97, 0.05
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    # Large enough that attention is far from uniform.
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def model(family="llama", task="CausalLM", seed=0, attention="eager", **config):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **config})
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        built = getattr(transformers, f"AutoModel{'For' * bool(task)}{task}").from_config(
            config, attn_implementation=attention
        )
        for name, parameter in built.named_parameters():
            if name.endswith("bias") or "sinks" in name:
                parameter.data.normal_(std=0.2)
            elif name.endswith("A_log"):
                # A recurrence that forgets within a token would hide a state that is lost at a cut.
                parameter.data.uniform_(-4, -1)
    return built.train()


def document(length, seed, targets=None):
    """Token ids and labels. With `targets`, only that many of the last tokens are predicted."""
    ids = torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed))
    labels = ids.clone()
    if targets is not None:
        labels[: length - targets] = -100
    return ids, labels


def rows(*lengths, seed=0):
    """For each row, its documents, given as lengths or as (length, targets)."""
    specs = [[spec if isinstance(spec, tuple) else (spec, None) for spec in row] for row in lengths]
    return [
        [document(length, 1000 * seed + 50 * r + d, targets) for d, (length, targets) in enumerate(row)]
        for r, row in enumerate(specs)
    ]


def collate(rows, form="auto"):
    """A batch whose documents show in `position_ids` or `cu_seqlens`, with padding on the right or the left."""
    lengths = [sum(len(ids) for ids, _ in row) for row in rows]

    def stack(parts, fill):
        pads = [(max(lengths) - length, 0) if form == "left" else (0, max(lengths) - length) for length in lengths]
        return torch.stack([F.pad(torch.cat(row), pad, value=fill) for row, pad in zip(parts, pads, strict=True)])

    batch = {
        "input_ids": stack([[ids for ids, _ in row] for row in rows], 0),
        "labels": stack([[labels for _, labels in row] for row in rows], -100),
    }
    if len(set(lengths)) > 1:
        batch["attention_mask"] = stack([[torch.ones_like(ids) for ids, _ in row] for row in rows], 0)
    if form == "cu_seqlens":
        batch["cu_seqlens"] = torch.tensor([0, *(len(ids) for row in rows for ids, _ in row)]).cumsum(0).int()
    elif any(len(row) > 1 for row in rows):
        batch["position_ids"] = stack([[torch.arange(len(ids)) for ids, _ in row] for row in rows], 0)
    return batch


def document_losses(model, rows):
    """The summed loss and the target count of each document, run alone."""
    results = []
    for ids, labels in (document for row in rows for document in row):
        logits = model(input_ids=ids[None]).logits[0]
        results.append((F.cross_entropy(logits[:-1], labels[1:], reduction="sum"), int((labels[1:] != -100).sum())))
    return results


def token_mean(model, micro_batches):
    results = [result for rows in micro_batches for result in document_losses(model, rows)]
    return sum(loss for loss, _ in results) / max(sum(count for _, count in results), 1)


def batch_mean(model, micro_batches):
    return sum(token_mean(model, [rows]) for rows in micro_batches) / len(micro_batches)


def sample_mean(model, micro_batches):
    means = [loss / count for rows in micro_batches for loss, count in document_losses(model, rows) if count]
    return sum(means) / max(len(means), 1)


def accumulated(count, objective=token_mean):
    """The objective's gradient, with the value that Lightning reports: the micro-batches' own losses over `count`."""

    def with_reported_value(model, micro_batches):
        loss = objective(model, micro_batches)
        with torch.no_grad():
            reported = sum(objective(model, [rows]) for rows in micro_batches) / count
        return loss - loss.detach() + reported

    return with_reported_value


def train(model, steps, objective=token_mean, optimizer=None, clip=None):
    """Plain SGD over `steps`, each whatever `objective` takes."""
    optimizer = optimizer or torch.optim.SGD([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    result = {"losses": [], "gradients": [], "norms": []}
    for step in steps:
        optimizer.zero_grad()
        loss = objective(model, step)
        loss.backward()
        result["losses"].append(loss.detach())
        result["gradients"].append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})
        result["norms"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf))
        optimizer.step()
    return result | {"weights": {name: p.detach().clone() for name, p in model.named_parameters()}}


def assert_close(ours, theirs, tolerance=1e-5, where="result"):
    """By norm, with a small absolute floor, through lists and dicts."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), f"{where}: {set(ours) ^ set(theirs)}"
        for key in theirs:
            assert_close(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), f"{where}: {len(ours)} items, not {len(theirs)}"
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_close(*pair, tolerance, f"{where}[{index}]")
    else:
        ours, theirs = (torch.as_tensor(x).detach().cpu().double() for x in (ours, theirs))
        assert ours.shape == theirs.shape, f"{where}: shape {ours.shape}, not {theirs.shape}"
        error = (ours - theirs).norm()
        assert error <= tolerance * theirs.norm() + tolerance / 10, (
            f"{where}: off by {error:.3g} in {theirs.norm():.3g}"
        )


def assert_trained_alike(results, expected, tolerance=1e-5):
    """Every rank's losses, first gradients and final weights."""
    for ours in results:
        assert_close(ours["gradients"][0], expected["gradients"][0], tolerance, "gradients")
        assert_close(ours["losses"], expected["losses"], tolerance, "losses")
        assert_close(ours["weights"], expected["weights"], tolerance, "weights")


def without_prefix(result):
    """For a reference that trained a whole LightningModule: its names as `fitting.Recorder` gives them."""

    def renamed(tensors):
        return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}

    return result | {"gradients": list(map(renamed, result["gradients"])), "weights": renamed(result["weights"])}

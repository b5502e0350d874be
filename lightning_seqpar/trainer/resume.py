"""Each data rank's place in its stateful loaders, in a checkpoint."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_seqpar.distributed.collectives import broadcast_object, gather_objects
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.accumulation import ReadAhead, stateful_loaders
from lightning_seqpar.trainer.checkpoints import FORMAT_VERSION, check_version
from lightning_seqpar.trainer.strategy import mesh_of

_KEY = "lightning_seqpar"


def is_mid_epoch(trainer: Trainer) -> bool:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return progress.current.ready > 0 and not progress.is_last_batch


def save_loader_states(trainer: Trainer, checkpoint: dict[str, Any], read_ahead: ReadAhead) -> None:
    mesh, loaders = mesh_of(trainer), stateful_loaders(trainer)
    checkpoint[_KEY] = own = {"version": FORMAT_VERSION, "data_size": mesh.data_size}
    # Such a loader keeps one position for all ranks, and follows Lightning's batch counter itself.
    if "loops" not in checkpoint or all(getattr(loader, "resumes_on_any_data_size", False) for loader in loaders):
        return
    states = gather_objects(broadcast_object(read_ahead.loader_states(), mesh.peers), mesh.data)
    own |= {"loaders": states, "mid_epoch": is_mid_epoch(trainer)}  # type: ignore[dict-item]
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states[0]


def restore_loader_states(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Put this data rank's states where Lightning will look for them."""
    own = checkpoint.get(_KEY)
    if own is None:
        return
    check_version(own["version"])
    if "loaders" not in own or trainer.state.fn != TrainerFn.FITTING:
        return
    mesh, states = mesh_of(trainer), []
    if own["data_size"] == mesh.data_size:
        states = own["loaders"][mesh.data_rank]
    elif own["mid_epoch"]:
        raise RuntimeError(
            f"The checkpoint was saved in the middle of an epoch on {own['data_size']} data ranks, and this run has "
            f"{mesh.data_size}, so its loaders would repeat or skip data. Resume with {own['data_size']} data ranks, "
            "or from a checkpoint at the end of an epoch."
        )
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states


def resume_loaders(trainer: Trainer) -> None:
    """Lightning leaves the states unused if it set the loaders up early, as `estimated_stepping_batches` makes it."""
    states, loaders = private.take_unloaded_states(trainer), stateful_loaders(trainer)
    if not states or not is_mid_epoch(trainer) or any(getattr(x, "resumes_on_any_data_size", False) for x in loaders):
        return
    progress: Any = trainer.fit_loop.epoch_progress.current
    for loader in private.training_loaders(trainer):
        private.set_sampler_epoch(loader, progress.processed)
    if len(loaders) != len(states):
        raise RuntimeError(f"The checkpoint has the states of {len(states)} loaders, and this run has {len(loaders)}.")
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(state)
    iter(private.fetcher_of(trainer.fit_loop))

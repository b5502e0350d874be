"""Sharding a module's parameters, for tensor parallelism and FSDP."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

from lightning_seqpar.distributed.collectives import broadcast_object
from lightning_seqpar.distributed.gradients import is_offloaded
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.tree import map_tensors
from lightning_seqpar.model_parallel.tensor_plan import TensorPlan
from lightning_seqpar.models.installation import transformers_models
from lightning_seqpar.models.names import called_models, match_modules, stacks
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.wrappers import fsdp_modules


def shard_parameters(
    module: nn.Module,
    mesh: Mesh,
    device: torch.device,
    styles: Mapping[str, Any] | None,
    *,
    splits_sequence: bool,
    fsdp: bool,
    gathered: torch.dtype | None,
    offloads: bool,
) -> None:
    """Give every rank its part of rank 0's weights, one block at a time. Other ranks may start on the meta device.

    ``gathered`` is the dtype that autocast will run in, and so the one that FSDP gathers matrices in. With
    ``offloads``, FSDP's shards and their gradients stay on the host, and the optimizer runs there.
    """
    placer = _Placer(module, mesh, device, _tensor_plan(module, mesh, styles, splits_sequence))
    units = _fsdp_units(module) if fsdp else []
    for unit, is_model in units:
        placer.place(unit)
        options = {} if gathered is None else _mixed_precision(unit, gathered)
        if offloads and device.type != "cpu":
            options["offload_policy"] = CPUOffloadPolicy()
        # A model's own parameters are needed again at once, by the loss and by backward.
        fully_shard(unit, mesh=mesh.fsdp_mesh, reshard_after_forward=not is_model, **options)
        placer.forget_parameters()
    placer.place(module)
    if gathered is not None:
        _keep_embeddings_precise([unit for unit, _ in units])


def move_to_device(module: nn.Module, device: torch.device) -> None:
    """``module.to(device)``, which leaves offloaded shards on the host."""

    def sparing(apply: Callable, move: Callable) -> nn.Module:
        return apply(lambda x: x if is_offloaded(x) else move(x))

    with Swaps() as swaps:
        swaps.wrap(module, sparing, method="_apply")
        module.to(device)


def _mixed_precision(unit: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
    """Round what autocast would round anyway, and nothing else: not a block's inputs, such as RoPE tables."""
    return {
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        # Norms, biases and decay rates are small, and stay whole and precise on every rank.
        "ignored_params": {parameter for parameter in unit.parameters() if parameter.ndim < 2},
    }


def _keep_embeddings_precise(units: list[nn.Module]) -> None:
    """The residual stream and the RoPE tables take their dtype from the embeddings, which autocast leaves in fp32."""
    for embedding in {each for unit in units for each in unit.modules() if isinstance(each, nn.Embedding)}:
        embedding.register_forward_hook(partial(_cast_output, embedding.weight.dtype))


def _cast_output(dtype: torch.dtype, module: nn.Module, inputs: Any, output: Any) -> Any:
    return map_tensors(output, lambda x: x.to(dtype) if x.is_floating_point() else x)


def _tensor_plan(
    module: nn.Module, mesh: Mesh, declared: Mapping[str, Any] | None, splits_sequence: bool
) -> TensorPlan | None:
    if mesh.tensor is None:
        return None
    if fsdp_modules(module):
        meshes = {x.device_mesh.mesh_dim_names or () for x in module.parameters() if isinstance(x, DTensor)}
        if declared is None and any("tensor" in names for names in meshes):
            # The module has done both itself.
            return None
        raise RuntimeError(
            "Tensor parallelism must come before FSDP. In `configure_model`, call "
            "`self.trainer.strategy.apply_tensor_parallelism()` before `fully_shard`."
        )
    models_own: dict[nn.Module, str] = {}
    for model in transformers_models(module):
        from lightning_seqpar.models.transformers.anatomy import tensor_parallel_styles

        models_own |= tensor_parallel_styles(model)
    users = {each: style for _, each, style in match_modules(module, declared or {}, "tensor_parallel_plan()")}
    plan = TensorPlan(module, models_own, users, mesh.tensor, splits_sequence)
    has_own_layers = declared is not None or any(isinstance(parameter, DTensor) for parameter in module.parameters())
    if not plan.styles and not plan.torch_styles and not has_own_layers:
        raise ValueError(
            f"`tensor_parallel_size={mesh.tensor_size}` would split nothing: the model has no `tp_plan`. Define "
            "`tensor_parallel_plan()`, returning for example {'*.up': 'colwise', '*.down': 'rowwise'}."
        )
    return plan


def _fsdp_units(root: nn.Module) -> list[tuple[nn.Module, bool]]:
    """Each block, then each model that the step calls. One that shares a parameter with other modules stays whole."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for each in module.modules() for parameter in each.parameters(recurse=False))

    blocks = dict.fromkeys((block for stack in stacks(root) for block in stack), False)
    models = dict.fromkeys((model for model in called_models(root) if any(stacks(model))), True)
    total = uses(root)
    units = [(unit, is_model) for unit, is_model in (blocks | models).items() if uses(unit).items() <= total.items()]
    if not units:
        raise ValueError(
            "`fsdp=True` found no blocks to shard. Keep the model's blocks in an `nn.ModuleList`, or call "
            "`fully_shard` yourself in `configure_model` and pass `fsdp='manual'`."
        )
    return units


class _Described(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool


def first_ranks_tensors(named: Iterable[tuple[str, Tensor]]) -> dict[str, _Described]:
    """Raises unless this rank has the same names and shapes."""
    own = {name: _Described(tuple(x.shape), x.dtype, x.is_meta) for name, x in named}
    first = broadcast_object(own, dist.group.WORLD)
    for name in {**first, **own}:
        if name not in own or name not in first or own[name].shape != first[name].shape:
            raise RuntimeError(f"This rank's model differs from rank 0's at {name!r}. Build one model on all ranks.")
    return first


class _Placer:
    def __init__(self, root: nn.Module, mesh: Mesh, device: torch.device, plan: TensorPlan | None) -> None:
        self.mesh, self.device, self.plan = mesh, device, plan
        self.done: set[nn.Module] = set()
        # The old tensor stays in the value, so that its id is not used again.
        self.replaced: dict[int, tuple[Tensor, Tensor]] = {}
        named = [*root.named_parameters(), *root.named_buffers()]
        first = first_ranks_tensors(named)
        for name in (name for name, x in first.items() if x.is_meta):
            raise RuntimeError(f"{name!r} is on the meta device on rank 0, which must hold the weights to send.")
        self.dtypes = {id(x): first[name].dtype for name, x in named}

    def place(self, unit: nn.Module) -> None:
        pending = [module for module in unit.modules() if module not in self.done]
        self.done.update(pending)
        for module in pending:
            stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
            for store in stores:
                for name, x in store.items():
                    if x is not None and not isinstance(x, DTensor):
                        if id(x) not in self.replaced:
                            self.replaced[id(x)] = (
                                x,
                                self._placed(x, self.plan and self.plan.shard_dims.get((module, name))),
                            )
                        store[name] = self.replaced[id(x)][1]
        for module in pending:
            if self.plan is not None and module in self.plan.torch_styles:
                parallelize_module(module, self.mesh.tensor_mesh, self.plan.torch_styles[module])

    def forget_parameters(self) -> None:
        """Free the whole tensors of a unit that has been sharded. No other module shares its parameters."""
        self.replaced = {key: pair for key, pair in self.replaced.items() if not isinstance(pair[0], nn.Parameter)}

    def _placed(self, x: Tensor, dim: Any) -> Tensor:
        dtype = self.dtypes[id(x)]
        if x.is_meta:
            value = torch.empty(x.shape, dtype=dtype, device=self.device)
        else:
            value = x.detach().to(self.device, dtype).contiguous()
        dist.broadcast(value, 0)
        if dim is not None:
            value = own_part(value, self.mesh.tensor_mesh, [Shard(dim)])
        if not isinstance(x, nn.Parameter):
            return value
        placed = nn.Parameter(value, x.requires_grad)
        # Frees the whole tensor now, not when all blocks are done.
        x.data = x.new_empty(0)
        return placed


def own_part(whole: Tensor, mesh: Any, placements: Any) -> Tensor:
    """A DTensor from a whole tensor that every rank has. It holds no reference to the rest."""
    return distribute_tensor(whole, mesh, placements, src_data_rank=None).clone()

"""The weights under an adapter, which a checkpoint leaves out because they can be loaded again."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

# Where a checkpoint has the digest of the weights that it leaves out.
FROZEN_BASE_KEY = "frozen_base"
_SAMPLE = 256


class FrozenBase(NamedTuple):
    names: frozenset[str]
    digest: str

    @classmethod
    def of(cls, model: Any) -> "FrozenBase":
        """Of a peft model as it was loaded. On the meta device, only the names are right."""
        # Other ways to start an adapter, such as PiSSA, change the weights under it.
        is_unchanged = model.peft_config["default"].init_lora_weights in (True, False, "gaussian")
        named: list[tuple[str, nn.Parameter]] = list(model.named_parameters(remove_duplicate=False))
        frozen = {name: x for name, x in named if is_unchanged and not x.requires_grad}
        digest = hashlib.sha256()
        for x in (x.flatten() for x in frozen.values() if not x.is_meta):
            # Rounded, so that it is the same in fp32 and in bf16.
            digest.update(x[:: len(x) // _SAMPLE + 1].to(torch.bfloat16).float().numpy().tobytes())
        return cls(frozenset(frozen), digest.hexdigest()[:16])

    def check(self, saved: str | None, source: str) -> None:
        if saved not in (None, self.digest):
            raise ValueError(
                f"The checkpoint's adapter was trained on other weights than those of '{source}', or on other "
                "layers. Use the model and the `lora` settings that the run started from."
            )

    def left_out_of[T](self, state: Mapping[str, T]) -> dict[str, T]:
        """Those entries of a LightningModule's state that are frozen in any of its models."""
        return {key: x for key, x in state.items() if key.partition(".")[2] in self.names}

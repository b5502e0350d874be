"""Whether the data is within what the model was built for."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_seqpar.recipes.data.packing import Rows


def check_limits(model: Any, rows: Rows) -> None:
    config, tokens = model.config.get_text_config(), model.get_input_embeddings()
    if rows.corpus.largest_id >= (size := len(tokens.weight)):
        raise ValueError(
            f"The data has the token id {rows.corpus.largest_id}, but the model's embedding has {size} rows. "
            "Set `tokenizer` to the model's own."
        )
    limit, longest = getattr(config, "max_position_embeddings", None), int(rows.lengths.max())
    if not limit or longest <= limit:
        return
    name = config.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    fact = f"A document has {longest} tokens, but the model's `{name}` is {limit}."
    if getattr(config, "rope_parameters", None):
        rank_zero_warn(
            f"{fact} It has not seen such positions. To extend its context, scale RoPE: set `model.config` to "
            f"{{rope_parameters: {{rope_type: yarn, factor: {-(-longest // limit)}.0}}}}."
        )
    elif any(isinstance(each, nn.Embedding) and each.weight is not tokens.weight for each in model.modules()):
        raise ValueError(f"{fact} Its positions are learned, and end there. Lower `sequence_length`.")
    else:
        rank_zero_warn(f"{fact} It has not seen such lengths.")

from lightning_seqpar.attention.functional import hybrid_attention, ring_attention, ulysses_attention
from lightning_seqpar.layout.plan import plan_layout

"""From data files to packed rows of tokens."""

from lightning_seqpar.recipes.data.datamodule import TextDataModule, packed_document_lengths

__all__ = ["TextDataModule", "packed_document_lengths"]

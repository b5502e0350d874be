"""Operations that span tokens outside dense attention, on tensors of a layout."""

"""Ring, Ulysses and hybrid attention over a layout."""

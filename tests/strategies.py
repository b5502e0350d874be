"""Hypothesis strategies shared by the layout and schedule tests."""

from hypothesis import strategies as st

kinds = st.sampled_from(["contiguous", "zigzag", "varlen", "balanced"])
sizes = st.integers(1, 6)
rows = st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=5), min_size=1, max_size=3)
windows = st.none() | st.integers(1, 12) | st.tuples(st.integers(0, 9), st.integers(0, 9))

from itertools import pairwise

from hypothesis import strategies as st

cut_positions = st.lists(st.integers(0, 1000), max_size=12)


def split_into_chunks(data, positions):
    """Split `data` at `positions`, each modulo its length, as TCP segmentation might."""
    offsets = sorted({0, len(data), *(position % (len(data) + 1) for position in positions)})
    return [data[start:end] for start, end in pairwise(offsets)]

"""Hypothesis strategies that spoil a sound file a little, so that a parser gets past its first check."""

from hypothesis import strategies as st

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def mutated_json(draw, value):
    """JSON data with one value, at any depth, replaced or left out."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 9)) == 9:
        return draw(JSON)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    if draw(st.integers(0, 9)) == 9:
        del changed[key]
    else:
        changed[key] = draw(mutated_json(value[key]))
    return changed


@st.composite
def corrupted_bytes(draw, content):
    """Bytes with a few overwritten, and perhaps cut short."""
    changed = bytearray(content)
    for place in draw(st.lists(st.integers(0, len(content) - 1), max_size=3)):
        changed[place] = draw(st.integers(0, 255))
    return bytes(changed[: draw(st.none() | st.integers(0, len(content)))])

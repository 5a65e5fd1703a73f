"""Type aliases for sizes and positions in an image."""

Grid = tuple[int, int]  # rows, columns
Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom
Point = tuple[float, float]

"""Synthetic photos with known masks: a few coloured discs and squares on a plain ground."""

import numpy as np
from PIL import Image, ImageDraw

COLOURS = [(220, 40, 40), (40, 190, 60), (50, 80, 230), (240, 220, 50), (200, 60, 210), (60, 210, 220)]


def create_shapes_image(seed, size=(64, 64), objects=2):
    """A photo, and its (H, W) labels with 0 for the ground."""
    random = np.random.default_rng(seed)
    photo, labels = Image.new("RGB", size, (70, 70, 70)), Image.new("L", size)
    for number, colour in enumerate(random.permutation(len(COLOURS))[:objects], 1):
        side = min(size) * random.uniform(0.3, 0.42)
        left, top = random.uniform(0, size[0] - side), random.uniform(0, size[1] - side)
        shape = "ellipse" if random.random() < 0.5 else "rectangle"
        for picture, fill in ((photo, COLOURS[colour]), (labels, number)):
            getattr(ImageDraw.Draw(picture), shape)((left, top, left + side, top + side), fill)
    return photo, np.array(labels)


def write_shapes(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        create_shapes_image(seed)[0].save(folder / f"{seed:03d}.png")
    return folder


def find_interior_point(labels, number):
    """The x, y of a pixel deep inside an object."""
    from scipy.ndimage import distance_transform_edt

    y, x = np.unravel_index(distance_transform_edt(np.pad(labels == number, 1))[1:-1, 1:-1].argmax(), labels.shape)
    return int(x), int(y)

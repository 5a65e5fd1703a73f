"""From an edited `Scene` to an image: the render plan, inpainting and compositing."""

"""Reading and writing image files, with their bit depth, colour profile and metadata."""

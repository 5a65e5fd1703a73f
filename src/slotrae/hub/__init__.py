"""A model's directory, model card, download and upload."""

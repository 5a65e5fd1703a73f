"""Photos, annotations and cached features. Nothing here knows about models."""

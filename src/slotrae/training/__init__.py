"""The training loop, and the task of each training stage."""

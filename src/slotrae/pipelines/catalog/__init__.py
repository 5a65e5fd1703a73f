"""What `discover` writes and `search` reads: the instances of many images, their groups, and the exports."""

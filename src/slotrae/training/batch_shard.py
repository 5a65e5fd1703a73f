"""How a batch is split, first among the processes and then into micro-batches."""

from torch import Tensor

from slotrae.training import distributed


class BatchShard:
    """This process's rows of a batch of `size` images."""

    def __init__(self, size: int) -> None:
        self.size = size
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        start, stop = size * rank // world_size, size * (rank + 1) // world_size
        # With more processes than images, an idle one repeats a row with weight 0, since all must run every step.
        self.is_idle = start == stop
        self.rows = slice(start, max(stop, start + 1))

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    def all_gather(self, values: Tensor) -> Tensor:
        """The whole batch's values (size, ...), from each process's own."""
        if distributed.get_world_size() == 1:
            return values
        gathered = values.new_zeros(self.size, *values.shape[1:])
        if not self.is_idle:
            gathered[self.rows] = values
        return distributed.all_reduce_sum(gathered)

    def split_micro_batches(self, max_size: int) -> list[tuple[slice, float]]:
        """Slices of at most `max_size` local rows (0 for all), each with its weight in the mean over the processes."""
        max_size = max_size or len(self)
        row_weight = 0 if self.is_idle else distributed.get_world_size()
        slices = [slice(start, min(start + max_size, len(self))) for start in range(0, len(self), max_size)]
        return [(rows, (rows.stop - rows.start) * row_weight / self.size) for rows in slices]

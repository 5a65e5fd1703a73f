"""Running inference over a list of items in batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import batched, chain

import torch
from torch import Tensor

from slotrae.runtime import devices, thread_pools


def stack_on_device(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    return devices.to_device(torch.stack(list(tensors)), device)


def map_batched[Item, Result](
    function: Callable[[list[Item]], list[Result]],
    items: Sequence[Item],
    key: Callable[[Item], Hashable],
    device: torch.device,
    item_cost: int = 1,
) -> list[Result]:
    """Call `function` on batches of items with equal `key`, under autocast and without gradients.

    The results are in the order of `items`. Each item counts as `item_cost` images towards the batch size.
    """
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        groups[key(item)].append(index)
    worker_count = thread_pools.get_batch_worker_count(device)
    batch_size = devices.get_inference_batch_size(device) // item_cost
    if worker_count > 1:  # smaller batches, so that the workers finish together
        batch_size = min(batch_size, len(items) // (2 * worker_count))
    batches = [batch for indices in groups.values() for batch in batched(indices, max(1, batch_size), strict=False)]
    batches.sort(key=len, reverse=True)

    def run_batch(indices: tuple[int, ...]) -> Iterable[tuple[int, Result]]:
        with torch.no_grad(), devices.autocast(device):
            return zip(indices, function([items[index] for index in indices]), strict=True)

    results = dict(chain(*thread_pools.map_parallel(run_batch, batches, worker_count)))
    return [results[index] for index in range(len(items))]

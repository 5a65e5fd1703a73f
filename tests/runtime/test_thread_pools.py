import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotrae.runtime import thread_pools


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@given(st.lists(st.integers(), max_size=12), st.integers(1, torch.get_num_threads()))
def test_results_keep_their_order(items, worker_count):
    assert (
        thread_pools.map_parallel(str, items, worker_count)
        == list(thread_pools.map_prefetched(str, items))
        == list(map(str, items))
    )


def test_workers_share_the_threads_and_the_remainder_gets_all(four_threads):
    barrier = threading.Barrier(2, timeout=30)

    def get_thread_count(is_parallel):
        if is_parallel:
            barrier.wait()
        return torch.get_num_threads()

    assert thread_pools.map_parallel(get_thread_count, [True, True, False], 2) == [2, 2, 4]


def test_workers_do_not_change_the_thread_count_of_other_threads(four_threads):
    thread_counts = thread_pools.map_prefetched(lambda _: torch.get_num_threads(), range(4))
    assert list(thread_counts) == [1] * 4
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 4


def test_an_error_in_a_worker_reaches_the_caller(four_threads):
    with pytest.raises(ZeroDivisionError):
        thread_pools.map_parallel(lambda number: 1 / number, [1, 0, 2, 3], 2)


@pytest.mark.parametrize(("threads", "worker_count"), [(1, 1), (2, 2), (6, 3), (7, 1), (10, 2), (64, 4)])
def test_the_batch_worker_count_divides_the_thread_count(threads, worker_count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert thread_pools.get_batch_worker_count(torch.device("cpu")) == worker_count
    assert thread_pools.get_batch_worker_count(torch.device("cuda")) == 1

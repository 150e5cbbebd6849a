from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from torchrec_io.plan.sharding import Share, by_files, by_records
from torchrec_io.storage.discovery.patterns import Span

sizes = st.lists(st.integers(0, 25), min_size=1, max_size=7)
balances = st.sampled_from(["pad", "drop", "none"])


def check_balance(per_rank, total, batch, balance):
    """`per_rank` holds each rank's batches of records. Brute force says what is fewest."""
    ranks, seen = len(per_rank), Counter(r for batches in per_rank for b in batches for r in b)
    steps = {len(batches) for batches in per_rank}
    possible = [
        n
        for s in range(total + 2)
        for n in range(ranks * max(0, (s - 1) * batch + 1), ranks * s * batch + 1)
    ]
    if balance == "pad":
        assert (len(steps), len(seen)) == (1, total)
        assert seen.total() == min(n for n in possible if n >= total)
    elif balance == "drop":
        assert len(steps) == 1
        assert len(seen) == seen.total() == max(n for n in possible if n <= total)
    else:
        assert len(seen) == seen.total() == total


@settings(max_examples=500)
@given(sizes, st.integers(1, 5), st.integers(1, 4), st.integers(1, 6), balances, st.integers(0, 99))
def test_counted_records_are_shared_fairly(sizes, ranks, workers, batch, balance, rotation):
    spans, per_rank = [(shard, 3, 3 + size) for shard, size in enumerate(sizes)], []
    for rank in range(ranks):
        share, batches = Share(rank, ranks, batch, balance, False), []
        for worker in range(workers):
            pieces = by_records(spans, share, worker, workers, rotation)
            records = [(p.shard, n) for p in pieces for n in range(p.start, p.stop)]
            assert all(3 <= n < 3 + sizes[shard] for shard, n in records)
            batches += [records[at : at + batch] for at in range(0, len(records), batch)]
        assert len(batches) == share.steps(sum(sizes))
        per_rank.append(batches)
    check_balance(per_rank, sum(sizes), batch, balance)


@settings(max_examples=300)
@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 6), balances)
def test_positions_are_shared_fairly(total, ranks, batch, balance):
    shares = [Share(rank, ranks, batch, balance, False) for rank in range(ranks)]
    per_rank = [[b for block in s.positions(0, total, 2) for b in block.tolist()] for s in shares]
    check_balance(per_rank, total, batch, balance)


@given(st.integers(1, 9), st.integers(1, 9))
def test_uncounted_records_go_to_one_worker_each(files, workers):
    plans = [by_files([Span(n) for n in range(files)], w, workers) for w in range(workers)]
    seen = [
        (p.shard, n) for plan in plans for p in plan for n in range(10) if n % p.sharers == p.turn
    ]
    assert sorted(seen) == [(shard, n) for shard in range(files) for n in range(10)]
    assert all(plans)

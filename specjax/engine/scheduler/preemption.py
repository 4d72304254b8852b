"""Whose turn it is on the device: who gives up a slot for a request that waits, and who is prefilled next."""

import math
from collections.abc import Sequence

from specjax.engine.requests.request import Request
from specjax.engine.scheduler.fairness import Shares
from specjax.engine.scheduler.kv_cache_manager import KVCacheManager
from specjax.engine.scheduler.sequence import RunningSequence
from specjax.engine.setup.capacity import Capacity
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

BRIEF_TOKENS = 32  # a request for no more may borrow a slot, from a sample that has given as many since it started
_PREFILLED_PER_TOKEN = 8  # a sample that lends its slot has given a token for every so many that this may cost


def weight(request: Request, capacity: Capacity) -> int:
    """Its share of the slots or of a table's pages, whichever is largest, times the numbers of them all."""
    pages = pages_for(request.length, PAGE_SIZE)
    whole = capacity.max_num_seqs * math.prod(capacity.pages)
    tables = zip(capacity.pages, capacity.most_pages, strict=True)
    held = [(min(pages, most), size) for size, most in tables]
    rows = 1
    if search := request.search:
        rows = min(search.width, capacity.max_num_seqs)
        windows = capacity.layout.windows
        held = [(count + search.pages(window), size) for (count, size), window in zip(held, windows, strict=True)]
    return max(rows * whole // capacity.max_num_seqs, *(count * whole // size for count, size in held))


def shares_of(kv_manager: KVCacheManager, capacity: Capacity) -> Shares[Request]:
    return Shares({request: weight(request, capacity) for request in kv_manager.running})


def making_way(
    request: Request, kv_manager: KVCacheManager, shares: Shares[Request], capacity: Capacity
) -> list[RunningSequence]:
    """The sequences to preempt so that this request can start. None, unless it has a right to as many as it needs."""
    return _over_their_share(request, kv_manager, shares, capacity) or _lenders(request, kv_manager, shares)


def _over_their_share(
    request: Request, kv_manager: KVCacheManager, shares: Shares[Request], capacity: Capacity
) -> list[RunningSequence]:
    leaving = []
    while displaced := shares.displaced_by(request, weight(request, capacity)):
        leaving.append(kv_manager.running[displaced])
        if kv_manager.has_pages_for(request, without=leaving):
            return leaving
        shares = shares.without(displaced)
    return []


def _lenders(request: Request, kv_manager: KVCacheManager, shares: Shares[Request]) -> list[RunningSequence]:
    """With more callers than slots, nobody has one to spare. Still, a few tokens need not wait for thousands."""
    if request.limit - len(request.prompt) > BRIEF_TOKENS:
        return []
    for lender, sequence in reversed(kv_manager.running.items()):
        turn = max(BRIEF_TOKENS, (lender.length + request.length) // _PREFILLED_PER_TOKEN)
        if lender.length - sequence.first_length < turn or lender.limit - lender.length <= BRIEF_TOKENS:
            continue
        if shares.holds_more(lender, request):
            return [sequence] if kv_manager.has_pages_for(request, without=[sequence]) else []
    return []


def prefill_order(sequences: Sequence[RunningSequence]) -> list[RunningSequence]:
    """The shortest first. But one that has let other groups prefill as much as its own length waits no longer."""
    return sorted(sequences, key=lambda sequence: (sequence.passed_over < sequence.request.length, sequence.unfilled))


def note_prefill(sequences: Sequence[RunningSequence], served: Sequence[RunningSequence], tokens: int) -> None:
    groups = {sequence.request.group for sequence in served}
    for sequence in sequences:
        if sequence.request.group not in groups:
            sequence.passed_over += tokens

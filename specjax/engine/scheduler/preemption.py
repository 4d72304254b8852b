"""Whose turn it is on the device: who gives up a seat for a request that waits, and who is prefilled next."""

from collections.abc import Sequence

from specjax.engine.requests.request import Request
from specjax.engine.scheduler.fairness import Shares
from specjax.engine.scheduler.kv_cache_manager import Seat, Seats
from specjax.engine.setup.capacity import Capacity
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

BRIEF_TOKENS = 32  # a request for no more may borrow a seat, from a sample that has given as many since it sat down
_PREFILLED_PER_TOKEN = 8  # a sample that lends its seat has given a token for every so many that this may cost


def weight(request: Request, capacity: Capacity) -> int:
    """Its share of the slots or of the pages, whichever is larger, times the number of both."""
    pages = pages_for(request.length, PAGE_SIZE)
    if capacity.window and not request.keeps_every_page:
        pages = min(pages, capacity.window.most_pages)
    return max(capacity.pages, pages * capacity.max_num_seqs)


def shares_of(seats: Seats, capacity: Capacity) -> Shares[Request]:
    return Shares({request: weight(request, capacity) for request in seats.taken})


def making_way(request: Request, seats: Seats, shares: Shares[Request], capacity: Capacity) -> list[Seat]:
    """The seats to empty so that this request can start. None, unless it has a right to as many as it needs."""
    return _over_their_share(request, seats, shares, capacity) or _lenders(request, seats, shares)


def _over_their_share(request: Request, seats: Seats, shares: Shares[Request], capacity: Capacity) -> list[Seat]:
    leaving = []
    while displaced := shares.displaced_by(request, weight(request, capacity)):
        leaving.append(seats.taken[displaced])
        if seats.has_pages_for(request, seats.keys(request), without=leaving):
            return leaving
        shares = shares.without(displaced)
    return []


def _lenders(request: Request, seats: Seats, shares: Shares[Request]) -> list[Seat]:
    """With more callers than seats, nobody has one to spare. Still, a few tokens need not wait for thousands."""
    if request.limit - len(request.prompt) > BRIEF_TOKENS:
        return []
    for lender, seat in reversed(seats.taken.items()):
        turn = max(BRIEF_TOKENS, (lender.length + request.length) // _PREFILLED_PER_TOKEN)
        if lender.length - seat.first_length < turn or lender.limit - lender.length <= BRIEF_TOKENS:
            continue
        if shares.holds_more(lender, request):
            return [seat] if seats.has_pages_for(request, seats.keys(request), without=[seat]) else []
    return []


def prefill_order(seats: Sequence[Seat]) -> list[Seat]:
    """The shortest first. But one that has let other groups prefill as much as its own length waits no longer."""
    return sorted(seats, key=lambda seat: (seat.passed_over < seat.request.length, seat.unfilled))


def note_prefill(seats: Sequence[Seat], served: Sequence[Seat], tokens: int) -> None:
    groups = {seat.request.group for seat in served}
    for seat in seats:
        if seat.request.group not in groups:
            seat.passed_over += tokens

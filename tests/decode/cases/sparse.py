from specjax.decode import DynamicTree
from specjax.decode.drafters.sparse import Sparse
from tests.decode.cases import Case
from tests.tiny_models import tiny_model

# The rows outgrow the budget within the audited rounds, and the ring turns several times.
CASES = [Case("sparse", lambda: (tiny_model(), Sparse(DynamicTree(3, 3, 10), budget=64, sinks=4)), branches=True)]

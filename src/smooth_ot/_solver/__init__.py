"""The one Sinkhorn solver.

`drive` is the host's side. `advance` and what it calls, in `stage`, `step`, `lbfgs`, `review` and
`schedule`, is a program: numba and Triton both compile it.
"""

from .critic import Critic
from .dense import DenseTransport
from .drive import Schedule, solve, solve_against_itself, solve_symmetric
from .plan import Plan, Side
from .transport import Transport

__all__ = [
    "Critic",
    "DenseTransport",
    "Plan",
    "Schedule",
    "Side",
    "Transport",
    "solve",
    "solve_against_itself",
    "solve_symmetric",
]

"""How far results lie apart, and whether float64 shows that rounding explains it."""

import copy
import math
from functools import cached_property

import torch
from support import TOLERANCES

TOLERANCE = TOLERANCES[torch.float32]
# Stock that rounding moves this far, relative to its largest value, can judge nothing.
CHAOTIC = 2**-10
# A score this large stands for "masked", and sets no scale.
MASKED = 1e30
# The long run's rule for sensitivity, which docs/guarantees.md states.
ROUNDING, NUDGES_AT_ONCE, MOST_NUDGES, SENSITIVITIES = 2**-24, 32, 1024, 4


def form(tensor):
    return None if tensor is None else (tensor.dtype, tuple(tensor.shape))


@torch.no_grad()
def distance(actual, expected):
    """The largest difference, relative to the largest value or to 1."""
    if form(actual) != form(expected):
        return math.inf
    if expected is None or torch.equal(actual, expected):
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    actual, expected = actual.clamp(-MASKED, MASKED), expected.clamp(-MASKED, MASKED)
    scale = max(1.0, float(expected.where(expected.abs() < MASKED, 0).abs().max()))
    return float((actual - expected).abs().max().nan_to_num(math.inf)) / scale


def _widened(tensor):
    return tensor.detach().double() if tensor is not None and tensor.is_floating_point() else tensor


def _nudged(values, number, generator):
    """Each value moves up or down by one rounding. In odd runs, equal values move together."""
    if not values.is_floating_point():
        return values
    keys = torch.randint(2**62, () if number % 2 else values.shape, generator=generator) | 1
    up = (values.float().view(torch.int32).long() * keys) & (1 << 48) != 0
    return values * (1 + ROUNDING * (2 * up.double() - 1))


class Float64Answer:
    """`run(model, inputs)` gives tensors by their paths. Nothing runs until one is in doubt."""

    def __init__(self, run, stock, inputs):
        self.run, self.stock, self.inputs = run, stock, inputs
        self.nudges, self.sensitivities = 0, {}

    def _results(self, move):
        model = copy.deepcopy(self.stock).double()
        for weight in model.parameters():
            weight.data = move(weight.data)
        inputs = {name: move(_widened(value)) for name, value in self.inputs.items()}
        return {path: _widened(result) for path, result in self.run(model, inputs).items()}

    @cached_property
    def exact(self):
        try:
            return self._results(lambda values: values)
        except RuntimeError:  # Some models' code works only in float32.
            return {}

    def _nudge(self):
        generator = torch.Generator().manual_seed(self.nudges)
        moved = self._results(lambda values: _nudged(values, self.nudges, generator))
        self.nudges += 1
        for path, exact in self.exact.items():
            if math.isfinite(far := distance(moved.get(path), exact)):
                self.sensitivities[path] = max(far, self.sensitivities.get(path, 0))

    def excuse(self, path, ours, stock):
        """Why our result may differ from stock's, or an empty string."""
        error, stocks_error = (distance(_widened(t), self.exact.get(path)) for t in (ours, stock))
        if math.isinf(error):
            return ""
        if error <= 2 * stocks_error and stocks_error <= CHAOTIC:
            return f"it is {error:.1e} from float64, and stock is {stocks_error:.1e}"
        while error > TOLERANCE + SENSITIVITIES * self.sensitivities.get(path, 0):
            if self.nudges == MOST_NUDGES:
                return ""
            for _ in range(NUDGES_AT_ONCE):
                self._nudge()
        sensitivity = self.sensitivities.get(path, 0)
        return f"it is {error:.1e} from float64, and its sensitivity is {sensitivity:.1e}"

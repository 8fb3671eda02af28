"""Two recurrent models from PyPI, unmodified and with their initial weights, before and after.

pip install asteroid pytorch-forecasting
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness.timing import alternate
from peers.comparison import header, milliseconds
from torch import Tensor, nn

import seqfuse.torch as sf

Example = tuple[str, nn.Module, Callable[[Any], Tensor]]


def _dual_path_separator() -> Example:
    from asteroid.models import DPRNNTasNet

    model, waveform = DPRNNTasNet(2, rnn_type="GRU", n_repeats=2), torch.randn(1, 16000)
    return "asteroid's DPRNNTasNet with GRUs, 2 s of sound", model, lambda m: m(waveform)


def _forecaster() -> Example:
    """Its GRU is a subclass with a forward of its own, which packs its input."""
    import pandas as pd
    from pytorch_forecasting import RecurrentNetwork, TimeSeriesDataSet

    times, series = torch.cartesian_prod(torch.arange(192), torch.arange(32)).T
    values = (times / 7 + series).sin() + 0.1 * torch.randn(len(times))
    columns = {"time": times.numpy(), "series": series.numpy(), "value": values.numpy()}
    data = TimeSeriesDataSet(
        pd.DataFrame(columns),
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=168,
        max_prediction_length=24,
        time_varying_unknown_reals=["value"],
    )
    model = RecurrentNetwork.from_dataset(data, cell_type="GRU", hidden_size=64, dropout=0.0)
    batch, _ = next(iter(data.to_dataloader(train=False, batch_size=32)))
    title = "pytorch-forecasting's RecurrentNetwork with a GRU, 32 series"
    return title, model, lambda m: m(batch)["prediction"]


def _compared(
    models: tuple[nn.Module, nn.Module], function: Callable[[nn.Module], list[Tensor]]
) -> str:
    ours, stock = (torch.cat([t.flatten() for t in function(model)]) for model in models)
    error = (ours - stock).abs().max() / stock.abs().max()
    times = alternate({model: lambda model=model: function(model) for model in models}, 1)
    ours, stock = map(milliseconds, times.values())
    return f"{error:.0e} | {stock} | {ours} | {times.ratio(*reversed(models))}"


def recurrent_packages(_: str) -> Iterator[str]:
    """The error is the largest difference in the output or the gradients, over their largest."""
    yield header(
        "Recurrent models from PyPI, in ms", "Model", "Error", "PyTorch", "seqfuse", "Ratio"
    )
    for make in (_dual_path_separator, _forecaster):
        torch.manual_seed(0)
        title, stock, call = make()

        def gradients(model: nn.Module, call: Callable[[Any], Tensor] = call) -> list[Tensor]:
            return list(torch.autograd.grad(call(model).square().mean(), list(model.parameters())))

        with torch.no_grad():
            models = sf.freeze(copy.deepcopy(stock)), stock.eval()
            line = _compared(models, lambda model, call=call: [call(model)])
        yield f"| {title}, inference | {line} |"
        models = sf.accelerate(copy.deepcopy(stock)).train(), stock.train()
        yield f"| The same, forward and backward | {_compared(models, gradients)} |"

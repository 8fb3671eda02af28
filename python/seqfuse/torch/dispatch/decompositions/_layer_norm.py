import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._values import widened


def _statistics(x: Tensor, rms: bool) -> tuple[Tensor, Tensor]:
    width = max(x.shape[-1], 1)
    mean = x.new_zeros(x.shape[:-1]) if rms else x.sum(-1) / width
    centred = x - mean[..., None]
    return mean, (centred * centred).sum(-1) / width


def _normalized(x: Tensor, rms: bool, epsilon: float) -> Tensor:
    """A row whose squares overflow is scaled down first, which does not change its result."""
    overflows = _statistics(x.detach(), rms)[1].isinf()[..., None]
    factor = torch.where(overflows, torch.finfo(x.dtype).max ** -0.625, x.new_ones(()))
    x = x * factor
    mean, variance = _statistics(x, rms)
    return (x - mean[..., None]) * torch.rsqrt(variance[..., None] + epsilon * factor * factor)


def layer_norm(
    call: Call,
    *,
    x: Tensor,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    given_mean: Tensor | None = None,
    given_variance: Tensor | None = None,
    epsilon: float = 1e-5,
    rms: bool = False,
    zero_centered: bool = False,
) -> Outputs:
    if zero_centered and scale is not None:
        scale = 1 + widened(scale)
    total = x if residual is None else widened(x) + residual
    outputs = {"sum": total.to(x.dtype, copy=True)} if "sum" in call.wanted else {}
    if "mean" in call.wanted or "variance" in call.wanted:
        outputs["mean"], outputs["variance"] = _statistics(widened(total.detach()), rms)

    if call.elementary or given_variance is not None or (rms and shift is not None):
        total = widened(total)
        if given_variance is None:
            y = _normalized(total, rms, epsilon)
        else:
            variance = given_variance.detach()
            mean = torch.zeros_like(variance) if rms or given_mean is None else given_mean.detach()
            y = (total - mean[..., None]) * torch.rsqrt(variance[..., None] + epsilon)
        y = y if scale is None else y * scale
        y = y if shift is None else y + shift
    else:
        if any(p is not None and p.dtype != total.dtype for p in (scale, shift)):
            total = widened(total)
            scale, shift = (p if p is None else widened(p) for p in (scale, shift))
        if rms:
            y = functional.rms_norm(total, [x.shape[-1]], scale, epsilon)
        else:
            y = functional.layer_norm(total, [x.shape[-1]], scale, shift, epsilon)
    return outputs | {"y": y.to(x.dtype)}


class BlockNorm:
    """The residual and the norms that surround an attention or a feed-forward block."""

    def __init__(
        self,
        call: Call,
        norm: str,
        normalize_before: bool,
        scale: Tensor | None,
        shift: Tensor | None,
        epsilon: float,
        zero_centered: bool = False,
    ) -> None:
        self.call, self.scale, self.shift, self.epsilon = call, scale, shift, epsilon
        self.rms, self.zero_centered = norm == "rms", zero_centered
        self.is_before = norm != "none" and normalize_before
        self.is_after = norm != "none" and not normalize_before

    def before(self, x: Tensor) -> Tensor:
        return self.apply(x) if self.is_before else x

    def after(self, y: Tensor, residual: Tensor | None) -> Tensor:
        if self.is_after:
            return self.apply(y, residual)
        return y if residual is None else residual + y

    def apply(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return layer_norm(
            self.call,
            x=x,
            residual=residual,
            scale=self.scale,
            shift=self.shift,
            epsilon=self.epsilon,
            rms=self.rms,
            zero_centered=self.zero_centered,
        )["y"]

    def within(self, x: Tensor, scale: Tensor | None) -> Tensor:
        """The RMS norm of a head, or of the block's output, if that has one."""
        if scale is None:
            return x
        norm = BlockNorm(self.call, "rms", True, scale, None, self.epsilon, self.zero_centered)
        return norm.apply(x)

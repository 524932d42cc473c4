"""inference-perf's distributions as a plan's."""

from typing import Any

from tokenrig.compat.inference_perf.config_data import Dist
from tokenrig.plan.values import MAX_TOKENS


def distribution(dist: Dist | int, least: int = 1, most: int = MAX_TOKENS, from_min: bool = False) -> Any:
    """`from_min` is for `random` and `synthetic` lengths, whose lognormal curve starts at `min`."""

    def within(value: float) -> int:
        return min(max(int(value), least), most)

    if isinstance(dist, int):
        return dist
    if dist.type == "fixed":
        return within(dist.mean)
    low, high = within(dist.min), within(dist.max)
    if low == high or (not dist.deviation and dist.type not in ("uniform", "poisson")):
        return min(max(round(dist.mean), low), high)
    shift = max(dist.min, 0) if from_min else 0
    mean = _tidy(dist.mean if dist.mean > shift else shift + 1)
    parameters: dict[str, dict[str, float]] = {
        "uniform": {},
        "normal": {"mean": _tidy(dist.mean), "std": _tidy(dist.deviation)},
        "lognormal": {"mean": mean, "std": _tidy(dist.deviation)} | ({"shift": shift} if shift else {}),
        "skew_normal": {"location": _tidy(dist.mean), "scale": _tidy(dist.deviation), "shape": _tidy(dist.skew)},
        "poisson": {"mean": _tidy(dist.mean if dist.mean > 0 else 1)},
    }
    return {"distribution": dist.type.replace("_", "-"), **parameters[dist.type], "min": low, "max": high}


def _tidy(number: float) -> float:
    return int(number) if number % 1 == 0 else number

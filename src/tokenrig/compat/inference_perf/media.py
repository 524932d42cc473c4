"""inference-perf's `multimodal` blocks as a plan's media."""

import math
from collections import Counter
from itertools import islice, product
from typing import Any

from tokenrig.compat.inference_perf.config_data import Audio, Dist, Image, Media, Multimodal, Size, Video
from tokenrig.compat.inference_perf.lengths import distribution
from tokenrig.errors import TokenrigError
from tokenrig.plan.media import MAX_ITEMS
from tokenrig.plan.workload import MAX_MEMBERS

_KINDS = {"image": "images", "video": "video", "audio": "audio"}
_Variants = list[tuple[dict[str, Any], float]]


def media_keys(own: Multimodal | None, shared: Multimodal | None, notes: list[str]) -> dict[str, Any]:
    """A plan has one length for a video or a sound, so several become the members of a mix."""
    kinds: dict[str, _Variants] = {}
    for block, is_shared in ((own, False), (shared, True)):
        for theirs, ours in _KINDS.items():
            media = getattr(block, theirs, None)
            if not (media and media.count and (count := distribution(media.count, 0, MAX_ITEMS))):
                continue
            if ours in kinds:
                raise TokenrigError(f"multimodal.{theirs}: is both in data and in shared_prefix; keep one")
            common = {"count": count} | ({"shared": True} if is_shared else _position(media, theirs, notes))
            kinds[ours] = [(common | keys, weight) for keys, weight in _variants(media) if weight]
            if not kinds[ours]:
                raise TokenrigError(f"multimodal.{theirs}: every weight is 0; raise one")
    keys: dict[str, Any] = {kind: kinds.pop(kind)[0][0] for kind in list(kinds) if len(kinds[kind]) == 1}
    if kinds:
        notes.append("multimodal: a video's profile and a sound's duration are chosen for each request, not each item")
        keys["mix"] = [
            {"name": f"media-{number}", "weight": math.prod(weight for _, weight in chosen)}
            | {kind: variant for kind, (variant, _) in zip(kinds, chosen, strict=True)}
            for number, chosen in enumerate(islice(product(*kinds.values()), MAX_MEMBERS + 1), 1)
        ]
    return keys


def _position(media: Media, name: str, notes: list[str]) -> dict[str, float]:
    point = media.insertion_point
    if isinstance(point, Dist) and (point.type == "fixed" or not point.deviation):
        point = min(max(point.mean, 0.0), 1.0)
    if point is None or isinstance(point, Dist):
        notes.append(f"multimodal.{name}.insertion_point: is not drawn; the media go in the middle of the text")
        point = 0.5
    return {"position": point} if point else {}


def _variants(media: Image | Video | Audio) -> _Variants:
    if isinstance(media, Image):
        sizes: Counter[str] = Counter()
        if isinstance(media.resolutions, list):
            for each in media.resolutions:
                sizes += Counter({_size(each.resolution): each.weight})
        elif media.resolutions:
            sizes[_size(media.resolutions)] = 1
        return [({"format": media.representation} | ({"size": dict(sizes)} if sizes else {}), 1)]
    if isinstance(media, Audio):
        if media.durations and isinstance(media.durations, list):
            return [({"seconds": each.duration}, each.weight) for each in media.durations]
        return [({"seconds": media.durations or 1}, 1)]
    form = {"format": media.representation}
    if not media.profiles:
        return [(form, 1)]
    profiles = (
        [(each.profile, each.weight) for each in media.profiles]
        if isinstance(media.profiles, list)
        else [(media.profiles, 1.0)]
    )
    return [(form | {"size": _size(each.resolution), "frames": each.frames}, weight) for each, weight in profiles]


def _size(resolution: str | Size) -> str:
    return resolution if isinstance(resolution, str) else f"{resolution.width}x{resolution.height}"

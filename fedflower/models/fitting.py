"""Fit the tensors of a weights file to a model. Whatever is renamed, changed or left out gets a note."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from torch import Tensor, nn

from fedflower.base.errors import InputError
from fedflower.base.text import first_few
from fedflower.data.class_names import positions_among
from fedflower.data.names import listed
from fedflower.models.architectures import Architecture

State = dict[str, Tensor]

# DataParallel, torch.compile, Opacus, FSDP and activation checkpointing each put one of these into the names.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_AUXILIARY = re.compile(r"(?<![^.])aux(\d*|_?logits|_classifier|_head)\.", re.IGNORECASE)
_POSITIONS = re.compile(r"pos_?emb|position|rel_pos|attention_biases")
_MAX_PREFIX_TOKENS = 8


def load_fitted(
    model: nn.Module, architecture: Architecture, given: State, learnt: Sequence[str] = (), classes: Sequence[str] = ()
) -> list[str]:
    """Load `given` into `model`, and return the notes. Raises InputError with what does not fit.

    `learnt` are the classes of the file's head, where it names them, and `classes` the model's.
    """
    own, calls = model.state_dict(), architecture.trace(model)
    main = architecture.head(calls).name
    classifiers = architecture.heads(model, calls)
    heads = [
        (name.rpartition(".")[0] if architecture.projection and name == main else name) + "." for name in classifiers
    ]
    optional = {key for key in own if _AUXILIARY.search(key) or key.endswith("num_batches_tracked")}
    body = [key for key in own if key not in optional and not key.startswith(tuple(heads))]
    given, notes = _under_own_names(given, own, body)
    given = _with_tied_tensors(model, given)
    is_named = bool(learnt and classes)
    notes += _match_rows(given, own, classifiers, learnt, classes) if is_named else []
    notes += _drop_foreign_heads(given, own, heads, is_named)
    notes += _drop_unused(given, model)
    notes += _fit_channels(given, own, f"{calls[0].name}.weight")
    notes += _fit_positions(given, model, architecture.input_size)

    problems = [f"it lacks {key}" for key in body if key not in given]
    problems += [f"the model has no {key}" for key in given if key not in own]
    for key in filter(own.__contains__, given):
        if given[key].shape != own[key].shape:
            problems.append(f"{key} is {tuple(given[key].shape)}, not {tuple(own[key].shape)}")
        elif not given[key].to(own[key].dtype).isfinite().all():
            problems.append(f"{key} holds NaN or infinity")
    if problems:
        is_size = any(_POSITIONS.search(key) and given[key].shape != own[key].shape for key in own.keys() & given)
        remedy = ". If this is the right model, set input-size to the one that the weights were trained for"
        raise InputError(first_few(problems, 3, "; ") + remedy * is_size)
    if lacking := [
        key for key in own if key not in given and _AUXILIARY.search(key) and not key.startswith(tuple(heads))
    ]:
        notes.append(f"It lacks auxiliary weights, which no prediction needs: {first_few(lacking, 3)}.")
    model.load_state_dict(given, strict=False)
    return notes


def _under_own_names(given: State, own: State, body: list[str]) -> tuple[State, list[str]]:
    """Less the wrappers' names, and the one prefix, such as Lightning's `model.`, under which the whole body lies."""
    if all(key in given for key in body or own):
        return dict(given), []
    bare, own_name = _by_bare_name(given), _by_bare_name(own)
    needed = [_WRAPPER.sub("", key) for key in body or own]
    starts = [key.removesuffix(needed[0]) for key in bare if f".{key}".endswith(f".{needed[0]}")]
    whole = [start for start in starts if all(start + key in bare for key in needed)]
    if len(whole) > 1:
        raise InputError(f"it holds the model under {' and under '.join(map(repr, whole))}; save only one")
    if not (whole or starts):
        return dict(given), []
    # Without a whole one, the nearest gives the most useful complaint.
    start = max(whole or starts, key=lambda start: sum(start + key in bare for key in needed))
    inside = {key.removeprefix(start): name for key, name in bare.items() if key.startswith(start)}
    renamed = {own_name.get(key, key): name for key, name in inside.items()}
    notes = [
        f"Wrappers are dropped from its names, so {name} is {key}." for key, name in renamed.items() if key != name
    ][:1]
    outside = [name for key, name in bare.items() if not key.startswith(start)]
    notes += [f"Left out, as no part of the model: {first_few(outside, 3)}."] if outside else []
    return {key: given[name] for key, name in renamed.items()}, notes


def _by_bare_name(keys: Iterable[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for key in keys:
        if (other := names.setdefault(_WRAPPER.sub("", key), key)) != key:
            raise InputError(f"{other} and {key} may be the same tensor; save only one")
    return names


def _with_tied_tensors(model: nn.Module, given: State) -> State:
    """safetensors keeps only one name of a tensor that has several."""
    held = model.state_dict(keep_vars=True)
    values = {id(tensor): given[key] for key, tensor in held.items() if key in given}
    return {key: values[id(tensor)] for key, tensor in held.items() if id(tensor) in values} | given


def _match_rows(
    given: State, own: State, classifiers: Sequence[str], learnt: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Each class gets the row of its name, and a new class keeps the model's random one."""
    rows = {at: row for at, row in enumerate(positions_among(learnt, classes)) if row >= 0}
    is_matched = False
    for key in [key for key in own if key.rpartition(".")[0] in classifiers and key in given]:
        theirs = given.pop(key)
        if theirs.shape == (len(learnt), *own[key].shape[1:]):
            given[key], is_matched = own[key].clone(), True
            given[key][list(rows)] = theirs[list(rows.values())].to(own[key].dtype)
    if not is_matched:
        return []
    new = [name for at, name in enumerate(classes) if at not in rows]
    kept = f"Its head is matched by class name, and has {len(rows)} of these {len(classes)} classes."
    return [kept + (f" Starting from random weights: {listed(new)}." if new else "")]


def _drop_foreign_heads(given: State, own: State, heads: list[str], is_named: bool) -> list[str]:
    def fits(head: str) -> bool:
        return all(key in given and given[key].shape == own[key].shape for key in own if key.startswith(head))

    kept, new = [head for head in heads if fits(head)], [head for head in heads if not fits(head)]
    for key in [key for key in given if key.startswith(tuple(new))]:
        del given[key]
    sentences = (
        (new, "It has no head for these classes. Starting from random weights: {}."),
        (
            [] if is_named else kept,
            "Its head ({}) fits and is kept, which is right only if it had these classes in this order.",
        ),
    )
    return [text.format(", ".join(head.rstrip(".") for head in names)) for names, text in sentences if names]


def _drop_unused(given: State, model: nn.Module) -> list[str]:
    """Auxiliary classifiers that the model does without, buffers that it computes itself, and SWA's counter."""
    own, buffers = model.state_dict(), dict(model.named_buffers())
    unused = [
        key for key in given if key not in own and (_AUXILIARY.search(key) or key in buffers or key == "n_averaged")
    ]
    for key in unused:
        del given[key]
    return [f"Left out, since the model does not need them: {first_few(unused, 3)}."] if unused else []


def _fit_channels(given: State, own: State, key: str) -> list[str]:
    """Either way, the first convolution responds to a grey image as it did."""
    if key not in given or key not in own or not given[key].ndim == own[key].ndim == 4:
        return []
    weight, channels = given[key].float(), own[key].shape[1]
    if {weight.shape[1], channels} != {1, 3}:
        return []
    given[key] = weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
    return [f"{key} is converted from {'grey to RGB' if channels == 3 else 'RGB to grey'} images."]


def _fit_positions(given: State, model: nn.Module, input_size: int) -> list[str]:
    own = model.state_dict()
    keys = [key for key in own if key in given and _POSITIONS.search(key) and given[key].shape != own[key].shape]
    by_timm = _filtered_by_timm(given, model) if keys else {}
    for key in keys:
        fits = key in by_timm and by_timm[key].shape == own[key].shape
        given[key] = by_timm[key] if fits else _resampled_tokens(given[key], own[key])
    return [f"Position embeddings are resampled for {input_size} pixels: {first_few(keys, 3)}."] if keys else []


def _filtered_by_timm(given: State, model: nn.Module) -> State:
    """What timm does to published weights of this family."""
    with suppress(Exception):  # a family without a filter, or another model's file: the misfit is reported
        if (family := type(model).__module__).startswith("timm."):
            return sys.modules[family].checkpoint_filter_fn({key: value.float() for key, value in given.items()}, model)
    return {}


def _resampled_tokens(given: Tensor, own: Tensor) -> Tensor:
    """The positions of any ViT: a few class tokens, then a square of patches. Anything else stays as it is."""
    from timm.layers import resample_abs_pos_embed

    for prefix in range(_MAX_PREFIX_TOKENS + 1) if given.ndim == own.ndim == 3 else ():
        patches = [tensor.shape[1] - prefix for tensor in (given, own)]
        if len(given) == 1 and all(count > 0 and math.isqrt(count) ** 2 == count for count in patches):
            return resample_abs_pos_embed(given.float(), [math.isqrt(patches[1])] * 2, num_prefix_tokens=prefix)
    return given

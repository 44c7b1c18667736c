"""Batches as Python callers write them: one prompt or many, and one `SamplingParams` or many."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from numbers import Integral
from typing import Any, Literal

from serve_app.executor.errors import InvalidRequestError
from serve_app.executor.limits import MAX_PROMPTS
from serve_app.text.generation import Generation
from serve_app.validation import values
from serve_app.validation.support import check_returned_logits

Preparer = Callable[[Any], Generation]  # of a prompt or conversation, under settings already read
OnError = Literal["raise", "record"]


def split_prompts(prompts: object, field: str = "prompt") -> Sequence[Any]:
    """A list of strings or of lists is many prompts; anything else is one."""
    is_many = _is_many(
        prompts, Integral, lambda item: isinstance(item, str) or values.is_list(item)
    )
    return values.items(field, prompts, MAX_PROMPTS, "prompts") if is_many else [prompts]


def split_conversations(conversations: object) -> Sequence[Any]:
    if _is_many(conversations, Mapping, values.is_list):
        return values.items("messages", conversations, MAX_PROMPTS, "conversations")
    return [conversations]


def is_conversation(prompt: object) -> bool:
    return isinstance(_first_of(prompt), Mapping)


def prepare_each(
    prompts: Sequence[Any],
    params: object,
    read_params: Callable[[Any], Preparer],
    new_blank: Callable[[], Generation] | None = None,
) -> list[Generation]:
    """All of them or none: an error has the index of the prompt at fault.

    With `new_blank`, such a prompt instead gets a blank generation that has ended with the error.
    Settings that prompts share are read once, since a schema or bad words can take long.
    """
    generations = []
    each = _one_each(params, len(prompts))
    for index, prompt in enumerate(prompts):
        if index == 0 or each[index] is not each[index - 1]:
            prepare = _preparer(read_params, each[index])
        try:
            generation = prepare(prompt)
        except InvalidRequestError as error:
            if new_blank is None:
                message = f"{error} (prompt {index})" if len(prompts) > 1 else str(error)
                raise error.reworded(message, error.field, index) from None
            generation = new_blank()
            generation.end_with(error.reworded(str(error), error.field, index))
        generation.index, generation.records_error = index, new_blank is not None
        generations.append(generation)
    _check_logits(generations)
    return generations


def _preparer(read_params: Callable[[Any], Preparer], params: object) -> Preparer:
    """Settings that are refused give one that refuses each of their prompts."""
    try:
        return read_params(params)
    except InvalidRequestError as error:
        # Copies have no traceback, whose frames would hold the prompts and this closure in a cycle.
        refusal = copy(error)

    def refuse(prompt: Any) -> Generation:
        raise copy(refusal)

    return refuse


def _is_many(value: Any, part_of_one: type, is_whole: Callable[[object], bool]) -> bool:
    """A bad first item, such as a table's null, does not turn many into one."""
    is_one = not values.is_list(value) or isinstance(_first_of(value), part_of_one)
    return not is_one and any(map(is_whole, value))


def _first_of(value: object) -> object:
    return next(iter(value), None) if values.is_list(value) else None


def _one_each(params: object, count: int) -> Sequence[Any]:
    if not values.is_list(params):
        return [params] * count
    if len(params) != count:
        message = f"params has {len(params)} items for {count} prompts: give one, or one for each"
        raise InvalidRequestError(message, "params")
    return params


def _check_logits(generations: list[Generation]) -> None:
    asking = [g for g in generations if g.request.returns.context_logits]
    layouts = {bool(generation.params.pack_context_logits) for generation in asking}
    if len(layouts) > 1:
        message = "pack_context_logits must be the same for all prompts of a call"
        raise InvalidRequestError(message, "pack_context_logits")
    requests = [generation.request for generation in generations]
    check_returned_logits(requests, generations[0].capabilities.vocab_size, packed=any(layouts))

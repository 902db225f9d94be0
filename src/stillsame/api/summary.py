"""`stillsame.summary`."""

from __future__ import annotations

from dataclasses import replace

from stillsame.api import arguments
from stillsame.api.guards import guarded
from stillsame.backends import subject_for
from stillsame.backends.protocol import Inputs, Subject
from stillsame.errors import UsageError
from stillsame.report.summary import Summary


@guarded
def summary(model: object, inputs: object = None, *, depth: int | None = None) -> Summary:
    """What is in this model? Nothing about it changes, and without inputs it does not run.

    Args:
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
            They give each layer's output shapes, with no real arithmetic where that can be avoided.
        depth: how many levels of the tree the text shows; by default, as many as keep it short.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise UsageError(f"depth is {depth!r}. Give the number of levels to show, such as 2.")
    subject = subject_for(model, "model")
    return replace(_summary_of(subject, None if inputs is None else arguments.one_batch(inputs)), depth=depth)


def _summary_of(subject: Subject, inputs: Inputs | None) -> Summary:
    from stillsame.backends.layered import summary as layered
    from stillsame.backends.layered.subject import LayeredSubject
    from stillsame.backends.torch.summary import summarise

    if isinstance(subject, LayeredSubject):
        return layered.summarise(subject, inputs)
    return summarise(subject, inputs)

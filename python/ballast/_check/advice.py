"""What a difference means, and what to do about it."""

from ballast._check.traces import Place

_SEEDED = "Draw from the global generators of Torch, NumPy or Python, which Ballast seeds"
_WHERE = {
    "samples": "the dataset or `collate`",
    "output": "that layer, or the code just before it",
    "loss": "the loss function",
    "gradient": "a backward hook or a custom autograd function",
    "state": "the update: the optimizer, or the code between `backward` and the step's end",
}


def describe(place: Place) -> str:
    if place.step == 0:
        return f"{place.name}, before the first step"
    what = {
        "samples": "the samples",
        "output": f"the output of {place.name}",
        "loss": "the loss",
        "gradient": f"the gradient of {place.name}",
        "state": f"{place.name}, after the update",
    }[place.kind]
    call = f", backward {place.call + 1}" if place.call else ""
    replica = "" if place.replica is None else f", replica {place.replica}"
    return f"step {place.step}{call}{replica}: {what}"


def advise(run: str, place: Place) -> str:
    """`run` is the first in which it showed, so those before it rule some causes out."""
    if place.step == 0:
        return (
            "The initial values are not seeded. Make the model after ballast.init, or in the "
            f"function that fit is given. {_SEEDED}."
        )
    where = f"Look in {_WHERE[place.kind]}."
    if run == "again":
        return (
            f"{where} It uses something that changes from run to run: a generator with no seed, "
            f"the clock, a process id or a file. {_SEEDED}."
        )
    if place.kind == "samples":
        return (
            f"{where} A sample depends on those that were read before it, as through a generator "
            f"or a counter of the dataset's own. {_SEEDED} for each sample, or use "
            "ballast.context().step or .epoch."
        )
    if run == "several":
        return (
            f"{where} It depends on the worker: on `is_main`, or on a global or a generator that "
            "one worker's micro-batches share. Use `is_main` only for side effects, and keep "
            f"state in a buffer or in what you track. {_SEEDED}."
        )
    return (
        f"{where} It uses state that is not tracked, which a resumed job starts afresh. Make that "
        "a buffer, add it to run.track or fit's `state`, or derive it from the step's number."
    )

"""Cuts a plan into steps, and decides who takes them and in which order."""

from dataclasses import dataclass
from itertools import accumulate, zip_longest

from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.work import ExpertsWork, Work
from moeconv.models.budget import Budget
from moeconv.models.stored_mlp import StoredMlp

_LANES = 16


@dataclass(frozen=True, eq=False)
class WorkItem:
    work: Work
    key: str  # in the journal
    size: int  # bytes read
    shards: list[str]  # of the source
    chosen: range = range(0)  # experts


def steps_of(plan: Plan, budget: Budget) -> list[WorkItem]:
    model, steps = plan.model, []
    for work in plan.works:
        tensors = work.reads()
        size = sum(tensor.nbytes for tensor in tensors)
        if not isinstance(work, ExpertsWork):
            steps.append(WorkItem(work, tensors[0].name, size, sorted({tensor.file for tensor in tensors})))
            continue
        source, mlp = work.source, work.source.spec
        # Biases, and what input scales are estimated from.
        beside = [f"{name}_bias" for name in mlp.stacked or ()] + [f"{work.layer.name}.{model.family.norm}.weight"]
        beside += [f"{work.layer.name}.{model.family.block}.{name}.weight" for name in model.family.latent]
        also = {part.file for name in beside if name in model.weights for part in model.weights[name].parts.values()}
        for chosen in budget.groups(mlp):
            own = model.checkpoint.shards  # of a packed source, whose originals lie nowhere
            if isinstance(source, StoredMlp):
                own = [
                    part.file
                    for stack in source.stacks
                    for weight in source.of(stack, chosen)
                    for part in weight.parts.values()
                ]
            key = f"{mlp.module}[{chosen.start}:{chosen.stop}]"
            steps.append(WorkItem(work, key, size * len(chosen) // mlp.count, sorted(also.union(own)), chosen))
    return steps


def shares(steps: list[WorkItem], count: int) -> list[list[WorkItem]]:
    """Runs of neighbouring steps, of about equal size."""
    total, result = max(sum(step.size for step in steps), 1), [list[WorkItem]() for _ in range(count)]
    for step, end in zip(steps, accumulate(step.size for step in steps), strict=True):
        result[min((2 * end - step.size) * count // (2 * total), count - 1)].append(step)
    return result


def in_working_order(steps: list[WorkItem], downloading: bool) -> list[WorkItem]:
    """Shard by shard while they arrive. Otherwise from several places at once, since writes to one file queue."""
    if downloading:
        return sorted(steps, key=lambda step: step.shards[-1])
    return [step for turn in zip_longest(*shares(steps, _LANES)) for step in turn if step]

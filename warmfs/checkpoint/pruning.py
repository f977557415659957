"""Retention with no save before it. It takes only committed steps, so that no saver at work is disturbed."""

from collections.abc import Mapping

from warmfs.checkpoint.inventory import Inventory, Summary
from warmfs.checkpoint.policy import Policy
from warmfs.checkpoint.retention import remove_step
from warmfs.checkpoint.run import Run


def surplus(run: Run, policy: Policy) -> dict[int, Summary]:
    """The steps that the policy does not keep, oldest first."""
    survey = run.survey()
    seen = Inventory(run, policy).take(max(survey.folders, default=0), survey)
    summaries = {step: each.summary for step, each in sorted(seen.items()) if each.summary}
    sound = {n: each for n, each in summaries.items() if seen[n].is_whole and not seen[n].is_given_up}
    if not sound:
        return {}
    _refuse_unknown_metric(policy, sound)
    # Neither a step that cannot be relied on, nor one that a rewind is about to drop, may push out others.
    dropped = {attempt for each in summaries.values() for attempt in each.supersedes}
    lasting = {step: each for step, each in sound.items() if dropped.isdisjoint(each.attempts)}
    kept: set[int] = set()
    for steps in (summaries, sound, lasting):
        kept |= policy.kept({step: each.metrics for step, each in steps.items()})
    return {step: each for step, each in summaries.items() if step not in kept}


def remove(run: Run, step: int, summary: Summary) -> bool:
    """False if it has been saved anew since."""
    if is_removed := remove_step(run, step, summary):
        run.remove_if_empty(step)
    return is_removed


def _refuse_unknown_metric(policy: Policy, steps: Mapping[int, Summary]) -> None:
    """A slip of the finger would cost the best step."""
    known = {name for each in steps.values() for name in each.metrics}
    if policy.best_metric and policy.best_metric not in known:
        raise ValueError(f"No step has the metric {policy.best_metric!r}; they have {sorted(known)}")

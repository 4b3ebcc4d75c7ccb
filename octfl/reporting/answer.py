"""The report's opening: the run's three answers, in plain words."""

from dataclasses import dataclass, field
from typing import Literal

from octfl.common.text import counted
from octfl.reporting.evaluation import describe_evaluation, describe_referral
from octfl.reporting.evidence import is_number, largest_confusions
from octfl.reporting.site_scores import lowest, qualifications, site_scores
from octfl.reporting.stored import StoredRun
from octfl.reporting.summary import Summary, Truth
from octfl.reporting.wording import listed, percent, size_of, unit_of

_RELATIVE_EVIDENCE = {"mean_similarity", "split_score"}  # it only ranks a site against the others
_MOST_SITES_IN_HEADLINE = 3
_LABELS = "Which sites have doubtful labels?"
_CHANGES = "How many labels were changed?"
_MODEL = "How good is the model?"


@dataclass(frozen=True)
class Answer:
    """A question, its answer in one sentence, and what else a reader should know. Statistics go in `more`."""

    question: str
    headline: str
    details: list[str]
    tone: Literal["clean", "noisy", "undetermined", "plain"] = "plain"
    more: list[str] = field(default_factory=list)


def _of_sites(names: list[str], summary: Summary) -> str:
    return f"{len(names)} of {counted(len(summary.sites), 'site')}"


def _noise_estimate(name: str, summary: Summary) -> list[str]:
    evidence = summary.sites[name].evidence or {}
    rate = evidence.get("noise_rate")
    if not is_number(rate):
        return []
    text = f"{name}: about {rate:.0%} of the labels look wrong"
    confusions = largest_confusions(evidence)
    if confusions:
        text += f", most often {confusions[0].likely} recorded as {confusions[0].recorded}"
    return [f"{text}."]


def _noisy_sites(summary: Summary, notes: list[str]) -> Answer:
    noisy = summary.with_verdict("noisy")
    verb = "has" if len(noisy) == 1 else "have"
    headline = f"{_of_sites(noisy, summary)} {verb} doubtful labels"
    if len(noisy) <= _MOST_SITES_IN_HEADLINE:
        headline += f": {listed(noisy)}"
        details = [line for name in noisy for line in _noise_estimate(name, summary)]
    else:
        details = [f"They are {listed(noisy, 12)}."]
    details += notes
    if any(_RELATIVE_EVIDENCE & (summary.sites[name].evidence or {}).keys() for name in noisy):
        details.append("This method splits the sites in two, so it can flag some even when every label is right.")
    details.append("This is a statistical estimate. A clinician should review the scans.")
    return Answer(_LABELS, f"{headline}.", details, "noisy")


def _no_verdicts(run: StoredRun) -> Answer:
    if not run.finished:
        return Answer(_LABELS, "No site has been judged.", ["The run has not ended."])
    why = f"{run.summary.method} gave no verdicts, so this run does not say whether any site's labels are right."
    return Answer(_LABELS, "No site was judged.", [why, "The method label-check judges them, without training."])


def _labels(run: StoredRun) -> Answer:
    summary = run.summary
    if summary.private:
        where = "Each site can see in its own review page where the model disagrees with its labels."
        return Answer(_LABELS, "In a private run, no site is judged.", [where])
    undetermined = summary.with_verdict("undetermined")
    clean = summary.with_verdict("clean")
    details = [f"No verdict could be reached on {listed(undetermined)}."] if undetermined else []
    if summary.with_verdict("noisy"):
        return _noisy_sites(summary, details)
    if not clean and not undetermined:
        return _no_verdicts(run)
    if not clean:
        return Answer(_LABELS, "The run could not tell.", [*details, "The reasons are below."], "undetermined")
    details.append("A few wrong labels, or mistakes between similar classes, can still go undetected.")
    if undetermined:
        headline = f"None looks doubtful, but only {_of_sites(clean, summary)} could be judged."
        return Answer(_LABELS, headline, details, "undetermined")
    return Answer(_LABELS, "No site's labels look doubtful.", details, "clean")


def _against_truth(truth: Truth) -> str:
    text = "none was wrong"
    if truth.wrong:
        text = f"{truth.corrected:,} of {counted(truth.wrong, 'wrong label')} corrected"
    if truth.precision is not None:
        text += f", with a precision of {percent(truth.precision)}"
    return f"Against this simulation's true labels: {text}."


def _changes(run: StoredRun) -> Answer:
    if run.summary.private:
        why = "It used the recorded labels, with any corrections by reviewers. The sites do not report how many."
        return Answer(_CHANGES, "The run changed none.", [why])
    sites = run.summary.sites
    edits = sum(site.edits or 0 for site in sites.values())
    most_in_a_round = max((sum(line.edits.values()) for line in run.rounds), default=0)
    headline = "No label was changed."
    details = []
    if edits:
        scans = sum(site.samples for site in sites.values())
        verb = "was" if edits == 1 else "were"
        headline = f"{edits:,} of {counted(scans, 'label')} {verb} changed."
        by_site = [f"{site.edits:,} at {name}" for name, site in sites.items() if site.edits]
        where = listed(by_site) if len(by_site) <= 4 else f"They are at {len(by_site)} sites"
        details.append(f"{where}. Each site has an audit log of its changes. Its source records are untouched.")
    elif most_in_a_round:
        details.append(
            f"Training changed or withheld up to {counted(most_in_a_round, 'label')} at a time, and restored them all."
        )
    proposals = sum(site.proposals or 0 for site in sites.values())
    if proposals:
        details.append(f"Waiting for a person's decision: {counted(proposals, 'proposed change')}.")
    suspects = sum(site.suspects or 0 for site in sites.values())
    if suspects:
        details.append(f"Left as recorded, but worth a look: {counted(suspects, 'suspect label')}.")
    if run.summary.truth:
        details.append(_against_truth(run.summary.truth))
    return Answer(_CHANGES, headline, details)


def _on_test_set_so_far(run: StoredRun) -> Answer | None:
    for line in reversed(run.rounds):
        if line.test:
            headline = f"It was right on {percent(line.test.accuracy)} of the test scans after round {line.round}."
            return Answer(_MODEL, headline, [])
    return None


def _on_test_set(run: StoredRun) -> Answer | None:
    detail = run.summary.test_detail
    if not detail:
        return _on_test_set_so_far(run)
    accuracy = detail.accuracy
    unit = unit_of(detail.samples, detail.eyes)
    details = [f"The test set has {size_of(detail.samples, detail.eyes)} of {counted(detail.patients, 'patient')}."]
    more = []
    if accuracy.low is not None:
        details[0] += f" The 95% confidence interval is from {percent(accuracy.low)} to {percent(accuracy.high)}."
        more.append("The interval is computed by patient. It does not cover other hospitals or scanners.")
    sensitivities = {name: scores.sensitivity.value for name, scores in detail.classes.items() if scores.sensitivity}
    if len(set(sensitivities.values())) > 1:
        weakest = min(sensitivities, key=lambda name: sensitivities[name])
        size = f"{detail.classes[weakest].samples:,} {unit}"
        details.append(f"Sensitivity is lowest for {weakest}: {percent(sensitivities[weakest])} of {size}.")
    untested = [name for name in detail.classes if name not in sensitivities]
    if untested:
        details.append(f"No test scan shows {listed(untested)}.")
    if run.summary.test_referral:
        details.append(describe_referral(run.summary.test_referral))
    return Answer(_MODEL, f"It is right on {percent(accuracy.value)} of the test {unit}.", details, more=more)


def _on_unseen_patients(summary: Summary) -> Answer | None:
    evaluation = summary.evaluation
    if not (evaluation and evaluation.pooled):
        return None
    pooled = evaluation.pooled
    unit = unit_of(pooled["samples"], pooled["eyes"])
    headline = f"It agrees with {percent(pooled['accuracy'])} of the labels of {unit} that it has not seen."
    details = describe_evaluation(evaluation)
    noisy = summary.with_verdict("noisy")
    if noisy:
        details.append(f"The labels at {listed(noisy)} are in doubt, which can lower the score.")
    interval = pooled["intervals"]["accuracy"]
    if interval:
        details[0] += f" The 95% confidence interval is from {percent(interval[0])} to {percent(interval[1])}."
    return Answer(_MODEL, headline, details)


def _on_held_back(run: StoredRun) -> Answer | None:
    pools = run.summary.held_back or next((line.held_back for line in run.rounds[::-1] if line.held_back), {})
    unflagged = pools.get("unflagged")
    flagged = pools.get("flagged")
    scores = unflagged or flagged
    if not scores:
        return None
    if not flagged:
        where = "the sites"
    elif unflagged:
        where = "sites whose labels are not in doubt"
    else:
        where = "sites whose labels are in doubt"
    details = [
        f"That is {counted(scores.samples, 'scan')} kept out of training at {where}. Their recorded labels may be "
        "wrong too. Each site's rare classes are left out, so the score may be optimistic."
    ]
    if unflagged and flagged:
        details.append(f"At the other sites it agrees on {percent(flagged.accuracy)}.")
    headline = f"It agrees with {percent(scores.accuracy)} of the labels of scans that it has not seen."
    return Answer(_MODEL, headline, details, more=["There was no central test set."])


def _at_sites(summary: Summary) -> Answer | None:
    scores = site_scores(summary)
    if not scores:
        return None
    worst = lowest(scores)
    headline = f"Its lowest agreement with a site's labels is {percent(scores[worst].accuracy)}, at {worst}."
    if len(summary.sites) == len(scores) and len({score.accuracy for score in scores.values()}) == 1:
        headline = f"It agrees with {percent(scores[worst].accuracy)} of the labels at every site."
    return Answer(_MODEL, headline, qualifications(summary))


def _model(run: StoredRun) -> Answer:
    remedy = "Give the coordinator a test set, or set holdback so that each site keeps some patients for scoring."
    if run.summary.private:
        remedy = "Give the coordinator a test set. In a private run, no site's own score can leave."
    on_test_set = _on_test_set(run)
    unseen = _on_unseen_patients(run.summary)
    if unseen and not on_test_set:
        return unseen
    overall = on_test_set or _on_held_back(run)
    at_sites = _at_sites(run.summary)
    if overall and at_sites:  # they are scores of different kinds, so only one is in the headline
        other_kind = f"The sites also scored it on their own patients. {at_sites.headline}"
        return Answer(_MODEL, overall.headline, [*overall.details, other_kind, *at_sites.details], more=overall.more)
    if at_sites and all(score.basis == "training" for score in site_scores(run.summary).values()):
        headline = f"Its accuracy on new patients was not measured. {at_sites.headline}"
        return Answer(_MODEL, headline, at_sites.details, more=[remedy])
    answer = overall or at_sites
    if answer:
        return answer
    if run.summary.rounds_planned == 0:
        return Answer(_MODEL, "No model was trained.", [f"{run.summary.method} only examines the labels."])
    if not run.finished:
        return Answer(_MODEL, "It has not been scored.", ["The run has not ended."])
    return Answer(_MODEL, "Its accuracy was not measured.", ["No scans were set aside to test it on."], more=[remedy])


def _lone_check(run: StoredRun) -> list[Answer]:
    """The answers for a hospital alone. Its list comes first, since a clean verdict only rules out many mistakes."""
    ((name, site),) = run.summary.sites.items()
    waiting = (site.suspects or 0) + (site.proposals or 0)
    steps = [
        "These are the most doubtful ones. Some come first even when every label is right, so a person should decide.",
        "In the run's folder, 'octfl review' shows them beside the scans, and 'octfl labels suspects' lists every "
        f"label by doubt. Give either the folder sites/{name}.",
    ]
    queue = Answer(
        "Which labels should a person look at?",
        f"{waiting:,} of {counted(site.samples, 'label')} {'is' if waiting == 1 else 'are'} in the review queue.",
        steps if waiting else [],
    )
    headline = {"clean": "There is no sign of that.", "noisy": "Yes, many look wrong."}.get(site.verdict or "")
    details = _noise_estimate(name, run.summary) if headline else [site.reason or "The run has not ended."]
    details.append("A hospital alone cannot find a mistake that it makes throughout.")
    verdict = Answer(
        "Are many labels wrong?", headline or "The check could not tell.", details, site.verdict or "plain"
    )
    return [queue, verdict, _changes(run)]


def answers(run: StoredRun) -> list[Answer]:
    """Answer the three questions: on the sites' labels, the changes and the model. An evaluation has the last."""
    if run.summary.only_evaluates:
        return [_model(run)]
    if run.summary.is_lone_check:
        return _lone_check(run)
    return [_labels(run), _changes(run), _model(run)]

"""The report's opening: the run's three answers, in plain words."""

from dataclasses import dataclass, field
from typing import Literal

from octfl.common.text import counted
from octfl.reporting.evidence import largest_confusions
from octfl.reporting.site_scores import lowest, qualifications, site_scores
from octfl.reporting.stored import StoredRun
from octfl.reporting.summary import Summary
from octfl.reporting.wording import listed, percent

_SPLITS = {"mean_similarity", "split_score"}  # evidence that only ranks a site against the others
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


def _about_noisy(name: str, summary: Summary) -> list[str]:
    evidence = summary.sites[name].evidence or {}
    if not isinstance(rate := evidence.get("noise_rate"), int | float):
        return []
    most = [f", most often {true} recorded as {said}" for _, true, said in largest_confusions(evidence)[:1]]
    return [f"{name}: about {rate:.0%} look wrong{''.join(most)}."]


def _labels(run: StoredRun) -> Answer:
    summary, question = run.summary, "Which sites have doubtful labels?"
    noisy, unsure, clean = map(summary.with_verdict, ("noisy", "undetermined", "clean"))
    if summary.private:
        where = "Each site can see in its own review page where the model disagrees with its labels."
        return Answer(question, "In a private run, no site is judged.", [where])
    if not (noisy or unsure or clean):
        if not run.finished:
            return Answer(question, "No site has been judged.", ["The run has not ended."])
        why = f"{summary.method} gave no verdicts, so this run does not say whether any site's labels are right."
        return Answer(question, "No site was judged.", [why, "The method label-check does, without training."])
    details = [f"No verdict could be reached on {listed(unsure)}."] if unsure else []
    if noisy:
        named, about = "", [f"They are {listed(noisy, 12)}."]
        if len(noisy) <= 3:
            named, about = f": {listed(noisy)}", [line for name in noisy for line in _about_noisy(name, summary)]
        if any(_SPLITS & (summary.sites[name].evidence or {}).keys() for name in noisy):
            details.append("This method splits the sites in two, so it can doubt some even when every label is right.")
        details.append("That is a reason to look at the scans, not proof.")
        verb = "has" if len(noisy) == 1 else "have"
        headline = f"{_of_sites(noisy, summary)} {verb} doubtful labels{named}."
        return Answer(question, headline, about + details, "noisy")
    if not clean:
        return Answer(question, "The run could not tell.", [*details, "The reasons are below."], "undetermined")
    details.append("That is not proof: a few wrong labels, or mistakes on look-alike scans, can go unseen.")
    if unsure:
        headline = f"None looks doubtful, but only {_of_sites(clean, summary)} could be judged."
        return Answer(question, headline, details, "undetermined")
    return Answer(question, "No site's labels look doubtful.", details, "clean")


def _changes(run: StoredRun) -> Answer:
    sites, truth, details = run.summary.sites, run.summary.truth, []
    if run.summary.private:
        why = "It used the labels as recorded, with any that people corrected. How many those are stays at each site."
        return Answer("How many labels were changed?", "The run changed none.", [why])
    edits, scans = sum(site.edits or 0 for site in sites.values()), sum(site.samples for site in sites.values())
    headline = "No label was changed."
    if edits:
        headline = f"{edits:,} of {counted(scans, 'label')} {'was' if edits == 1 else 'were'} changed."
        shares = [f"{site.edits:,} at {name}" for name, site in sites.items() if site.edits]
        where = listed(shares) if len(shares) <= 4 else f"They are at {len(shares)} sites"
        details.append(f"{where}. Each site has a log of its changes. Its own records are untouched.")
    elif most := max((sum(line.edits.values()) for line in run.rounds), default=0):
        details.append(f"Training changed or set aside up to {counted(most, 'label')} at a time, but none stays so.")
    proposals = sum(site.proposals or 0 for site in sites.values())
    suspects = sum(site.suspects or 0 for site in sites.values())
    if proposals:
        details.append(f"Waiting for a person's decision: {counted(proposals, 'proposed change')}.")
    if suspects:
        details.append(f"Left as recorded, but worth a look: {counted(suspects, 'suspect label')}.")
    if truth:
        scored = f"{truth.corrected:,} of {counted(truth.wrong, 'wrong label')} put right"
        parts = [scored if truth.wrong else "none was wrong"]
        parts += [f"{percent(truth.precision)} of the changes right"] if truth.precision is not None else []
        details.append(f"Against this simulation's true labels: {', and '.join(parts)}.")
    return Answer("How many labels were changed?", headline, details)


def _on_test_set(run: StoredRun) -> Answer | None:
    detail = run.summary.test_detail
    if not detail:
        scored = [(line.round, line.test) for line in run.rounds if line.test]
        if not scored:
            return None
        number, test = scored[-1]
        return Answer(_MODEL, f"It was right on {percent(test.accuracy)} of the test scans after round {number}.", [])
    accuracy, more = detail.accuracy, []
    details = [f"Those are {counted(detail.samples, 'scan')} of {counted(detail.patients, 'patient')}."]
    if accuracy.low is not None:
        details[0] += f" On many more like them, expect from {percent(accuracy.low)} to {percent(accuracy.high)}."
        more.append("That range is a 95% interval over patients. It does not cover other hospitals or scanners.")
    found = {name: scores.sensitivity.value for name, scores in detail.classes.items() if scores.sensitivity}
    if len(set(found.values())) > 1:
        weakest = min(found, key=lambda name: found[name])
        scans = counted(detail.classes[weakest].samples, "scan")
        details.append(f"It is weakest on {weakest}, where it finds {percent(found[weakest])} of {scans}.")
    if untested := [name for name in detail.classes if name not in found]:
        details.append(f"No test scan shows {listed(untested)}.")
    return Answer(_MODEL, f"It is right on {percent(accuracy.value)} of the test scans.", details, more=more)


def _on_held_back(run: StoredRun) -> Answer | None:
    pools = run.summary.held_back or next((line.held_back for line in run.rounds[::-1] if line.held_back), {})
    sound, doubted = pools.get("unflagged"), pools.get("flagged")
    if not (scores := sound or doubted):
        return None
    where = "the sites" if not doubted else f"sites whose labels are {'not ' * bool(sound)}in doubt"
    scans = counted(scores.samples, "scan")
    details = [f"That is {scans} kept out of training at {where}. Their recorded labels may be wrong too."]
    details[0] += " It leaves out each site's rare diagnoses, which can flatter it."
    if sound and doubted:
        details.append(f"At the other sites it agrees on {percent(doubted.accuracy)}.")
    headline = f"It agrees with {percent(scores.accuracy)} of the labels of scans that it has not seen."
    return Answer(_MODEL, headline, details, more=["There was no central test set."])


def _at_sites(summary: Summary) -> Answer | None:
    if not (scores := site_scores(summary)):
        return None
    worst = lowest(scores)
    headline = f"Its lowest score at a site is {percent(scores[worst].accuracy)}, at {worst}."
    if len(summary.sites) == len(scores) and len({score.accuracy for score in scores.values()}) == 1:
        headline = f"It scores {percent(scores[worst].accuracy)} at every site."
    return Answer(_MODEL, headline, qualifications(summary))


def _model(run: StoredRun) -> Answer:
    remedy = "Give the coordinator a test set, or set holdback so that each site keeps some patients for scoring."
    if run.summary.private:
        remedy = "Give the coordinator a test set. In a private run, no site's own score can leave."
    overall, at_sites = _on_test_set(run) or _on_held_back(run), _at_sites(run.summary)
    if overall and at_sites:
        headline = f"{overall.headline} {at_sites.headline}"
        return Answer(_MODEL, headline, overall.details + at_sites.details, more=overall.more)
    if at_sites and all(score.basis == "training" for score in site_scores(run.summary).values()):
        headline = f"Its accuracy on new patients was not measured. {at_sites.headline}"
        return Answer(_MODEL, headline, at_sites.details, more=[remedy])
    if found := overall or at_sites:
        return found
    if run.summary.rounds_planned == 0:
        return Answer(_MODEL, "No model was trained.", [f"{run.summary.method} only examines the labels."])
    if not run.finished:
        return Answer(_MODEL, "It has not been scored.", ["The run has not ended."])
    return Answer(_MODEL, "Its accuracy was not measured.", ["No scans were set aside to test it on."], more=[remedy])


def answers(run: StoredRun) -> list[Answer]:
    """Answer the three questions: on the sites' labels, the changes and the model."""
    return [_labels(run), _changes(run), _model(run)]

"""The roster: which sites belong to a run, what they hold, and which of them are present in this round."""

from collections.abc import Iterable, Mapping

from octfl.common.errors import RunError
from octfl.federation.protocol.messages import Greeting


class SitesMissing(RunError):
    """The round cannot go on without some sites that gave no answer."""


class Roster:
    """The sites of a run.

    Attributes:
        all_sites: Their names, sorted.
        sites_without_labels: Those that had too few labels when the run began.
        samples: Each site's number of scans.
        greetings: Each site's latest answer to the hello.
        round: The current round: 0 before training, and one more than the last round when closing.
        missing: The sites that have dropped out of this round, and why. They are asked again in the next.
        missed_before: The sites that dropped out of the previous round.
    """

    def __init__(self, sites: Iterable[str], *, labels_required: bool) -> None:
        """`labels_required` says that only sites with labels can run all of the method's steps."""
        self._labels_required = labels_required
        self.all_sites = sorted(sites)
        self.sites_without_labels: list[str] = []
        self.samples: dict[str, int] = {}
        self.greetings: dict[str, Greeting] = {}
        self.round = 0
        self.missing: dict[str, str] = {}
        self.missed_before: set[str] = set()

    def enrol(self, samples: Mapping[str, int], without_labels: Iterable[str]) -> None:
        """Fix the run's sites: those in `samples`, which gives their numbers of scans."""
        self.all_sites = sorted(samples)
        self.samples = dict(samples)
        self.sites_without_labels = sorted(without_labels)

    @property
    def sites_with_labels(self) -> list[str]:
        """The sites that had enough labels to train on when the run began."""
        return [site for site in self.all_sites if site not in self.sites_without_labels]

    @property
    def sites_with_volume_labels(self) -> list[str]:
        """The sites at which some slices have the label of a whole volume or eye."""
        greeted = [site for site in self.sites_with_labels if site in self.greetings]
        return [site for site in greeted if self.greetings[site].has_volume_labels]

    @property
    def sites_with_unlabelled_scans(self) -> list[str]:
        """The sites that offer unlabelled scans. A site says so only to a method that learns from them."""
        greeted = [site for site in self.all_sites if site in self.greetings]
        return [site for site in greeted if self.greetings[site].has_unlabelled_scans]

    @property
    def sites_with_held_back(self) -> list[str]:
        """The sites that have a test set: their own, one that `holdback` asks for, or one that a run has locked."""
        return [site for site in self.all_sites if site in self.greetings and self.greetings[site].holds_back]

    @property
    def quorum_sites(self) -> list[str]:
        """The sites that count towards `min_sites`: those that can run all of the method's steps."""
        return self.sites_with_labels if self._labels_required else self.all_sites

    def begin_round(self, number: int, missed_before: Iterable[str] = ()) -> None:
        """Start a round, in which every site is asked again."""
        self.round = number
        self.missing = {}
        self.missed_before = set(missed_before)

    def present(self, sites: Iterable[str]) -> list[str]:
        """Those of `sites` that belong to the run and have not dropped out of this round."""
        return [site for site in sites if site in self.all_sites and site not in self.missing]

    def reject(self, site: str) -> None:
        """Leave a site out of the rest of the round, for a malformed reply."""
        self.missing[site] = "its reply has the wrong fields or shapes"

    def require_quorum(self, needed: int) -> None:
        """Raise `SitesMissing` if fewer than `needed` of the sites that count are present."""
        present = self.present(self.quorum_sites)
        if len(present) < needed:
            raise SitesMissing(
                f"{self.describe_round()}, only {len(present)} of {len(self.quorum_sites)} sites answered, and "
                f"'min_sites' is {needed}. {self.describe_missing()}"
            )

    def describe_round(self) -> str:
        """The opening words of a message about this round."""
        return f"In round {self.round}" if self.round else "Before training"

    def describe_missing(self) -> str:
        """Sentences that name this round's missing sites, grouped by reason."""
        by_reason: dict[str, list[str]] = {}
        for site, reason in self.missing.items():
            by_reason.setdefault(reason, []).append(site)
        return " ".join(f"{', '.join(sites)}: {reason}." for reason, sites in by_reason.items())

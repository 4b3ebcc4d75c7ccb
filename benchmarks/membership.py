"""How well a holder of the model, the coordinator and a fellow site can tell which scans a run has trained on.

Each party has what it received in the run, the scan in question with its true label, and other patients' scans from
the same source for reference. A test gives each scan a score, which is higher for a likely member.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from safetensors.numpy import load_file
from scipy.linalg import orth
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.support.features import features_of, scans_of
from benchmarks.support.federations import DATA_SETS, class_folders, four_sites
from benchmarks.support.received import Received, simulate_and_record
from benchmarks.support.results import Case, Row, grouped, print_table
from octfl.data.cases import patient_groups
from octfl.federation.privacy.masks import from_fixed
from octfl.federation.protocol.statistics import from_triangle
from octfl.methods.concord.private import descent
from octfl.methods.ridge.regression import patient_weights, second_moments, standardised
from octfl.models.heads import LogisticHead, RidgeHead
from octfl.models.saved import load_model

SEEDS = (4,)
EPSILONS = (None, 8)
FELLOW = "site-1"
PARTIES = ("holder", "coordinator", "fellow")
WITH_ALL_SCANS = "all scans"
_SHRINKAGE = 0.1
_ROUNDING = 1e-4

Tests = dict[str, np.ndarray]
"""Each test's score for every scan."""


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, data, epsilon in product(seeds, DATA_SETS, EPSILONS):
        yield {"data": data, "seed": seed, "epsilon": epsilon}


@dataclass(frozen=True)
class Population:
    """All N scans of a data set. Each is in one of the four masks.

    Attributes:
        own: The fellow site's scans.
        members: Those of the other three sites.
        outsiders: Those of half the patients outside the run, which a test should tell from the members.
        reference: Those of the other half.
    """

    features: np.ndarray
    labels: np.ndarray
    patients: np.ndarray
    own: np.ndarray
    members: np.ndarray
    outsiders: np.ndarray
    reference: np.ndarray

    def whitened(self, rows: np.ndarray) -> np.ndarray:
        """The rows, centred on the reference scans' and divided by their shrunk covariance."""
        covariance = np.cov(rows[self.reference].T)
        covariance += _SHRINKAGE * covariance.diagonal().mean() * np.eye(len(covariance))
        return np.linalg.solve(covariance, (rows - rows[self.reference].mean(axis=0)).T).T

    def rates(self, scores: np.ndarray) -> dict[str, float]:
        """A test's AUC, and its true positive rate at a false positive rate of 1%."""
        tested = self.members | self.outsiders
        false, true, _ = roc_curve(self.members[tested], scores[tested], drop_intermediate=False)
        return {"auc": float(roc_auc_score(self.members[tested], scores[tested])), "tpr": true[false <= 0.01].max()}


def _population(source: Path, federation: Path, seed: int) -> Population:
    scans = scans_of(source)
    folders = [folder for folder in federation.iterdir() if folder.is_dir()]
    place_of = {scan.pixel_hash: folder.name for folder in folders for scan in scans_of(folder)}
    places = np.array([place_of[scan.pixel_hash] for scan in scans])
    patients = patient_groups(scans)
    in_first_half = (np.random.default_rng(seed).random(patients.max() + 1) < 0.5)[patients]
    classes = class_folders(source)
    return Population(
        features=features_of(source, scans).astype(np.float64),
        labels=np.array([classes.index(scan.label or "") for scan in scans]),
        patients=patients,
        own=places == FELLOW,
        members=~np.isin(places, [FELLOW, "test"]),
        outsiders=(places == "test") & in_first_half,
        reference=(places == "test") & ~in_first_half,
    )


def _model_tests(population: Population, head: RidgeHead | LogisticHead) -> Tests:
    """The tests of anyone who has the model. Its mean, or for a private model its direction, is a sum over members."""
    features = torch.from_numpy(population.features).float()
    log_probabilities = head(features).log_softmax(dim=1).numpy()
    if isinstance(head, RidgeHead):
        rows = head.inputs(features)[:, :-1].double().numpy()
        mean = np.zeros(rows.shape[1])
    else:
        rows = population.features / np.linalg.norm(population.features, axis=1, keepdims=True)
        mean = head.direction.numpy() * np.linalg.norm(rows[population.reference].mean(axis=0))
    centre = rows[population.reference].mean(axis=0)

    # Whoever has every member among their scans can solve for each scan's weight in the mean.
    centred = rows - centre
    weights = np.zeros(len(rows))
    weights[~population.reference] = np.linalg.lstsq(centred[~population.reference].T, mean - centre)[0]
    return {
        "loss": log_probabilities[np.arange(len(rows)), population.labels],
        "length": -head.novelty(head.inputs(features)).numpy(),
        "mean": population.whitened(rows) @ (mean - centre),
        WITH_ALL_SCANS: weights,
    }


def _span_test(x: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Score scans by how close they lie to the span of the scans behind some second moments."""
    values, vectors = np.linalg.eigh(moments)
    floor = 1e-6 * np.abs(values).mean()
    return -((x @ vectors) ** 2) @ (1 / (values.clip(0) + floor))


def _class_sums(received: list[Received]) -> list[np.ndarray]:
    """The totals B, (D, C), that a site has read: one for each pass of the check, and one for the model."""
    passes = [request.unsealed["sums"] for request in received if "sums" in request.unsealed]
    final = next(request.unsealed["parts"][0] for request in received if "parts" in request.unsealed)
    return [*passes, final]


def _nearest_to_a_difference(population: Population, x: np.ndarray, sums: list[np.ndarray]) -> Row:
    """The highest cosine between a scan and any mix of the classes' columns in the difference of two totals.

    The fellow site first projects out its own scans, so that its own changes hide nothing.
    """
    own = orth(x[population.own].T)
    others = x - x @ own @ own.T
    others /= np.linalg.norm(others, axis=1, keepdims=True)
    cosines = np.zeros(len(x))
    for earlier, later in combinations(sums, 2):
        difference = later - earlier
        vectors, values, _ = np.linalg.svd(difference - own @ (own.T @ difference), full_matrices=False)
        changes = vectors[:, values > _ROUNDING * np.linalg.norm(later)]
        cosines = np.maximum(cosines, np.linalg.norm(others @ changes, axis=1))
    return {
        "member": cosines[population.members].max(),
        "outsider": cosines[population.outsiders].max(),
        **population.rates(cosines),
    }


def _ridge_tests(population: Population, received: list[Received]) -> tuple[Tests, Tests, Row]:
    """The coordinator's and the fellow site's tests on the totals, and what differences between passes show."""
    standardisation = next(request.sent for request in received if request.step == "sum_products")
    x = standardised(population.features, standardisation["mean"], standardisation["scale"]).astype(np.float64)
    pooled = next(request for request in received if request.step == "leave_patients_out")
    sealed_moments = from_triangle(from_fixed(pooled.sent["triangle"]["words"]))
    own_moments = second_moments(x, patient_weights(population.patients) * population.own)
    other_moments = from_triangle(pooled.unsealed["triangle"]) - own_moments
    differences = _nearest_to_a_difference(population, x, _class_sums(received))
    return {"span": _span_test(x, sealed_moments)}, {"span": _span_test(x, other_moments)}, differences


def _noised(run: Path, sites: Sequence[str], name: str) -> np.ndarray:
    """The total of some sites' noised replies."""
    paths = [path for site in sites for path in run.glob(f"sites/{site}/runs/*/private/{name}.safetensors")]
    return np.sum([load_file(path)["0"] for path in paths], axis=0)


def _gradient_test(
    population: Population, received: list[Received], head: RidgeHead | LogisticHead, run: Path, sites: Sequence[str]
) -> np.ndarray:
    """Score scans by how far the noised gradients of `sites` lean towards their own, beyond what is expected."""
    assert isinstance(head, LogisticHead)
    x = descent.inputs(population.features, head.direction.numpy(), 1 / head.scale[0].item())
    whitened = population.whitened(x)
    reference = population.reference
    groups = population.patients[reference]
    size = _noised(run, sites, "count_patients-0")[0] / len(np.unique(groups))
    scores = np.zeros(len(x))
    for step in (request.sent for request in received if request.step == "sum_gradients"):
        coefficients = step["coefficients"]
        expected = size * descent.gradient_sum(groups, x[reference], population.labels[reference], coefficients)
        excess = _noised(run, sites, f"sum_gradients-{step['number']}") - expected
        errors = descent.probabilities(x, coefficients) - np.eye(len(coefficients))[population.labels]
        scores += np.einsum("nc,nc->n", errors, whitened @ excess.T)
    return scores


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """Train on 60% of the scans, with symmetric noise 0.4 at two of four sites."""
    source = data / case["data"]
    federation = four_sites(source, scratch, case["seed"], 0.4, test_share=0.4)
    run = scratch / "run"
    received = simulate_and_record(federation, run, FELLOW, classes=class_folders(source), epsilon=case["epsilon"])
    population = _population(source, federation, case["seed"])
    head = load_model(run).network.head
    assert isinstance(head, RidgeHead | LogisticHead)

    holder = _model_tests(population, head)
    differences = None
    if case["epsilon"]:
        sites = [state.name for state in (run / "sites").iterdir()]
        others = [site for site in sites if site != FELLOW]
        coordinator = {"gradients": _gradient_test(population, received, head, run, sites)}
        fellow = {"gradients": _gradient_test(population, received, head, run, others)}
    else:
        coordinator, fellow, differences = _ridge_tests(population, received)
    tests = {"holder": holder, "coordinator": holder | coordinator, "fellow": holder | fellow}
    return {
        **{party: {name: population.rates(scores) for name, scores in tests[party].items()} for party in PARTIES},
        "differences": differences,
        "members": int(population.members.sum()),
        "outsiders": int(population.outsiders.sum()),
    }


def _mean_rates(runs: list[Row], party: str, test: str) -> list[str]:
    aucs = [run[party][test]["auc"] for run in runs]
    caught = [run[party][test]["tpr"] for run in runs]
    return [f"{fmean(aucs):.2f} ({min(aucs):.2f} to {max(aucs):.2f})", f"{fmean(caught):.1%}"]


def report(rows: list[Row]) -> None:
    lines = []
    for (epsilon,), runs in grouped(rows, "epsilon").items():
        for party in PARTIES:
            own_tests = [test for test in runs[0][party] if party == "holder" or test not in runs[0]["holder"]]
            lines += [[epsilon, party, test, *_mean_rates(runs, party, test)] for test in own_tests]
    print_table(["ε", "party", "test", "AUC", "true positives at 1% false"], lines)

    lines = [
        [row["case"]["data"], row["case"]["seed"], *(f"{value:.2f}" for value in row["differences"].values())]
        for row in rows
        if row["differences"]
    ]
    print_table(["data", "seed", "nearest member", "nearest outsider", "AUC", "true positives at 1% false"], lines)

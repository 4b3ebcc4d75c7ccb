import pytest

import octfl
from octfl.experiments.split.truth import score_run
from octfl.federation.client.site import Site
from octfl.methods.configuration import configure
from tests.support import lay_out, lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
QUICK = {"rounds": 2, "stage1_epochs": 1}


@pytest.fixture(scope="module")
def full(federation, tmp_path_factory):
    run = tmp_path_factory.mktemp("full") / "run"
    return run, run_over_network(federation, run, "oct-fedsir", **QUICK)


@pytest.mark.parametrize("switch", ["relabel", "distill", "logit_adjust", "distance_aware"])
@pytest.mark.slow
def test_each_ablation_switch_removes_its_part(switch, full, federation, tmp_path):
    run, whole = tmp_path / "run", full[0]
    summary = run_over_network(federation, run, "oct-fedsir", **QUICK, **{switch: False})

    sizes = [site["samples"] for site in summary["sites"].values()]
    shares = list(lines(run / "metrics.jsonl")[0]["site_share"].values())
    (opening,) = (entry for entry in lines(run / "sites/site-1/audit.jsonl") if entry["action"] == "open")
    assert (run / "model/model.safetensors").read_bytes() != (whole / "model/model.safetensors").read_bytes()
    assert any(site["edits"] for site in summary["sites"].values()) == (switch != "relabel")
    assert (shares == pytest.approx([n / sum(sizes) for n in sizes])) == (switch == "distance_aware")
    assert len(opening["detail"]["loss_terms"]) == 2 - (switch in ("distill", "logit_adjust"))


@pytest.mark.parametrize(("method", "descriptors"), [("fedsir", 2), ("spectral-pruning", 3)])
@pytest.mark.slow
def test_the_spectral_split_finds_the_noisy_site_and_pruning_drops_it(method, descriptors, federation, tmp_path):
    run = tmp_path / "run"
    sites = run_over_network(federation, run, method, rounds=1)["sites"]
    (noisy,) = score_run(federation, run, sites)["noisy_sites"]
    assert [name for name, site in sites.items() if site["flagged"]] == [noisy]
    evidence = sites[noisy]["evidence"]
    pairs = [value for a, row in evidence.pop("class_similarity").items() for b, value in row.items() if a != b]
    assert len(evidence) == descriptors
    assert sum(pairs) / len(pairs) == pytest.approx(evidence["mean_similarity"], abs=1e-5)
    assert (noisy in lines(run / "metrics.jsonl")[0]["site_share"]) == (method == "fedsir")


@pytest.mark.slow
def test_a_trusted_site_is_clean_and_with_nobody_flagged_the_run_is_plain_training(full, federation, tmp_path):
    trusted = [name for name, site in full[1]["sites"].items() if site["flagged"]]
    for method, settings in (("oct-fedsir", {}), ("concord", {"prior_weight": 0})):
        sites = run_over_network(
            federation, tmp_path / method, method, rounds=2, min_evidence=1e9, trusted_sites=trusted, **settings
        )["sites"]
        assert (sites[trusted[0]]["verdict"], sum(site["edits"] for site in sites.values())) == ("clean", 0)
    losses = [
        [line["loss"] for line in lines(tmp_path / method / "metrics.jsonl")] for method in ("oct-fedsir", "concord")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_two_sites_need_a_trusted_one_for_the_spectral_split(phantoms, tmp_path):
    octfl.split_data(phantoms, out=tmp_path / "fed", sites=2, alpha=100, noisy_share=0)
    with pytest.raises(octfl.InputError, match="trusted_sites"):
        run_over_network(tmp_path / "fed", tmp_path / "a", "fedsir", **QUICK)
    sites = run_over_network(tmp_path / "fed", tmp_path / "b", "fedsir", trusted_sites=["site-2"], **QUICK)["sites"]
    assert [site["verdict"] for site in sites.values()] == ["noisy", "clean"]


@pytest.mark.slow
def test_a_label_that_is_only_proposed_is_not_settled(full, federation, tmp_path, monkeypatch):
    settled, remember = [], Site.remember

    def watch(site, key, record):
        settled.append(record.scans.sum())
        remember(site, key, record)

    monkeypatch.setattr(Site, "remember", watch)
    for policy in ("apply", "review"):
        site = {"all": {"label_edits": policy}}
        sites = run_over_network(federation, tmp_path / policy, "oct-fedsir", site=site, **QUICK)["sites"]

    assert settled[0] - settled[1] == sum(site["proposals"] for site in sites.values()) > 0


@pytest.mark.parametrize(
    ("method", "config", "given", "expected"),
    [
        ("oct-fedsir", None, {}, (5e-4, True, None, 0.8)),
        ("oct-fedsir", None, {"principal_rank": 3}, (5e-4, True, None, 0.8)),
        ("oct-fedsir", None, {"identify": "spectral"}, (5e-2, False, 0, None)),
        ("oct-fedsir", None, {"relabel_margin": 0.05}, (5e-4, True, 0.05, None)),
        ("oct-fedsir", None, {"relabel_margin": 0}, (5e-4, True, 0, None)),
        ("oct-fedsir", None, {"full_residual": False}, (5e-4, False, None, 0.8)),
        ("fedsir", None, {}, (5e-4, True, None, 0.8)),
        ("fedsir", None, {"identify": "published"}, (5e-2, False, 0, None)),
        ("fedsir", None, {"identify": "published", "backbone": "frozen:dinov2-small"}, (5e-4, True, None, 0.8)),
        *((None, f"paper-{name}", {}, (5e-2, False, 0, None)) for name in ("kermany", "uic", "wake-forest")),
    ],
)
def test_only_the_confirmed_variant_departs_from_the_published_decay_and_relabelling(method, config, given, expected):
    _, settings = configure(method, config, given)
    relabelling = (settings.full_residual, settings.relabel_margin, settings.reference_confidence)
    assert (settings.stage1_weight_decay, *relabelling) == expected


@pytest.mark.slow
def test_a_wider_margin_makes_fewer_edits(full, federation, tmp_path):
    wide = run_over_network(federation, tmp_path / "run", "oct-fedsir", relabel_margin=0.6, **QUICK)
    edits = [sum(site["edits"] for site in summary["sites"].values()) for summary in (wide, full[1])]
    assert edits[0] < edits[1]


@pytest.mark.slow
def test_labels_in_a_class_that_only_the_noisy_site_holds_stay_and_the_wrong_ones_become_suspects(phantoms, tmp_path):
    shared = {"CNV": 12, "NORMAL": 12}
    federation = lay_out(phantoms, tmp_path / "fed", {"a": shared, "b": {"CNV": 16, "NORMAL": 12, "DME": 6}})
    wrong = {f"DME/{path.name}" for path in sorted(federation.glob("b/CNV/*"))[:4]}
    for file in wrong:
        (federation / "b" / file.replace("DME/", "CNV/")).rename(federation / "b" / file)

    settings = {"trusted_sites": ["a"], "backbone": "frozen:resnet18-lite", "identify": "published", "local_epochs": 4}
    run_over_network(federation, tmp_path / "run", "oct-fedsir", rounds=5, **settings)

    state = tmp_path / "run/sites/b"
    assert [row.label for row in octfl.export_labels(state) if row.original_label == "DME"] == ["DME"] * 10
    suspected = {entry["file"] for entry in octfl.audit_entries(state) if entry["action"] == "suspect"}
    assert len(suspected & wrong) >= 3

"""`evaluate` at the coordinator."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.text import fold, some
from octfl.evaluation.scores import Basis, Evaluation
from octfl.federation.config import CoordinatorConfig
from octfl.federation.evaluation.server import evaluate_at_sites
from octfl.federation.evaluation.threshold import referable_classes
from octfl.federation.method import Method, State
from octfl.federation.server.site_scores import scored_model
from octfl.federation.settings import RUN_ID
from octfl.methods.evaluate.client import Scored, StoredModel, StoredModels, score_models
from octfl.methods.evaluate.settings import EvaluateSettings
from octfl.models.referral import UNTUNED, Referral
from octfl.models.saved import SavedModel, load_model, runs_behind
from octfl.models.weights import weights_of


def _once_each(names: list[str]) -> list[str]:
    """The names in their first spellings."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(fold(name), name)
    return list(spellings.values())


def _basis(reply: Scored) -> Basis:
    if reply.lacks_record:
        return "no_record"
    return "held_back" if reply.trained else "external"


def _notes(evaluation: Evaluation) -> list[str]:
    notes = []
    without_record = [site for site, basis in evaluation.bases.items() if basis == "no_record"]
    if without_record:
        notes.append(
            f"Nobody was scored at {some(without_record)}. The model was trained at a site of that name, whose state "
            "folder now has no record of which patients it saw. Restore that folder, or in a simulation pass the "
            "model's run as --sites-from."
        )
    if evaluation.pooled and evaluation.pooled["unknown_classes"]:
        notes.append(
            f"The model lacks {some(evaluation.pooled['unknown_classes'])}. If a site only has another name for "
            "a class of the model's, say so in 'class_map'."
        )
    return notes


class Evaluate(Method[EvaluateSettings, State]):
    """An evaluation: the sites score a stored model on patients that it has not seen. It trains nothing."""

    settings_type = EvaluateSettings
    state_type = State
    steps = (score_models,)
    trains = False
    only_reads = True

    @classmethod
    def completed(cls, settings: EvaluateSettings, config: CoordinatorConfig) -> EvaluateSettings:
        """Put the models' classes first among the run's, and add the first model's `class_map` to the job's."""
        models = [load_model(Path(config.source("weights", name))) for name in settings.local_names("weights").values()]
        known = [name for model in models for name in model.classes]
        classes = _once_each([*known, *(settings.classes or [])])
        class_map = settings.mapping.over(models[0].class_map)
        return settings.model_copy(update={"classes": classes, "class_map": class_map.setting})

    @classmethod
    def run_classes(cls, settings: EvaluateSettings, held: Mapping[str, list[str]]) -> list[str]:
        """The models' classes, any others that the sites hold, and their coarse labels, which are scored as classes."""
        class_map = settings.mapping
        labels = {label for names in held.values() for label in names}
        others = sorted(name for label in labels for name in class_map.classes_of(label))
        coarse = sorted(filter(None, map(class_map.scored_as, labels)))
        return _once_each([*(settings.classes or []), *others, *coarse])

    @classmethod
    def takes_coarse_labels(cls, settings: EvaluateSettings) -> bool:
        return True

    def learns_from_cases(self) -> bool:
        return True

    def _respelled(self, names: list[str]) -> list[str]:
        spellings = {fold(name): name for name in self.federation.classes}
        return [spellings[fold(name)] for name in names]

    def _referral(self, saved: SavedModel, state: State) -> Referral | None:
        """The model's own rule, unless the job names other classes. No threshold is ever chosen on these patients."""
        stored = saved.referral and replace(saved.referral, referable=self._respelled(saved.referral.referable))
        if not self.settings.referable:
            return stored
        referable = referable_classes(self.settings.referable, self.federation.classes)
        known = set(self._respelled(saved.classes))
        if not (stored and set(stored.referable) == set(referable) & known):
            return Referral(referable, UNTUNED)
        if stored.target_sensitivity != self.settings.target_sensitivity:
            state.note("'target_sensitivity' has no effect here: the threshold is the one that the model stores.")
        return replace(stored, referable=referable)

    def _stored_model(self, name: str, state: State) -> StoredModel:
        saved = load_model(Path(self.federation.weights_source(name)))
        record = saved.record
        if record.get("personal"):
            raise InputError(
                f"{saved.folder} is one site's personal model, which a job would send to all. Use the run's."
            )
        described = State(weights=weights_of(saved.network), head_kind=saved.network.head.kind)
        scored = scored_model(self.federation, described)
        scored.rule = saved.volume_rule
        return StoredModel(
            **dict(scored),
            backbone=record["backbone"],
            preparation=saved.preparation,
            classes=self._respelled(saved.classes),
            referral=self._referral(saved, state),
            runs=[run if re.fullmatch(RUN_ID, run) else "unknown" for run in runs_behind(record)],
            sites=[head["site"] for head in record.get("audit", [])],
        )

    def start(self) -> State:
        state = State()
        models = [self._stored_model(name, state) for name in self.settings.local_names("weights").values()]
        enrolled = self.federation.sum(score_models, StoredModels(models=models))
        rubrics = [model.rubric(self.federation.settings) for model in models]
        bases = {site: _basis(reply) for site, reply in enrolled.each.items()}
        evaluation = evaluate_at_sites(self.federation, enrolled, rubrics, bases, rows_known=False)
        notes = _notes(evaluation)
        if not evaluation.pooled:
            raise InputError(
                "There are too few patients to score. A site that trained the model scores only those that it held "
                f"back, and a class needs 'min_class_count'. Train with 'holdback', or add a site. {' '.join(notes)}"
            )
        evaluation.models = [model.runs[0] for model in models]
        state.evaluation = evaluation
        state.notes += notes + evaluation.notes
        return state

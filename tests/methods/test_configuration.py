import json

import pytest
import yaml
from pydantic import ValidationError

from octfl import InputError
from octfl.cli.common import collect_settings
from octfl.experiments.grid.file import read_grid
from octfl.federation.settings import RunSettings, StudySettings, TrainingSettings
from octfl.methods import find_settings, method_names
from octfl.methods.configuration import configure

UNSET_EXAMPLES = {
    "classes": ["CNV", "NO"],
    "threads": 2,
    "min_sites": 3,
    "resume_from": "run-1",
    "clip_norm": 1.5,
    "healthy_class": "NO",
    "epsilon": 8,
    "delta": 1e-6,
    "stage1_learning_rate": 1e-4,
    "relabel_confidence": 0.6,
}


def as_typed(value):
    if isinstance(value, list):
        return ",".join(value)
    return value if isinstance(value, str) else json.dumps(value)


def write(folder, **content):
    (folder / "settings.yaml").write_text(yaml.safe_dump(content))
    return folder / "settings.yaml"


@pytest.mark.parametrize("method", method_names())
@pytest.mark.parametrize("examples", [{}, UNSET_EXAMPLES])
def test_every_setting_can_be_given_by_set(method, examples):
    kind = find_settings(method)
    wanted = kind(**{key: value for key, value in examples.items() if key in kind.model_fields})
    typed = [f"{key}={as_typed(value)}" for key, value in wanted.model_dump().items()]

    assert configure(method, None, collect_settings(typed))[1] == wanted


def choices(schema):
    """Every value that a setting's JSON schema lists, or that its type has."""
    found = [*schema.get("enum", []), *{"boolean": [True, False], "null": [None]}.get(schema.get("type"), [])]
    if "const" in schema:
        found.append(schema["const"])
    found += [[item] for item in choices(schema["items"])] if "items" in schema else []
    return found + [value for part in schema.get("anyOf", []) for value in choices(part)]


@pytest.mark.parametrize("method", method_names())
def test_every_choice_of_every_setting_means_the_same_as_text(method):
    kind = find_settings(method)

    def outcome(values):
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            return [problem["msg"] for problem in error.errors()]

    schemas = kind.model_json_schema()["properties"]
    tried = [(key, value) for key, schema in schemas.items() for value in choices(schema)]
    assert {("secure_aggregation", True), ("secure_aggregation", False)} <= {(k, v) for k, v in tried if v in (0, 1)}
    for key, value in tried:
        assert outcome(collect_settings([f"{key}={as_typed(value)}"])) == outcome({key: value}), key


def test_a_mapping_can_be_given_by_set_and_an_option_cannot():
    settings = collect_settings(["class_map={NO: NORMAL, AMD: [CNV, DRUSEN], ERM: null}"])
    chosen = RunSettings.model_validate(settings)
    assert chosen.class_map == {"NO": "NORMAL", "AMD": ["CNV", "DRUSEN"], "ERM": None}
    with pytest.raises(InputError, match="Pass it as --sites-from"):
        collect_settings(["sites_from=run"])


@pytest.mark.parametrize(("text", "expected"), [("true", True), ("False", False), ("auto", "auto")])
def test_secure_aggregation_can_be_given_by_set(text, expected):
    assert configure("fedavg", None, collect_settings([f"secure_aggregation={text}"]))[1].secure_aggregation == expected


@pytest.mark.parametrize("method", method_names())
def test_a_method_has_one_default_and_a_description_for_each_setting(method):
    kind = find_settings(method)

    assert configure(method, None, {})[1] == kind()
    assert all(field.description for field in kind.model_fields.values())


@pytest.mark.parametrize("method", ["label-check", "concord-fast"])
def test_a_method_that_trains_no_network_refuses_each_setting_of_training(method):
    for key, value in TrainingSettings().model_dump(exclude=set(StudySettings.model_fields)).items():
        with pytest.raises(InputError, match=f"{method} trains no network, so it has no setting '{key}'"):
            configure(method, None, {key: value})


@pytest.mark.parametrize(("version", "trunk"), [(1, "resnet18-lite"), (2, "dinov2-small")])
def test_naming_weights_chooses_the_trunk_only_in_format_1(version, trunk, tmp_path):
    config = write(tmp_path, format=version, check_weights="own")

    assert configure("concord-fast", config, {})[1].check_backbone == trunk


def test_a_file_of_format_1_loses_only_the_settings_that_the_chosen_method_ignored(tmp_path):
    config = write(tmp_path, method="concord-fast", rounds=3, min_evidence_per_scan=0.1, seed=4)

    assert configure("concord", config, {})[1].rounds == 3
    assert configure(None, config, {})[1].seed == 4
    assert configure("label-check", write(tmp_path, rounds=3, seed=5), {})[1].seed == 5


def test_a_file_for_another_method_gives_the_shared_settings_but_a_mistyped_one_is_refused(tmp_path):
    assert configure("concord-fast", write(tmp_path, format=2, method="concord", rounds=3, seed=4), {})[1].seed == 4
    with pytest.raises(InputError, match="Did you mean 'seed'"):
        configure("concord-fast", write(tmp_path, format=2, method="concord", sead=4), {})


def test_the_classes_that_a_config_file_names_are_never_imported(tmp_path):
    config = write(tmp_path, format=2, method="fedavg", definition={"class": "no_such:Class", "description": ""})

    assert configure(None, config, {}) == ("fedavg", find_settings("fedavg")())


def test_a_grid_of_format_1_keeps_its_meaning(tmp_path):
    variants = {"own": {"method": "concord-fast", "check_weights": "own", "image_size": 64}}
    grid = write(tmp_path, methods=["own", "label-check"], variants=variants, settings={"rounds": 3}, ceiling=False)

    cells = read_grid(grid, {}).cells

    assert [cell.settings.check_backbone for cell in cells] == ["resnet18-lite", "dinov2-small"]

"""Settings of format 1, in each kind of file that stores them.

In format 1 an absent setting meant two things. In a job, a checkpoint or a private run it meant its first default. In
a file that a person wrote it meant the recommended value, which is today's default. The methods that train no network
accepted the settings of training too, and ignored them.
"""

from typing import Any

from octfl.storage.migrations.format_1_defaults import BY_METHOD, RUN, TRAINING

Values = dict[str, Any]
_UNTRAINED = ("label-check", "concord-fast")
_JUDGING = ("oct-fedsir", "fedsir", "spectral-pruning", "fedcorr", "fednoro", "fedelc", "fedned")


def _added_in_format_2(method: str) -> Values:
    """The settings that a built-in method has gained, at the values under which it trains as it did."""
    if method in _UNTRAINED:
        return {}
    added: Values = {"rate_decay": 1.0}
    if method != "cafedcl":
        added["closed_form_head"] = False
    if method in _JUDGING:
        added["identify"] = "published"
    if method == "rofl":
        added |= {"forget_by_class": False, "warm_up_share": 0.1}
    return added


def _without_ignored(settings: Values, method: object) -> Values:
    ignored = {"min_evidence_per_scan", *(TRAINING if method in _UNTRAINED else ())}
    return {key: value for key, value in settings.items() if key not in ignored}


def written_out(settings: Values, method: object) -> Values:
    """Add every absent setting. Another package's method keeps its own defaults."""
    name = str(method)
    if name not in BY_METHOD:
        return _without_ignored(settings, method)
    values = RUN | _added_in_format_2(name) | BY_METHOD[name] | _without_ignored(settings, method)
    return values | {"identify": "published"} if values.get("identify") == "spectral" else values


def _as_the_run_trained(content: Values, method: object) -> Values:
    """What a file that lists every setting, as a run's `config.yaml` does, could not yet say about its run."""
    own = str(content.get("method"))
    if own not in BY_METHOD or not content.keys() >= TRAINING.keys():
        return {}
    added = _added_in_format_2(own)
    if method not in (None, own):
        added.pop("identify", None)  # one method's own test says nothing about another's
    return added


def upgrade_config(content: Values, method: object = None) -> Values:
    """A `--config` file or a run's `config.yaml`, for use with `method` if that outranks the file's own."""
    implied = _as_the_run_trained(content, method)
    if "check_weights" in content:
        implied |= {"check_backbone": "resnet18-lite"}
    if "principal_rank" in content:
        implied |= {"full_residual": False, "relabel_margin": 0}
    return implied | _without_ignored(content, method or content.get("method"))


def upgrade_job(content: Values) -> Values:
    """A job's `octfl.yaml`."""
    return written_out(content, content.get("method"))


def upgrade_private_run(content: Values) -> Values:
    """A private run's `run.json` at a site. Its id stays, since the budget was charged to that."""
    return content | {"settings": written_out(content["settings"], "concord-fast")}


def upgrade_grid_result(content: Values) -> Values:
    """A line of a grid's `results.jsonl`. The method's further cells keep its settings, whatever today's defaults."""
    if not isinstance(content.get("settings"), dict):
        return content
    return content | {"settings": written_out(content["settings"], content.get("method")), "pins_settings": True}


def pin_relabel_margin(content: Values) -> Values:
    """A grid's line of format 2, when the FedSIR family always had a margin. Its further cells keep that margin."""
    settings = content.get("settings")
    if isinstance(settings, dict) and "relabel_margin" in settings:
        return content | {"pins_settings": True}
    return content


def _grid_methods(content: Values, variants: dict[str, Values]) -> list[object]:
    blocks = content.get("blocks")
    names: list[object] = []
    for block in [content, *(blocks if isinstance(blocks, list) else [blocks])]:
        listed = block.get("methods") if isinstance(block, dict) else None
        names += listed if isinstance(listed, list) else str(listed or "").replace(",", " ").split()
    return [variants.get(str(name), {}).get("method", name) for name in names]


def upgrade_grid(content: Values) -> Values:
    """A grid's file. One that is malformed is left for its reader to refuse."""
    shared = content.get("settings", {})
    variants = content.get("variants", {})
    if not (isinstance(variants, dict) and all(isinstance(values, dict) for values in [shared, *variants.values()])):
        return content
    methods = _grid_methods(content, variants)
    trains = content.get("ceiling", True) or any(method not in _UNTRAINED for method in methods)
    upgraded = {}
    for name, own in variants.items():
        values = upgrade_config(own, own.get("method", name))
        upgraded[name] = {key: value for key, value in values.items() if key in own or key not in shared}
    return content | {"settings": upgrade_config(shared, None if trains else _UNTRAINED[0]), "variants": upgraded}

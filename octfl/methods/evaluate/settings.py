"""The settings of `evaluate`."""

from pydantic import Field

from octfl.federation.settings import StudySettings


class EvaluateSettings(StudySettings):
    """The model to score, and another to compare it with."""

    model: str = Field(
        "model", description="The model to score: a run or model folder, or in a job its name in `coordinator.yaml`."
    )
    compare_with: str | None = Field(None, description="A second model, which is scored on the same patients.")

    @property
    def network(self) -> str:
        return ""

    def local_names(self, section: str) -> dict[str, str]:
        names = {"model": self.model, "compare_with": self.compare_with} if section == "weights" else {}
        return {key: name for key, name in names.items() if name}

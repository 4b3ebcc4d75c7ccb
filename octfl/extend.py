"""What another package needs to add a method. docs/new-method.md shows how, and lists the members that are public."""

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.evaluation import Model
from octfl.federation.gate import Aggregate, Shape
from octfl.federation.method import Judgement, Method, State, Step
from octfl.federation.records import Record
from octfl.federation.settings import Settings
from octfl.federation.site import Site
from octfl.methods.averaging import Update
from octfl.methods.fedavg import adopt, trained

__all__ = [
    "NO_LABEL",
    "Aggregate",
    "Judgement",
    "Method",
    "Model",
    "Proposal",
    "Record",
    "Settings",
    "Shape",
    "Site",
    "State",
    "Step",
    "Update",
    "adopt",
    "trained",
]

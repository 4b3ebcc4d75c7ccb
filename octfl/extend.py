"""What another package needs to add a method. The manual's page 'Add a method' lists the public members."""

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.method import Judgement, Method, State
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.settings import Settings
from octfl.federation.step import Step, SummedStep
from octfl.methods.baselines.fedavg import adopt, averaged, trained
from octfl.methods.common.averaging import Update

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
    "SummedStep",
    "Update",
    "adopt",
    "averaged",
    "trained",
]

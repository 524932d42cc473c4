"""Data files and traces as sources of conversations."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenrig.plan.data import Data
    from tokenrig.plan.workload import Traffic
    from tokenrig.workload.context import Context
    from tokenrig.workload.conversation import Source


def open_data(data: "Data", traffic: "Traffic", context: "Context") -> "Source":
    # Imported here because workers load this package for the spool alone.
    from tokenrig.workload.data.loading import load

    return load(data, traffic, context)

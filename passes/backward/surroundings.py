"""Tells the memory model what happens around a graph, by a keyword of its cut."""

from __future__ import annotations

from lowtide.graph.intrinsics import Surroundings, cut_of, surroundings_of
from lowtide.graph.ir import Graph


def surrounded(graph: Graph, surroundings: Surroundings) -> Graph:
    if (cut := cut_of(graph)) is None or surroundings_of(graph) == surroundings:
        return graph
    return graph.replacing({cut: [cut.but(kwargs={**cut.kwargs, "surroundings": surroundings})]})

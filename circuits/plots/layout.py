"""Computes node positions and edge paths of a layered graph with Graphviz, which routes edges around nodes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pygraphviz
from jaxtyping import Float

POINTS_PER_INCH = 72
_BEZIER_PARAMETERS = np.linspace(0, 1, 7)[1:, None]  # the sample points on each cubic segment


@dataclass(frozen=True)
class GraphLayout:
    """The geometry of a graph in pixels, with the y-axis pointing up."""

    node_centers: dict[Any, tuple[float, float]]
    edge_paths: list[Float[np.ndarray, "_ 2"]]  # one polyline per edge, from its source to its reader
    width: float
    height: float


def compute_layout(
    sizes: Mapping[Any, tuple[float, float]],
    rows: Mapping[Any, Any],
    edges: Sequence[tuple[Hashable, Hashable]],
    gap: float,
    x_scale: float = 1,
) -> GraphLayout:
    """Compute a bottom-to-top layout of a directed graph.

    Args:
        sizes: The width and height of each node, in pixels.
        rows: A sort key for each node. Nodes with equal keys are in the same row.
        edges: The (source, reader) node pairs.
        gap: The distance between rows, in pixels.
        x_scale: A factor for the horizontal distances between nodes and edges. The nodes keep their widths.
    """
    graph = pygraphviz.AGraph(directed=True, strict=False, rankdir="BT", nodesep=0.14, ranksep=gap / POINTS_PER_INCH)
    graph.node_attr.update(shape="box", fixedsize="true", label="")
    node_ids = {node: str(index) for index, node in enumerate(sizes)}
    for node, (width, height) in sizes.items():
        graph.add_node(node_ids[node], width=width / x_scale / POINTS_PER_INCH, height=height / POINTS_PER_INCH)
    row_keys = sorted({rows[node] for node in sizes})
    ids_by_row = [[node_ids[node] for node in sizes if rows[node] == key] for key in row_keys]
    for index, row_ids in enumerate(ids_by_row):
        graph.add_subgraph(row_ids, rank="same")
        if index:  # an invisible edge enforces the order of unconnected rows
            graph.add_edge(ids_by_row[index - 1][0], row_ids[0], key="order", style="invis", weight=0)
    edge_ids = [(node_ids[source], node_ids[reader], str(index)) for index, (source, reader) in enumerate(edges)]
    for source_id, reader_id, key in edge_ids:
        graph.add_edge(source_id, reader_id, key=key, dir="none")
    graph.layout("dot")
    node_centers = {}
    for node, node_id in node_ids.items():
        x, y = _parse_coordinates(graph.get_node(node_id).attr["pos"])
        node_centers[node] = (x * x_scale, y)
    edge_paths = [_sample_spline(graph.get_edge(*edge_id).attr["pos"]) * (x_scale, 1) for edge_id in edge_ids]
    width, height = _parse_coordinates(graph.graph_attr["bb"])[2:]
    return GraphLayout(node_centers, edge_paths, width * x_scale, height)


def compress_layout(layout: GraphLayout, sizes: Mapping[Any, tuple[float, float]], max_width: float) -> GraphLayout:
    """Reduce the width of `layout` to `max_width`, by narrowing only the gaps between the nodes of each row.

    The x-axis is mapped monotonically within each row, so an edge that passes between two nodes still does. Between
    rows, the maps are interpolated. The nodes of each row, whose `sizes` are given, must fit in `max_width`.
    """
    if layout.width <= max_width:
        return layout
    nodes_by_y: dict[float, list[Any]] = {}
    for node, (_, y) in sorted(layout.node_centers.items(), key=lambda item: item[1][::-1]):
        nodes_by_y.setdefault(y, []).append(node)
    row_maps = []
    row_bounds = []
    for y, nodes in nodes_by_y.items():
        sides = [layout.node_centers[node][0] + side * sizes[node][0] for node in nodes for side in (-0.5, 0.5)]
        knots = np.maximum.accumulate([0, *sides, layout.width])
        lengths = np.diff(knots)  # gaps and nodes alternate
        lengths[::2] *= max(max_width - lengths[1::2].sum(), 0) / lengths[::2].sum()
        row_maps.append((knots, np.cumsum([0, *lengths])))
        row_bounds += [y + side * max(sizes[node][1] for node in nodes) for side in (-0.5, 0.5)]

    def map_points(points: np.ndarray) -> np.ndarray:
        xs, ys = points.T
        x_by_row = [np.interp(xs, knots, mapped_knots) for knots, mapped_knots in row_maps]
        x_by_bound = np.repeat(x_by_row, 2, axis=0)
        mapped_xs = [np.interp(y, row_bounds, candidates) for y, candidates in zip(ys, x_by_bound.T, strict=True)]
        return np.column_stack([mapped_xs, ys])

    def insert_row_bounds(path: np.ndarray) -> np.ndarray:
        path_xs, path_ys = path.T
        crossed_bounds = np.clip(row_bounds, path_ys[0], path_ys[-1])
        ys = np.union1d(path_ys, crossed_bounds)
        ascending_ys = np.maximum.accumulate(path_ys)
        xs = np.interp(ys, ascending_ys, path_xs)
        return np.column_stack([xs, ys])

    centers = map_points(np.array(list(layout.node_centers.values())))
    node_centers = {node: (x, y) for node, (x, y) in zip(layout.node_centers, centers.tolist(), strict=True)}
    edge_paths = [map_points(insert_row_bounds(path)) for path in layout.edge_paths]
    return GraphLayout(node_centers, edge_paths, max_width, layout.height)


def _parse_coordinates(text: str) -> list[float]:
    return [float(coordinate) for coordinate in text.split(",")]


def _sample_spline(spline: str) -> Float[np.ndarray, "_ 2"]:
    """Return a polyline that approximates `spline`, a sequence of cubic Bézier control points in Graphviz syntax."""
    controls = np.array([_parse_coordinates(point) for point in spline.replace("\\\n", "").split()])
    t = _BEZIER_PARAMETERS
    segments = (
        (1 - t) ** 3 * p0 + 3 * t * (1 - t) ** 2 * p1 + 3 * t**2 * (1 - t) * p2 + t**3 * p3
        for p0, p1, p2, p3 in zip(controls[:-1:3], controls[1::3], controls[2::3], controls[3::3], strict=True)
    )
    points: list[np.ndarray] = [controls[:1], *segments]
    return np.concatenate(points)

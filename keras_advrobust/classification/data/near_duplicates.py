"""Finds slices that show nearly the same anatomy, as neighbours in one scan do."""

import numpy as np
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet
from sklearn.neighbors import NearestNeighbors

THUMBNAIL_SIDE = 32
# Correlations between fingerprints; docs/ct-data.md has the measurements behind them.
_DUPLICATE_CORRELATION = 0.85
# Lower for grouping: a wrong link does no harm, while a missed one causes a leak.
_GROUPING_CORRELATION = 0.7
# Groups are capped, because links chain from patient to patient into one huge group.
_MAX_GROUP_FRACTION, _MAX_GROUP_FLOOR = 0.05, 10

_BLUR_SIGMA = 2
_SEARCH_DIMENSIONS = 48
_CANDIDATES = 8
_CHUNK = 2048


def fingerprints(thumbnails: np.ndarray) -> np.ndarray:
    """From [slices, side, side] to float16 [slices, side²] of length 1, or 0 for a blank slice."""
    # A high-pass filter removes the coarse shape, which all chests share.
    detail = thumbnails - ndimage.gaussian_filter(thumbnails, _BLUR_SIGMA, axes=(1, 2))
    detail = detail.reshape(len(detail), -1)
    lengths = np.linalg.norm(detail, axis=1, keepdims=True)
    return (detail / np.maximum(lengths, 1e-3)).astype(np.float16)


def has_near_duplicate(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """bool [queries]: whether any of the reference fingerprints is a near-duplicate."""
    return _nearest(queries, references)[1].max(axis=1) >= _DUPLICATE_CORRELATION


def group_similar(prints: np.ndarray) -> list[int]:
    """For each fingerprint, the first member of its group. The closest pairs are joined first."""
    neighbours, correlations = _nearest(prints, prints)
    rows, columns = np.nonzero(correlations >= _GROUPING_CORRELATION)
    order = np.argsort(-correlations[rows, columns], kind="stable")
    largest = max(_MAX_GROUP_FLOOR, _MAX_GROUP_FRACTION * len(prints))
    groups = DisjointSet(range(len(prints)))
    for one, other in np.stack([rows, neighbours[rows, columns]], axis=1)[order].tolist():
        if groups.subset_size(one) + groups.subset_size(other) <= largest:
            groups.merge(one, other)
    first_members: dict[int, int] = {}
    return [first_members.setdefault(groups[index], index) for index in range(len(prints))]


def _nearest(queries: np.ndarray, references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices and exact correlations [queries, candidates] of the closest references."""
    # Candidates come from the leading principal components, at a twentieth of the arithmetic.
    sample = references[:: 1 + len(references) // _CHUNK].astype(np.float64)
    components = np.linalg.svd(sample, full_matrices=False)[2][:_SEARCH_DIMENSIONS].T

    def project(prints: np.ndarray) -> np.ndarray:
        return np.concatenate([chunk @ components for chunk in _chunks(prints)])

    search = NearestNeighbors(n_neighbors=min(_CANDIDATES, len(references)), algorithm="brute")
    indices = search.fit(project(references)).kneighbors(project(queries), return_distance=False)
    correlations = [
        np.einsum("qd,qcd->qc", chunk.astype(np.float32), references[candidates].astype(np.float32))
        for chunk, candidates in zip(_chunks(queries), _chunks(indices), strict=True)
    ]
    # Rounded, so that the last bits, which differ between processors, do not decide a split.
    return indices, np.concatenate(correlations).round(4)


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK)]

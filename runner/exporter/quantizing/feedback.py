"""Error feedback: round a matrix's columns in turn, moving each to cancel the error that the others left in the output.

This is GPTQ in its LDL form (QuIP's LDLQ), which needs one Cholesky factor of the inputs' covariance and no inverse.
"""

from typing import NamedTuple

import numpy as np

from runner.exporter.quantizing.quantize import GROUP, Quantized, from_bf16, pack_levels, round_to_levels, search_scales

SHRINKAGE = 0.75  # uncorrelated tokens imagined for each column, since a short text overstates the correlations


class Feedback(NamedTuple):
    order: np.ndarray  # of the columns. The groups stay whole, and are rounded from the last to the first
    shares: np.ndarray  # row k: how much of each later column's rounding error the k-th can make up for
    importance: np.ndarray  # the energy of the k-th input that no earlier one can stand in for


def error_feedback(inputs: np.ndarray, prior: np.ndarray) -> Feedback:
    """`inputs` is [tokens, columns]. `prior` is [groups, GROUP, GROUP]: the covariance that we expect in each group."""
    import torch  # numpy's Cholesky works on copies in float64, which takes gigabytes for a wide matrix

    # The strongest inputs go first, while many columns remain to make up for them.
    groups = np.argsort(np.trace(prior, axis1=1, axis2=2))
    order = (GROUP * groups[:, None] + np.arange(GROUP)).ravel()
    inputs, (tokens, columns) = inputs[:, order], inputs.shape
    covariance = inputs.T @ inputs
    covariance /= tokens + SHRINKAGE * columns
    own_group = np.einsum("gigj->gij", covariance.reshape(len(groups), GROUP, len(groups), GROUP))  # a view
    own_group += prior[groups] * np.float32(1 - tokens / (tokens + SHRINKAGE * columns))
    np.fill_diagonal(covariance, covariance.diagonal() * 1.0001)  # or float32 could make it singular
    shares = torch.linalg.cholesky(torch.from_numpy(covariance)).mT.numpy()  # torch's factor lies column by column
    pivots = shares.diagonal().copy()
    shares /= pivots[:, None]
    return Feedback(order, shares, np.square(pivots))


def quantize_q4_with_feedback(weight: np.ndarray, feedback: Feedback) -> Quantized:
    order, shares, importance = feedback
    columns = np.ascontiguousarray(weight.T)[order]
    levels, errors = np.empty_like(columns), np.empty_like(columns)
    scales = np.empty((len(columns) // GROUP, len(weight)), np.uint16)
    for start in reversed(range(0, len(columns), GROUP)):
        stop = start + GROUP
        targets = columns[start:stop] + shares[start:stop, stop:] @ errors[stop:]
        scales[order[start] // GROUP] = bits = search_scales(targets, importance[start:stop, None])
        scale = from_bf16(bits)
        for k in reversed(range(start, stop)):
            target = targets[k - start] + shares[k, k + 1 : stop] @ errors[k + 1 : stop]
            levels[order[k]] = rounded = round_to_levels(target, scale)
            errors[k] = columns[k] - rounded * scale
    return pack_levels(levels).T, scales.T

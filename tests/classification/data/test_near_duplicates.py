import collections

import numpy as np

from keras_advrobust.classification.data import near_duplicates


def noise(count, seed=0):
    return np.random.default_rng(seed).random((count, 32, 32), np.float32)


def test_a_dimmed_noisy_copy_is_found_but_not_another_slice_or_a_blank():
    blank = np.full((1, 32, 32), 0.5, np.float32)
    references = np.concatenate([noise(100), blank])
    queries = np.concatenate([0.5 * noise(3) + 0.1 * noise(3, 1), noise(2, 2), blank])
    found = near_duplicates.has_near_duplicate(
        *map(near_duplicates.fingerprints, (queries, references))
    )
    assert found.tolist() == [True] * 3 + [False] * 3


def test_a_chain_of_similar_slices_does_not_become_one_group():
    steps = noise(407)
    chain = np.stack([steps[start : start + 8].mean(axis=0) for start in range(400)])
    sizes = collections.Counter(near_duplicates.group_similar(near_duplicates.fingerprints(chain)))
    assert max(sizes.values()) <= 20
    assert len(sizes) <= 40

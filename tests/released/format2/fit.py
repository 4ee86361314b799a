import numpy as np


def fit(images, labels, seed):
    """The nearest class mean."""
    means = np.stack([images[labels == label].mean(axis=0) for label in np.unique(labels)])
    return lambda batch: -np.square(batch[:, None] - means).sum(axis=(2, 3, 4))

"""Pairs of samples for the two-sample tests. Each task draws a fresh pair from a NumPy generator.

The tables, digits and photos are those that scikit-learn bundles: see each one's `DESCR` for its
authors. The sentences are from the docstrings of Python's standard library, by the Python Software
Foundation and its contributors, embedded by sentence-transformers/all-MiniLM-L6-v2.
"""

import importlib
import inspect
from functools import cache

import numpy as np
import torch
from sklearn import datasets

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = {
    "general": "argparse ast codecs collections configparser datetime difflib functools inspect "
    "logging optparse os pathlib pdb pickle pydoc shutil subprocess tarfile threading typing",
    "network": "ftplib http.client http.server imaplib ipaddress poplib smtplib socket ssl",
    "numbers": "cmath decimal fractions math numbers random statistics",
}


@cache
def sentences(topic):
    """Return the embedded first lines of the docstrings in a topic's modules."""
    from transformers import AutoModel, AutoTokenizer

    lines = set()
    for name in TOPICS[topic].split():
        members = list(vars(importlib.import_module(name)).values())
        members += [part for one in members if inspect.isclass(one) for part in vars(one).values()]
        docs = [one.__doc__ for one in members if inspect.isroutine(one) and one.__doc__]
        lines |= {doc.strip().split("\n")[0] for doc in docs}
    lines = sorted((line for line in lines if len(line.split()) > 4), key=lambda s: (len(s), s))
    tokenizer, model, parts = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModel.from_pretrained(MODEL),
        [],
    )
    with torch.inference_mode():
        for start in range(0, len(lines), 64):
            tokens = tokenizer(lines[start : start + 64], padding=True, return_tensors="pt")
            states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
            parts.append(torch.nn.functional.normalize(states.sum(1)))
    return torch.cat(parts).double().numpy()


@cache
def table(name):
    options = {"scaled": False} if name == "diabetes" else {}
    return getattr(datasets, f"load_{name}")(return_X_y=True, **options)


@cache
def patches(name):
    """Return a photo's 8 by 8 colour patches, which do not overlap."""
    photo = datasets.load_sample_image(name)[:424] / 255
    return photo.reshape(53, 8, 80, 8, 3).swapaxes(1, 2).reshape(-1, 192)


def halves(rng, data, n):
    return np.split(data[rng.choice(len(data), 2 * n, replace=False)], 2)


def mixed(rng, usual, other, share, n):
    """In the second sample, that share of the points is from `other`."""
    (x, y), count = halves(rng, usual, n), round(share * n)
    y[:count] = other[rng.choice(len(other), count, replace=False)]
    return x, y


def classes(rng, name, is_other, share, n):
    data, labels = table(name)
    return mixed(rng, data[~is_other(labels)], data[is_other(labels)], share, n)


def changed(rng, data, change, n):
    x, y = halves(rng, data, n)
    return x, change(y)


def gaussians(rng, dim, change, n=50, deviations=1.0):
    x, y = deviations * rng.normal(size=(2, n, dim))
    return x, change(y)


def blobs(rng, correlation, n=150):
    x, y = rng.normal(size=(2, n, 2))
    y[:, 1] = correlation * y[:, 0] + (1 - correlation**2) ** 0.5 * y[:, 1]
    return x + 6 * rng.integers(2, size=(n, 2)), y + 6 * rng.integers(2, size=(n, 2))


def smeared(images, share):
    return (1 - share) * images + share * np.roll(images, 1, axis=1)


ONE_LAW = {
    "Gaussian, 8-D": lambda rng: gaussians(rng, 8, lambda y: y),
    "Breast cancer table": lambda rng: halves(rng, table("breast_cancer")[0], 50),
    "Sentences": lambda rng: halves(rng, sentences("general"), 50),
}
# The views of the test without a sigma, and their weights, were chosen on these and their like.
TUNING = {
    "Gaussian, 8-D, shifted": lambda rng: gaussians(rng, 8, lambda y: y + 0.23),
    "Gaussian, 8-D, wider": lambda rng: gaussians(rng, 8, lambda y: 1.2 * y),
    "Gaussian, 30-D, shifted along its longest axis": lambda rng: gaussians(
        rng, 30, lambda y: y + 0.5 * np.eye(30)[0], deviations=np.arange(1, 31) ** -0.5
    ),
    "Four blobs in the plane, correlated": lambda rng: blobs(rng, 0.8),
    "Wine table, another cultivar": lambda rng: classes(rng, "wine", lambda c: c == 2, 0.3, 40),
    "Breast cancer table, malignant cases": lambda rng: classes(
        rng, "breast_cancer", lambda c: c == 0, 0.15, 50
    ),
    "Digits, 0 and 1 appear": lambda rng: classes(rng, "digits", lambda c: c < 2, 0.25, 50),
    "Digits, smeared": lambda rng: changed(rng, table("digits")[0], lambda y: smeared(y, 0.15), 50),
    "Lognormal, 5-D, larger": lambda rng: np.exp(gaussians(rng, 5, lambda y: y + 0.27)),
    "Sentences, on networks": lambda rng: mixed(
        rng, sentences("general"), sentences("network"), 0.35, 50
    ),
}
HELD_OUT = {
    "Gaussian, 50-D, shifted in 3 columns": lambda rng: gaussians(
        rng, 50, lambda y: y + 0.45 * (np.arange(50) < 3), n=80
    ),
    "Gaussian, 5-D, heavier tails": lambda rng: gaussians(
        rng, 5, lambda y: y * (3 / rng.chisquare(5, (80, 1))) ** 0.5, n=80
    ),
    "Diabetes table, worse outcomes": lambda rng: classes(
        rng, "diabetes", lambda outcome: outcome > 180, 0.45, 60
    ),
    "Iris table, another species": lambda rng: classes(rng, "iris", lambda c: c == 2, 0.25, 40),
    "Digits, 8 appears": lambda rng: classes(rng, "digits", lambda c: c == 8, 0.2, 80),
    "Digits, fainter": lambda rng: changed(rng, table("digits")[0], lambda y: 0.92 * y, 60),
    "Photo patches, from another photo": lambda rng: mixed(
        rng, patches("china.jpg"), patches("flower.jpg"), 0.3, 60
    ),
    "Photo patches, darker": lambda rng: changed(rng, patches("china.jpg"), lambda y: 0.88 * y, 60),
    "Sentences, on numbers": lambda rng: mixed(
        rng, sentences("general"), sentences("numbers"), 0.18, 80
    ),
}

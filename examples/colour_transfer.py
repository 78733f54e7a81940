"""Give one photograph the colours of another, by the map between samples of their pixels.

The photographs come with scikit-learn, and are by danielbuechele and vultilion (CC BY 2.0).
"""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_images

from smooth_ot import sinkhorn


def main(output, points=2000):
    torch.manual_seed(0)
    source, palette = (torch.tensor(image) / 255 for image in load_sample_images().images)
    x, y = (image.view(-1, 3)[torch.randint(427 * 640, (points,))] for image in (source, palette))
    result = sinkhorn(x, y, blur=0.05, p=2).transform(source.view(-1, 3)).view_as(source)

    figure = Figure((12, 3.1), layout="constrained")
    images = {"Photograph": source, "Palette": palette, "Result": result.clamp(0, 1)}
    for axes, (title, image) in zip(figure.subplots(1, 3), images.items(), strict=True):
        axes.imshow(image)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(output, dpi=90)
    return (result.mean((0, 1)) - palette.mean((0, 1))).abs().max().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="colour_transfer.png")
    main(**vars(parser.parse_args()))

"""The loss and `measure` on clouds that fill their space, against a long run of the grid."""

import torch

from smooth_ot import measure, smooth_wasserstein

CALLS = 8


def turned(points, angle):
    turn = torch.zeros(points.shape[1], points.shape[1])
    turn[0, 1], turn[1, 0] = angle, -angle
    return points @ turn.matrix_exp()


def cases():
    for dim, sigma in ((2, 0.05), (3, 0.1), (4, 0.2), (5, 0.3)):
        x, y = torch.rand(2, 256, dim)
        yield f"two samples, d = {dim}", x, y, sigma
        yield f"jittered copy, d = {dim}", x, x + sigma / 10 * torch.randn_like(x), sigma
        round_cloud = torch.nn.functional.normalize(torch.randn(256, dim), dim=1) / 2
        yield f"turned sphere, d = {dim}", round_cloud, turned(round_cloud, 0.1), sigma


def main():
    torch.manual_seed(0)
    print('| Case | σ | Default | `"flux"` | `measure`: low, high |\n|---|---:|---:|---:|---:|')
    for name, x, y, sigma in cases():
        found = measure(x, y, sigma)
        means = (
            sum(smooth_wasserstein(x, y, sigma, estimator=it).item() for _ in range(CALLS)) / CALLS
            for it in ("auto", "flux")
        )
        auto, flux, low, high = (f"{it / found.value - 1:+.1%}" for it in (*means, *found[2:]))
        print(f"| {name} | {sigma} | {auto} | {flux} | {low}, {high} |", flush=True)

    print("\nEqual means at σ = 30, against E|G Z| / 2σ for the gap G between the covariances\n")
    for dim in (32, 64):
        x, y = (cloud - cloud.mean(0) for cloud in torch.randn(2, 256, dim))
        gap = (x.T @ x - y.T @ y) / len(x)
        reference = (torch.randn(20_000, dim) @ gap).norm(dim=1).mean().item() / (2 * 30)
        value, _, low, high = (f"{it / reference - 1:+.1%}" for it in measure(x, y, 30))
        print(f"d = {dim}: value {value}, low {low}, high {high}")


if __name__ == "__main__":
    main()

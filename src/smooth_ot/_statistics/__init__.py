"""The numerics of the permutation test, the confidence sets and the choice of sigma."""

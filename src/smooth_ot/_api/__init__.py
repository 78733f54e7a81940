"""The public functions. They check their options and shape their results, and hold no numerics."""

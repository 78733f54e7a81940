"""From tensors and options to a value and its gradients."""

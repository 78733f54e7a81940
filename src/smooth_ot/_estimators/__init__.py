"""From two clean clouds to a value and its gradients."""

"""The fused image kernel, and the torchvision transforms that it stands in for."""

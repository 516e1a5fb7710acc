"""The image classification of the ML-LoBCoD-NET paper: a CNN and five networks, on MNIST and CIFAR-10."""

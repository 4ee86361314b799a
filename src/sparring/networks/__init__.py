"""PyTorch networks from files and from the hub, and the device that they run on."""

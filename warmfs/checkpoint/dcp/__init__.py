"""Storage for `torch.distributed.checkpoint`. Importing these modules imports PyTorch."""

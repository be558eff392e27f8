"""`torch.tpu`, from start to exit."""

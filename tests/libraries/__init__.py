"""Other libraries on `tpu`, unpatched, against themselves on the CPU."""

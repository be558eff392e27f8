"""What one call does: its checks, its plan, or its way to the host."""

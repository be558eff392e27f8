"""When segments compile."""

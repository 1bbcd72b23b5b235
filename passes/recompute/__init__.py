"""Computing values again in backward instead of saving them."""

"""Which pictures an export draws, and which findings each one shows."""

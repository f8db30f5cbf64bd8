"""Many runs as one: sweeps, the comparison of modes, and twin runs."""

"""The exceptions of a run, and those of autograd that can be explained."""

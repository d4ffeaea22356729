"""Every routing decision, with no I/O and no clock: the proxy and the simulator run these same objects."""

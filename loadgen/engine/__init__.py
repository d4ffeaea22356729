"""A model of one vLLM engine, with no I/O and no clock: the simulator and the emulator both run it."""

"""A model of one vLLM engine, which the simulator and the emulator both run, and how to fit it to one."""

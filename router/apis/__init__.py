"""One module for each API that clients speak. Nothing outside this package knows which one it is."""

"""The live page on the admin port."""
